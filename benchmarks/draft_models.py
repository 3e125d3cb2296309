"""SmolLM2-360M-Instruct with a draft model, against the same without: python -m benchmarks.draft_models"""

import argparse
import time
from collections.abc import Sequence
from contextlib import ExitStack
from statistics import median
from typing import Any, NamedTuple

import psutil

from hotshoe import LLM, SamplingParams

_TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
_DRAFTS: dict[str, dict[str, Any]] = {
    "Its own int4 copy": {"quantization": "int4"},
    "SmolLM2-135M at int4": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "quantization": "int4"},
}
_QUESTIONS = (
    "Explain why the sky is blue.",
    "How do I make pancakes?",
    "What is the difference between a virus and a bacterium?",
    "Write a Python function that checks whether a number is prime.",
    "Plan a weekend in Rome.",
    "Why did the Roman Empire fall?",
    "How can I sleep better?",
    "Write a story about a lighthouse keeper.",
)


class Case(NamedTuple):
    """Batches of questions. Those of a batch are asked at once."""

    batches: Sequence[Sequence[str]]
    params: SamplingParams


def _cases(tokens: int) -> dict[str, Case]:
    alone = [[question] for question in _QUESTIONS]
    crowd = [f"{opening}{question}" for opening in ("", "Please help. ") for question in _QUESTIONS]
    greedy = SamplingParams(temperature=0, max_tokens=tokens)
    return {
        "greedy": Case(alone, greedy),
        "sampled": Case(alone[::2], SamplingParams(temperature=0.7, top_p=0.9, seed=0, max_tokens=tokens)),
        "three": Case([_QUESTIONS[:3]], greedy),
        "busy": Case([crowd], greedy),
    }


def report(threads: int, rounds: int, cases: dict[str, Case]) -> None:
    def load(speculation: dict[str, Any] | None) -> LLM:
        options: dict[str, Any] = {"max_model_len": 1024, "max_num_seqs": 16, "enable_prefix_caching": False}
        return LLM(
            _TARGET, device="cpu", speculative_config=speculation, additional_config={"threads": threads}, **options
        )

    with ExitStack() as stack:
        engines = [stack.enter_context(load(speculation)) for speculation in (None, *_DRAFTS.values())]
        print(f"| Case | No draft, tokens/s | {' | '.join(_DRAFTS)} |\n|---|---|{'---|' * len(_DRAFTS)}")
        for name, case in cases.items():
            timed = [_time_round(engines, case) for _ in range(rounds)]
            cells = [f"{median(rates[0] for rates in timed):.1f}"]
            for index in range(1, len(engines)):
                ratios = [rates[index] / rates[0] for rates in timed]
                spread = f" ({min(ratios):.2f}-{max(ratios):.2f})" if rounds > 1 else ""
                cells.append(f"{median(ratios):.2f}x{spread}")
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


def _time_round(engines: Sequence[LLM], case: Case) -> list[float]:
    """Return each engine's tokens a second, prompts' time included. They take turns, since a machine's speed drifts."""
    seconds = [0.0] * len(engines)
    generated = 0
    for batch in case.batches:
        conversations = [[{"role": "user", "content": question}] for question in batch]
        answers = []
        for index, llm in enumerate(engines):
            start = time.perf_counter()
            results = llm.chat(conversations, case.params, use_tqdm=False)
            seconds[index] += time.perf_counter() - start
            answers.append([result.outputs[0].token_ids for result in results])
        if any(each != answers[0] for each in answers):
            raise SystemExit("a draft model changed the output")
        generated += sum(map(len, answers[0]))
    return [generated / each for each in seconds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_cases(1), default=_cases(1))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128, help="The longest answer.")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    args = parser.parse_args()
    report(args.threads, args.rounds, {name: _cases(args.tokens)[name] for name in args.only})
