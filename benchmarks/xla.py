"""XLA's CPU device beside the CPU platform's portable ops: `python -m benchmarks.xla`, with hotshoe-xla installed.

Both compute in float32, and take turns. Each workload runs once before it is timed, so no compilation is counted.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from benchmarks import models
from hotshoe import LLM, SamplingParams, TokensPrompt

_DEVICES: Sequence[dict[str, Any]] = (
    {"device": "xla", "enforce_eager": True},  # compiles only the shapes that are used
    {"device": "cpu", "additional_config": {"kernels": "portable"}},
)
_COMMON: dict[str, Any] = {"dtype": "float32", "use_tqdm_on_load": False, "max_num_batched_tokens": 512}
_DECODED = 24

Rate = Callable[[LLM], float]


def _prompts(lengths: Iterable[int]) -> list[TokensPrompt]:
    random = np.random.default_rng(0)
    return [{"prompt_token_ids": random.integers(1000, 9000, length).tolist()} for length in lengths]


def _generation_seconds(llm: LLM, lengths: list[int], new_tokens: int) -> float:
    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    start = time.perf_counter()
    llm.generate(_prompts(lengths), params, use_tqdm=False)
    return time.perf_counter() - start


def _prefill_rate(length: int, llm: LLM) -> float:
    return length / _generation_seconds(llm, [length], 1)


def _decode_rate(sequences: int, llm: LLM) -> float:
    whole, prefill = (_generation_seconds(llm, [32] * sequences, tokens) for tokens in (1 + _DECODED, 1))
    return sequences * _DECODED / (whole - prefill)


def _embedding_rate(inputs: Sequence[str | TokensPrompt], llm: LLM) -> float:
    start = time.perf_counter()
    results = llm.embed(inputs, use_tqdm=False)
    return sum(len(result.prompt_token_ids) for result in results) / (time.perf_counter() - start)


def _compare(model: str, options: dict[str, Any], workloads: dict[str, Rate], rounds: int) -> None:
    with ExitStack() as stack:
        engines = [stack.enter_context(LLM(model, **device, **_COMMON, **options)) for device in _DEVICES]
        for name, rate in workloads.items():
            _, *timed = ([rate(llm) for llm in engines] for _ in range(1 + rounds))
            xla, portable = map(median, zip(*timed, strict=True))
            ratios = [first / second for first, second in timed]
            spread = f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
            print(f"| {name} | {xla:,.0f} | {portable:,.0f} | {spread} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=("generate", "embed"), default=("generate", "embed"))
    parser.add_argument("--blocks", type=int, default=256, help="the size of the KV cache")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    print("| Workload | `xla` | Portable ops | Ratio |\n|---|---|---|---|")
    if "generate" in args.only:
        sizes = {"max_model_len": 1024, "max_num_seqs": 16, "num_gpu_blocks_override": args.blocks}
        workloads: dict[str, Rate] = {f"Decode, batch {count}": partial(_decode_rate, count) for count in (1, 16)}
        # The first fills a bucket, and the second is padded.
        workloads |= {f"A prompt of {length}": partial(_prefill_rate, length) for length in (512, 300)}
        _compare(str(models.small_model()), {**sizes, "enable_prefix_caching": False}, workloads, args.rounds)
    if "embed" in args.only:
        workloads = {
            "Embedding 32 inputs of 64 tokens": partial(_embedding_rate, _prompts([64] * 32)),
            "Embedding 29 inputs of 8 to 120 tokens": partial(_embedding_rate, _prompts(range(8, 121, 4))),
            "Embedding 32 texts of 8 to 200 words": partial(_embedding_rate, models.embedding_batches(0)[0]),
        }
        _compare(str(models.embedding_model()), {}, workloads, args.rounds)


if __name__ == "__main__":
    main()
