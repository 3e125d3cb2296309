"""Times Hotshoe beside llama.cpp at F16, taking turns in one run: python -m benchmarks.compare

The first run builds llama.cpp for this processor in a venv of its own, which takes a few minutes.
"""

import argparse
import json
import statistics
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from benchmarks.contestant import Contestant
from hotshoe.conformance._workloads import WORKLOADS, Job, Workload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ROOT = Path(__file__).parents[1]
_PEER_PACKAGES = ("llama-cpp-python==0.3.38", "gguf", "safetensors")


def prepare_peer(venv: Path, model: Path) -> tuple[Path, Path]:
    """Return the peers' interpreter and the model in their format."""
    python, gguf = venv / "bin" / "python", venv / "model-f16.gguf"
    if not gguf.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([python, "-m", "pip", "install", *_PEER_PACKAGES], check=True, stdout=sys.stderr)
        subprocess.run([python, "-m", "benchmarks.write_gguf", model, gguf], check=True, cwd=_ROOT)
    return python, gguf


def check_agreement(ours: Contestant, peer: Contestant, model: Path) -> None:
    """Warm both up, and make sure that they run the same model."""
    prompt = Tokenizer.from_file(str(model / "tokenizer.json")).encode("The capital of France is").ids
    first, second = (contestant.run([Job(prompt, 8)], 1).outputs for contestant in (ours, peer))
    if first != second:
        raise SystemExit(f"the engines disagree on a simple prompt: {first} and {second}")


def measure(workload: Workload, contestants: list[Contestant], rounds: int) -> list[list[float]]:
    rates: list[list[float]] = [[] for _ in contestants]
    for round_number in range(rounds):
        jobs = workload.jobs(round_number)
        for contestant, own in zip(contestants, rates, strict=True):
            own.append(workload.counted_tokens(jobs) / contestant.run(jobs, workload.clients).seconds)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--kernels", help="Hotshoe's instruction set; llama.cpp always uses the best.")
    parser.add_argument("--peers", type=Path, default=_ROOT / ".venv-peers", help="Where to install llama.cpp.")
    args = parser.parse_args()

    model = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    python, gguf = prepare_peer(args.peers.resolve(), model)
    options = json.dumps({"threads": args.threads, **({"kernels": args.kernels} if args.kernels else {})})
    with (
        closing(Contestant("Hotshoe", [sys.executable, "-m", "benchmarks.hotshoe_engine", model, options])) as ours,
        closing(
            Contestant("llama.cpp", [python, "-m", "benchmarks.llama_cpp_engine", gguf, str(args.threads)])
        ) as peer,
    ):
        check_agreement(ours, peer, model)
        print(f"Tokens a second on {args.threads} threads: the median of {args.rounds} rounds, and their range.\n")
        print("| Workload | Hotshoe | llama.cpp F16 | Ratio |\n|---|---|---|---|")
        for name in args.workloads:
            rates = measure(WORKLOADS[name], [ours, peer], args.rounds)
            cells = " | ".join(f"{statistics.median(own):.0f} ({min(own):.0f}-{max(own):.0f})" for own in rates)
            print(
                f"| `{name}` | {cells} | {statistics.median(rates[0]) / statistics.median(rates[1]):.2f} |", flush=True
            )
        resident = psutil.Process(ours.process.pid).memory_info().rss
        print(f"\nHotshoe's resident memory afterwards, with a 256 MiB cache: {resident / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
