"""The report's work on the device. Each function runs in a child process, which keeps what it has opened."""

import json
import logging
import os
import platform as host
import random
import time
from collections.abc import Callable
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotshoe._discovery import Plugins
from hotshoe._util.vendor_packages import KERNEL_COMPILERS
from hotshoe.conformance import _suite
from hotshoe.plugin import Platform

if TYPE_CHECKING:
    from hotshoe.conformance._subject import Check

Generate = Callable[[list[list[int]], int], object]

_PACKAGES = ("hotshoe", "torch", "transformers", "vllm", *KERNEL_COMPILERS)
_ROUNDS = 3
_PREFILL_TOKENS = 8192  # transformers would take a batch's prompts at once, which a card of 16 GB cannot hold

_generate: Generate | None = None


def describe(device: str | None, options: str) -> dict[str, Any]:
    """Say what is being tested. It names no user, host or path."""
    name, platform = Plugins().open(device, json.loads(options))
    index = "" if platform.config.index is None else f":{platform.config.index}"
    precision = platform.precision("auto")
    return {
        "device": name + index,
        "hardware": platform.description(),
        "torch_device": str(platform.device),
        "exclusive": platform.needs_own_process or platform.device.type == "cpu",
        "memory_bytes": platform.memory().total,
        "dtype": str(precision.activations).removeprefix("torch."),
        "host": f"{host.system()} {host.machine()}, {os.cpu_count()} cores, Python {host.python_version()}",
        "versions": {package: _version(package) for package in _PACKAGES},
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@cache
def _checks(device: str, options: str) -> dict[str, "Check"]:
    return {check.name: check for check in _suite._list_checks(_suite.open_subject(device, json.loads(options)))}


def list_checks(device: str, options: str) -> list[str]:
    return list(_checks(device, options))


def run_check(device: str, options: str, name: str) -> _suite.CheckResult:
    return _suite._run(_checks(device, options)[name])


def is_sound(device: str, options: str) -> bool:
    """Say whether the device still adds. After a kernel's fault, it may refuse all work from this process."""
    import numpy as np

    transfer = Plugins().open(device, json.loads(options))[1].transfer()
    one = transfer.upload(np.ones(1, np.float32))
    return bool(transfer.download([one + one])()[0][0] == 2)


def measure_limits(device: str, options: str, small: bool) -> dict[str, float]:
    """Time torch's own sum of a large tensor, and its product of two square matrices."""
    platform = Plugins().open(device, json.loads(options))[1]
    import torch

    dtype = platform.precision("auto").activations
    side = 256 if small else 4096
    square = torch.randn(side, side).to(dtype).to(platform.device)
    large = square.repeat(32, 1)
    return {
        "bytes_per_second": large.nbytes / _seconds_on(platform, large.sum),
        "flops_per_second": 2 * side**3 / _seconds_on(platform, lambda: square @ square.T),
    }


def _seconds_on(platform: Platform, work: Callable[[], Any]) -> float:
    def repeat(times: int) -> float:
        start = time.perf_counter()
        for _ in range(times):
            result = work()
        platform.transfer().download([result.flatten()[:1].float()])()
        return (time.perf_counter() - start) / times

    repeat(1)
    once = repeat(1)
    if once > 1:  # long enough to trust, and a slow device has no time for more
        return once
    times = max(1, min(200, int(0.1 / once)))
    return min(repeat(times) for _ in range(_ROUNDS))


def load(engine: str, folder: Path, machine: dict[str, Any], options: str, sizes: dict[str, int]) -> list[str]:
    """Start an engine for `time_workload`, and return the warnings that Hotshoe gave meanwhile."""
    global _generate
    warnings: list[str] = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage().replace(str(folder), folder.name))  # type: ignore[method-assign]
    logging.getLogger("hotshoe").addHandler(handler)
    if engine == "hotshoe":
        import hotshoe

        own = {"device": machine["device"], "additional_config": json.loads(options), "use_tqdm_on_load": False}
        _generate = _with_llm(hotshoe, folder, tokenizer=str(folder / "tokenizer"), **own, **sizes)
    elif engine == "vllm":
        import vllm

        built_for = import_module("vllm.platforms").current_platform.device_type
        if built_for not in (machine[key].partition(":")[0] for key in ("device", "torch_device")):
            raise RuntimeError(f"this vLLM runs on {built_for!r}, so its times would be another device's")
        _generate = _with_llm(vllm, folder, skip_tokenizer_init=True, **sizes)
    else:
        _generate = _with_transformers(folder, machine["torch_device"], machine["dtype"])
    return warnings


def _with_llm(library: Any, folder: Path, **options: Any) -> Generate:
    llm = library.LLM(str(folder), **options)

    def generate(prompts: list[list[int]], tokens: int) -> None:
        params = library.SamplingParams(temperature=1.0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        results = llm.generate([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=False)
        if any(len(result.outputs[0].token_ids) != tokens for result in results):
            raise RuntimeError("a request ended early, so its time would mislead")

    return generate


def _with_transformers(folder: Path, device: str, dtype: str) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model.to(device)

    def generate(prompts: list[list[int]], tokens: int) -> object:
        ids = torch.tensor(prompts).to(device)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        if len(prompts) > 1:
            lengths["prefill_chunk_size"] = _PREFILL_TOKENS // len(prompts)
        return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, **lengths).cpu()

    return generate


def time_workload(batch: int, prompt_tokens: int, steps: int, vocab_size: int) -> float | None:
    """Return the seconds of one decode step, or with no `steps` those of a prompt.

    Decoding is the difference between replies of `steps` and of twice as many tokens, in which the prompts cancel.
    Those stay the same, so that an engine with a prefix cache computes them once. It is None if noise swamps it.
    """

    def seconds(new_tokens: int, seed: int = 0) -> float:
        assert _generate is not None
        tokens = random.Random(f"{batch} {prompt_tokens} {seed}")
        prompts = [tokens.choices(range(3, vocab_size), k=prompt_tokens) for _ in range(batch)]
        start = time.perf_counter()
        _generate(prompts, new_tokens)
        return time.perf_counter() - start

    seconds(2)  # kernels that compile on first use must not do so on the clock
    if not steps:
        return min(seconds(1, seed) for seed in range(1, 1 + _ROUNDS))  # no prefix cache has seen these
    short, long = (min(seconds(length) for _ in range(2)) for length in (steps, 2 * steps))
    return (long - short) / steps if long > short else None
