"""Compiles ahead of time what the real launch code asks for, and prints a JSON line for each kernel and chip.

    python -m tests.platforms.gpu.compile_kernels sm90 gfx942     # every case, for these chips
    python -m tests.platforms.gpu.compile_kernels all             # for every chip
    python -m tests.platforms.gpu.compile_kernels sample          # each case for one chip, as CI does

The cases have the widths of real models. It needs a process of its own, because the interpreter leaves Triton's
language patched.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from hotshoe.conformance._packed_weights import PACKED_LAYOUTS, random_packed
from hotshoe.plugin import (
    AttentionSpec,
    CacheSpec,
    EightBitWeight,
    ExpertsSpec,
    FourBitWeight,
    Precision,
    RoutingSpec,
    StackedExperts,
)
from hotshoe.portable import PortableCache, PortableTransfer, blank_generation_step, blank_pooling_step
from hotshoe_triton._attention import TritonAttention
from hotshoe_triton._ops import TritonOps
from tests.platforms.gpu.chips import chip

CHIPS = ("sm75", "sm80", "sm89", "sm90", "sm100", "sm120", "gfx942")
HOST = torch.device("cpu")
LLAMA = AttentionSpec(heads=32, kv_heads=8, head_size=128, scale=0.1)
GEMMA = AttentionSpec(heads=8, kv_heads=4, head_size=256, scale=0.1, window=1024, soft_cap=30.0)
GPT_OSS = AttentionSpec(heads=64, kv_heads=8, head_size=64, scale=0.1, window=128)
DEEPSEEK = AttentionSpec(heads=16, kv_heads=1, head_size=576, value_size=512, latent=True, scale=0.1)
GGUF_TYPES = {
    "Q3_K": "3 bits on two levels",
    "Q4_K": "4 bits on two levels",
    "Q5_K": "5 bits on two levels",
    "Q6_K": "6 bits on two levels",
    "Q8_0": "8 bits",
    "IQ4_XS": "a table on two levels",
}
BERT = AttentionSpec(heads=12, kv_heads=12, head_size=64, scale=0.1, causal=False)


class Card:
    """Calls the real ops on empty tensors."""

    def __init__(self, name, dtype=None):
        self.chip = chip(name)
        self.dtype = dtype = dtype or (torch.bfloat16 if self.chip.bfloat16 else torch.float16)
        self.ops = TritonOps(HOST, Precision(weights=dtype, activations=dtype, cache=dtype), self.chip)
        self.empty = partial(torch.empty, dtype=dtype)

    def attend(self, spec, query_lens, context=2048, *, method="paged", cache_dtype=None):
        backend = TritonAttention(PortableTransfer(HOST), self.chip)
        heads = (spec.heads, spec.kv_heads, spec.kv_heads)
        query, key, value = self.empty(sum(query_lens), sum(heads), spec.head_size).split(heads, 1)
        cache, step = None, blank_pooling_step(query_lens)
        if spec.causal:
            engine = PortableCache(CacheSpec(layers=(spec,), block_size=16, dtype=self.dtype, device=HOST))
            cache = torch.empty(2, *engine.block_shape(spec), dtype=cache_dtype or self.dtype)
            step = blank_generation_step(query_lens, [context] * len(query_lens), 16)
        extras = {
            "with_sinks": [self.empty(spec.heads)],
            "with_position_bias": [self.empty(spec.heads, 257)],
            "with_lookahead": [torch.empty(len(query), dtype=torch.int32)],
        }
        arguments = (query, key, value[..., : spec.output_size], cache, backend.prepare(step), spec)
        getattr(backend, method)(*arguments, *extras.get(method, ()))

    def weight(self, kind, outputs, inputs):
        if kind == "dense":
            return self.empty(outputs, inputs)
        if kind in GGUF_TYPES:
            return random_packed(PACKED_LAYOUTS[GGUF_TYPES[kind]], (outputs, inputs), 256)
        if kind in ("int4", "nf4"):
            codes = torch.empty(outputs, inputs // 2, dtype=torch.uint8)
            levels = (
                {"zeros": codes, "group_size": 128} if kind == "int4" else {"table": torch.ones(16), "group_size": 32}
            )
            return FourBitWeight(codes=codes, scales=torch.ones(1), **levels)
        stored, block = {
            "int8": (torch.int8, (1, inputs)),
            "fp8": (torch.float8_e4m3fn, (1, inputs)),
            "block fp8": (torch.float8_e4m3fn, (128, 128)),
        }[kind]
        return EightBitWeight(values=torch.empty(outputs, inputs, dtype=stored), scales=torch.ones(1, 1), block=block)

    def multiply(self, kind, tokens, outputs=1024, inputs=4096):
        hold = self.ops.four_bit if kind in ("int4", "nf4") else self.ops.eight_bit
        if kind in GGUF_TYPES:
            hold = self.ops.packed
        with mock.patch("torch.nn.functional.linear"):
            hold(self.weight(kind, outputs, inputs)).linear(self.empty(tokens, inputs), None)

    def mix(self, kind, tokens, **fields):
        spec = ExpertsSpec(count=8, chosen=2, size=1024, inner_size=768, **fields)
        weights = StackedExperts(up=self.weight(kind, 8 * spec.up_size, 1024), down=self.weight(kind, 8 * 1024, 768))
        experts = torch.empty(tokens, 2, dtype=torch.int32)
        self.ops.routed_experts(spec, weights)(self.empty(tokens, 1024), experts, experts.float())

    def elementwise(self, tokens):
        x, weight = self.empty(tokens, 4096), self.empty(4096)
        self.ops.rms_norm(x, weight, 1e-5)
        self.ops.add_layer_norm(x, x, weight, weight, 1e-5)
        self.ops.gated_activation(x, "gelu")
        self.ops.rotary_pair(x.unflatten(1, (-1, 128)), self.empty(tokens, 8, 128), torch.empty(tokens, 128))

    def route(self, tokens):
        spec = RoutingSpec(chosen=8, scoring="sigmoid", renormalize=True, groups=8, chosen_groups=4, group_rank_by=2)
        self.ops.route(self.empty(tokens, 256), spec, self.empty(256))
        self.ops.route(self.empty(tokens, 128), RoutingSpec(chosen=8), None)

    def sample(self, tokens):
        floats = torch.empty(tokens)
        self.ops.sample(torch.empty(tokens, 128256), floats, floats, floats.int(), floats, floats)

    def recur(self, tokens):
        x, heads, routes = self.empty(tokens, 4096), torch.empty(32), torch.empty(tokens, 3, dtype=torch.int32)
        key, value, steps = self.empty(tokens, 16, 128), self.empty(tokens, 32, 128), self.empty(tokens, 32)
        states = torch.empty(2, 32, 128, 128)
        self.ops.causal_conv(x, self.empty(4, 4096), None, "silu", self.empty(2, 3, 4096), routes)
        self.ops.gated_delta_rule(key, key, value, steps, steps, heads, heads, states, routes)
        self.ops.selective_scan(key, key, value, steps, (0, torch.inf), heads, heads, heads, states, routes)
        self.ops.gated_rms_norm(x, x, self.empty(4096), 1e-5, 128, False)

    def adapt(self, tokens):
        slots, ranks = torch.empty(tokens, dtype=torch.int32), torch.empty(2, 3, dtype=torch.int32)
        y, x, a, b = (
            self.empty(tokens, 6144),
            self.empty(tokens, 4096),
            self.empty(2, 3, 16, 4096),
            self.empty(2, 16, 6144),
        )
        self.ops.add_lora(y, x, slots, a, b, ranks, (4096, 1024, 1024))


# Each case, with the chip that CI compiles it for, if any.
CASES = {
    "prompt attention": ("sm89", lambda card: card.attend(LLAMA, [40])),
    "decode attention": ("sm90", lambda card: card.attend(LLAMA, [1])),
    "wide heads": (None, lambda card: card.attend(GEMMA, [40, 1])),
    "sinks": ("gfx942", lambda card: card.attend(GPT_OSS, [1], method="with_sinks")),
    "sinks in a prompt": (None, lambda card: card.attend(GPT_OSS, [40], method="with_sinks")),
    "chunks, lookahead": (None, lambda card: card.attend(replace(LLAMA, chunk=8192), [40], method="with_lookahead")),
    "latent decodes": ("sm120", lambda card: card.attend(DEEPSEEK, [1])),
    "latent prompts": (None, lambda card: card.attend(DEEPSEEK, [40])),
    "position bias": (None, lambda card: card.attend(BERT, [40], method="with_position_bias")),
    "fp8 cache": ("sm80", lambda card: card.attend(LLAMA, [1], cache_dtype=torch.float8_e4m3fn)),
    "fp8 cache in a prompt": (None, lambda card: card.attend(LLAMA, [40], cache_dtype=torch.float8_e4m3fn)),
    "fp8, 1 token": ("sm75", lambda card: card.multiply("fp8", 1)),
    "fp8, 64 tokens": ("gfx942", lambda card: card.multiply("fp8", 64)),
    "block fp8, a prompt": ("sm90", lambda card: card.multiply("block fp8", 4096)),
    "int8, 256 tokens": (None, lambda card: card.multiply("int8", 256)),
    "int4, 1 token": ("sm90", lambda card: card.multiply("int4", 1)),
    "int4, 64 tokens": (None, lambda card: card.multiply("int4", 64)),
    "int4, 256 tokens": (None, lambda card: card.multiply("int4", 256)),
    "int4, a prompt": ("sm80", lambda card: card.multiply("int4", 4096)),
    "nf4, 1 token": (None, lambda card: card.multiply("nf4", 1)),
    "Q5_K, 1 token": ("sm89", lambda card: card.multiply("Q5_K", 1)),
    "Q6_K, 64 tokens": (None, lambda card: card.multiply("Q6_K", 64)),
    "Q3_K, 256 tokens": (None, lambda card: card.multiply("Q3_K", 256)),
    "Q8_0, 64 tokens": (None, lambda card: card.multiply("Q8_0", 64)),
    "IQ4_XS, a prompt": (None, lambda card: card.multiply("IQ4_XS", 4096)),
    "Q4_K experts": (None, lambda card: card.mix("Q4_K", 128)),
    "dense experts, 1 token": ("sm100", lambda card: card.mix("dense", 1)),
    "dense experts, a prompt": (None, lambda card: card.mix("dense", 4096)),
    "fp8 experts, 128 tokens": (None, lambda card: card.mix("block fp8", 128)),
    "4-bit experts": ("sm80", lambda card: card.mix("nf4", 8, limit=7.0, alpha=1.702, offset=1.0)),
    "elementwise": ("gfx942", lambda card: card.elementwise(3)),
    "routing": ("sm90", lambda card: card.route(3)),
    "sampling": ("sm90", lambda card: card.sample(3)),
    "recurrence": ("sm90", lambda card: card.recur(3)),
    "lora": ("sm90", lambda card: card.adapt(3)),
}
FLOAT32_CASES = {
    "float32 attention": (None, lambda card: card.attend(LLAMA, [40])),
    "float32 product": ("sm80", lambda card: card.multiply("int8", 1)),
}


def launches_of(work):
    launches = []
    with mock.patch.object(
        JITFunction, "run", lambda kernel, *args, **options: launches.append((kernel, args, options))
    ):
        work()
    return launches


def choose_target(name):
    target = GPUTarget("cuda", int(name[2:]), 32) if name.startswith("sm") else GPUTarget("hip", name, chip(name).lanes)
    # A kernel keeps its target and what it has compiled by device, so each chip poses as another one.
    driver = SimpleNamespace(
        get_current_device=lambda: name, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)


def compiled(launch):
    kernel, args, options = launch
    return kernel.run(*args, **{**options, "warmup": True})


def count_variants():
    """Say how many kernels are compiled for a few sizes of step, and for many. Nothing is really compiled."""
    choose_target("sm90")
    card, counts = Card("sm90"), []

    def work(tokens):
        for use in (card.elementwise, card.route, card.sample, card.recur, card.adapt):
            use(tokens)
        card.multiply("int4", tokens, inputs=2048)
        card.mix("fp8", tokens)
        for context in (300 + tokens, 4096):
            card.attend(GPT_OSS, [1] * tokens + [tokens + 1], context)

    def note(*, key, **_):
        keys.add(key)
        return True

    keys = set()
    with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", note):
        for sizes in ((1, 3, 40, 100, 600), (2, 16, 17, 32, 33, 256, 257)):
            for launch in launches_of(lambda: [work(tokens) for tokens in sizes]):  # noqa: B023
                compiled(launch)
            counts.append(len(keys))
    return counts


def resources(binary):
    """Return a thread's registers, and the bytes that it spills."""
    if "amdgcn" in binary.asm:
        text, names = binary.asm["amdgcn"], (r"\.vgpr_count:\s+", r"\.private_segment_fixed_size:\s+")
    else:
        with tempfile.NamedTemporaryFile() as file:
            file.write(binary.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            text, names = subprocess.run(command, capture_output=True, text=True, check=True).stdout, ("REG:", "STACK:")
    return [int(re.search(name + r"(\d+)", text)[1]) for name in names]


def describe(launch):
    (kernel, _, options), started = launch, time.perf_counter()
    binary = compiled(launch)
    assembly = binary.asm.get("ptx") or binary.asm["amdgcn"]
    registers, spilled = resources(binary)
    return {
        "kernel": kernel.__name__,
        "grid": options["grid"],
        "shared": binary.metadata.shared,
        "registers": registers,
        "spilled": spilled,
        "products": sorted(set(re.findall(r"\b(?:wgmma\.mma|tcgen05\.mma|mma\.sync|v_mfma|v_wmma)[\w.:]*", assembly))),
        "loads_ahead": "cp.async" in assembly,
        "seconds": round(time.perf_counter() - started, 2),
    }


def main(*names):
    is_sample = names == ("sample",)
    print(json.dumps({"variants": count_variants()}))
    for name in CHIPS if is_sample or names == ("all",) else names:
        choose_target(name)
        for case, (sampled_on, use) in (CASES | FLOAT32_CASES).items():
            if is_sample and sampled_on != name:
                continue
            card = Card(name, torch.float32 if case in FLOAT32_CASES else None)
            for launch in launches_of(partial(use, card)):
                print(json.dumps({"chip": name, "case": case, **describe(launch)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
