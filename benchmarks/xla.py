"""XLA's CPU device beside the CPU platform's portable ops: `python -m benchmarks.xla`, with hotshoe-xla installed.

Both compute in float32. Each workload runs once before it is timed, so no compilation is counted.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from hotshoe import LLM, SamplingParams, TokensPrompt

_DEVICES: dict[str, dict[str, Any]] = {
    "xla": {"device": "xla", "enforce_eager": True},  # compiles only the shapes that are used
    "portable": {"device": "cpu", "additional_config": {"kernels": "portable"}},
}
_COMMON: dict[str, Any] = {"dtype": "float32", "use_tqdm_on_load": False, "max_num_batched_tokens": 512}
_DECODED = 24


def _prompts(lengths: Iterable[int]) -> list[TokensPrompt]:
    random = np.random.default_rng(0)
    return [{"prompt_token_ids": random.integers(1000, 9000, length).tolist()} for length in lengths]


def _seconds(work: Callable[[], object], clock: Callable[[], float]) -> float:
    work()
    times = []
    for _ in range(2):
        start = clock()
        work()
        times.append(clock() - start)
    return min(times)


def generation_rates(llm: LLM, clock: Callable[[], float]) -> dict[str, float]:
    def seconds(count: int, length: int, tokens: int) -> float:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        return _seconds(partial(llm.generate, _prompts([length] * count), params, use_tqdm=False), clock)

    # The first fills a bucket, and the second is padded to the same one.
    rates = {f"prompt of {length}": length / seconds(1, length, 1) for length in (512, 300)}
    for count in (1, 16):
        rates[f"decode, batch {count}"] = count * _DECODED / (seconds(count, 32, 1 + _DECODED) - seconds(count, 32, 1))
    return rates


def embedding_rates(llm: LLM, clock: Callable[[], float]) -> dict[str, float]:
    workloads = {"embed 32 of 64": [64] * 32, "embed 8 to 120": list(range(8, 121, 4))}
    return {
        name: sum(lengths) / _seconds(partial(llm.embed, _prompts(lengths), use_tqdm=False), clock)
        for name, lengths in workloads.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--only", choices=list(_DEVICES), help="time just this one")
    parser.add_argument("--blocks", type=int, default=256, help="the size of the KV cache")
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine, pinned to one core")
    args = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    clock = time.process_time if args.processor_time else time.perf_counter
    sizes: dict[str, Any] = {"max_model_len": 1024, "max_num_seqs": 16, "num_gpu_blocks_override": args.blocks}
    for name in [args.only] if args.only else _DEVICES:
        options = _DEVICES[name]
        with LLM(args.model, **options, **_COMMON, **sizes, enable_prefix_caching=False) as llm:
            rates = generation_rates(llm, clock)
        with LLM(args.embedder, **options, **_COMMON) as llm:
            rates |= embedding_rates(llm, clock)
        for workload, rate in rates.items():
            print(f"{name:<10}{workload:<18}{rate:9.1f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
