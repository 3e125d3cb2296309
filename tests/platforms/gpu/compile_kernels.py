"""Compiles ahead of time what the real launch code asks for on one chip, and prints a JSON line for each kernel.

    python -m tests.platforms.gpu.compile_kernels sm90 [--all]

A tiling needs the most shared memory with its widest head or its finest scales, so only those are compiled, and the
two 16-bit types take turns, unless `--all` is given. It needs a process of its own, because the interpreter leaves
Triton's language patched.
"""

import itertools
import json
import sys
import time
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from hotshoe.plugin import ActivationKind, AttentionSpec, ConfigurationError, EightBitWeight, FourBitWeight, Precision
from hotshoe.portable import PortableTransfer, blank_generation_step, blank_pooling_step
from hotshoe_triton._attention import TritonAttention
from hotshoe_triton._ops import TritonOps
from tests.platforms.gpu.chips import chip

HOST = torch.device("cpu")


def attend(card, dtype, spec, query_lens, context, cache_dtype=None):
    backend = TritonAttention(PortableTransfer(HOST), dtype, card)
    heads = (spec.heads, spec.kv_heads, spec.kv_heads)
    qkv = torch.empty(sum(query_lens), sum(heads), spec.head_size, dtype=dtype).split(heads, 1)
    if context is None:
        backend.cacheless(*qkv, backend.prepare(blank_pooling_step(query_lens)), spec)
    else:
        cache = torch.empty(1, 16, 2, spec.kv_heads, spec.head_size, dtype=cache_dtype or dtype)
        step = blank_generation_step(query_lens, [context] * len(query_lens), 16)
        backend.paged(*qkv, cache, backend.prepare(step), spec)


def use_attention(card, dtype):
    for size in (12, 32, 64, 128, 256, 512, 1024):
        spec = AttentionSpec(heads=8, kv_heads=2, head_size=size, scale=0.1)
        try:
            attend(card, dtype, spec, [40], 2048, torch.float16)
        except ConfigurationError:
            return
        attend(card, dtype, replace(spec, window=1024, soft_cap=30.0), [1], 2048)
        attend(card, dtype, replace(spec, causal=False, window=128), [40], None)


def use_ops(card, dtype, token_counts=(1, 100)):
    ops, size = TritonOps(HOST, Precision(weights=dtype, activations=dtype, cache=dtype), card), 1024
    eight = [
        ops.eight_bit(EightBitWeight(values=torch.zeros(size, size, dtype=stored), scales=torch.ones(1), block=block))
        for stored in (torch.int8, torch.float8_e4m3fn)
        for block in ((1, size), (128, 128), (16, 16), (1, 3))
    ]
    codes = torch.zeros(size, size // 2, dtype=torch.uint8)
    four = [
        ops.four_bit(FourBitWeight(codes=codes, scales=torch.ones(1), group_size=group_size, **levels))
        for levels in ({"zeros": codes}, {"table": torch.ones(16)})
        for group_size in (size, 128, 32, 1)
    ]
    for tokens in token_counts:
        for matrix in eight + four:
            matrix.linear(torch.empty(tokens, size, dtype=dtype), torch.empty(size, dtype=dtype))
        for width in (768, 4096, 16384):
            x, weight = torch.empty(tokens, width, dtype=dtype), torch.empty(width, dtype=dtype)
            ops.rms_norm(x, weight, 1e-5)
            ops.add_layer_norm(x, x, weight, weight, 1e-5)
        for index, kind in enumerate(get_args(ActivationKind)):
            (ops.activation if index % 2 else ops.gated_activation)(x, kind)
        ops.rotary(x.unflatten(1, (-1, 128)), torch.empty(tokens, 128))


def launches_of(work):
    launches = []
    with mock.patch.object(
        JITFunction, "run", lambda kernel, *args, **options: launches.append((kernel, args, options))
    ):
        work()
    return launches


def configuration(launch):
    """What decides the use of shared memory, and which branches are compiled."""
    kernel, args, options = launch
    name, wide = kernel.__name__, args[0].dtype == torch.float32
    tiling = tuple(options.get(key) for key in ("ROWS", "COLUMNS", "num_warps", "num_stages"))
    if name == "attend":
        return name, wide, tiling, args[6] is None
    if name == "matmul":
        return name, wide, tiling, options["KIND"], args[5] is None, options["RUN"] == options["DEPTH"]
    return name, options["num_warps"] if name == "norm" else None, options.get("KIND"), options.get("LARGEST")


def demand(launch):
    options = launch[2]
    return options.get("DEPTH", 0), -options.get("RUN", 0)


def choose(launches):
    alike = {}
    for launch in launches:
        alike.setdefault(configuration(launch), []).append(launch)
    for turn, group in enumerate(alike.values()):
        most = max(map(demand, group))
        group = [launch for launch in group if demand(launch) == most]
        yield group[-(turn % 2)]


def target(name):
    if name.startswith("sm"):
        return GPUTarget("cuda", int(name[2:]), 32)
    return GPUTarget("hip", name, chip(name).lanes)


def compiled(launch):
    kernel, args, options = launch
    return kernel.run(*args, **{**options, "warmup": True})


def count_variants(card):
    """Say how many times each kernel is compiled over steps of many sizes. Nothing is really compiled."""
    variants, spec = {}, AttentionSpec(heads=8, kv_heads=2, head_size=64, scale=0.1)

    def work():
        use_ops(card, torch.float16, token_counts)
        for tokens, context in itertools.product(token_counts, (300, 4096, 5000)):
            attend(card, torch.float16, spec, [1] * tokens + [tokens + 1], context)
        attend(card, torch.float16, spec, [1], 16)

    def note(*, key, **_):
        keys.add(key)
        return True

    with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", note):
        for token_counts in ((3, 100), (1, 2, 3, 16, 17, 32, 100, 256)):
            keys = variants[len(token_counts)] = set()
            for launch in launches_of(work):
                compiled(launch)
    return [len(keys) for keys in variants.values()]


def main(name, *flags):
    card = chip(name)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target(name)
        )
    )
    print(json.dumps({"variants": count_variants(card)}))
    dtypes = [torch.float32, torch.float16] + [torch.bfloat16] * card.bfloat16
    launches = launches_of(lambda: [use(card, dtype) for dtype in dtypes for use in (use_attention, use_ops)])
    for launch in launches if "--all" in flags else choose(launches):
        (kernel, args, options), started = launch, time.perf_counter()
        binary = compiled(launch)
        assembly = binary.asm["ptx" if name.startswith("sm") else "amdgcn"]
        report = {
            "kernel": kernel.__name__,
            "dtype": str(args[0].dtype),
            "options": {key: value for key, value in options.items() if key not in ("grid", "warmup")},
            "shared": binary.metadata.shared,
            "instructions": [word for word in ("mma", "mfma", "tf32", "xf32", "e4m3", "_fp8") if word in assembly],
            "seconds": round(time.perf_counter() - started, 2),
        }
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
