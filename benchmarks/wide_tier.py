"""SmolLM2 through transformers' code, against the same through its model file: python -m benchmarks.wide_tier"""

import argparse
from statistics import median

import psutil

from benchmarks import models
from benchmarks.features import in_process
from hotshoe import LLM
from hotshoe.conformance._workloads import WORKLOADS

_WIDE_TIER = {"architectures": ["TransformersForCausalLM"]}


def report(threads: int, rounds: int, workloads: tuple[str, ...] = tuple(WORKLOADS)) -> None:
    def load(overrides: dict[str, list[str]]) -> LLM:
        model = str(models.small_model())
        return LLM(model, device="cpu", max_num_seqs=16, hf_overrides=overrides, additional_config={"threads": threads})

    print("| Workload | The wide tier's speed, as a share of the model file's |\n|---|---|")
    with load({}) as model_file, load(_WIDE_TIER) as wide_tier:
        for name in workloads:
            # A machine's speed drifts, so each round times the two back to back.
            seconds = [[in_process(llm, WORKLOADS[name]) for llm in (model_file, wide_tier)] for _ in range(rounds)]
            ratios = [theirs / ours for theirs, ours in seconds]
            print(f"| `{name}` | {median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}) |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    args = parser.parse_args()
    report(args.threads, args.rounds, tuple(args.only))
