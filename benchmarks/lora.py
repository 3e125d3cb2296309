"""What LoRA costs: the `serve` workload over four adapters of rank 16, against the base on a server without LoRA.

    python -m benchmarks.lora [--model MODEL] [--quantization int8]

The adapters are random and adapt every linear layer of every block. Requests take them in turn, and the two servers
take turns in each round. It fails below 0.8 of the base's output tokens a second.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from benchmarks import models
from benchmarks.contestant import Job
from benchmarks.hotshoe_server import HotshoeServer
from hotshoe.conformance._workloads import WORKLOADS

GOAL = 0.8
ADAPTERS = 4
RANK = 16


def save_adapter(folder: Path, model: Path, seed: int) -> None:
    """Write an adapter in PEFT's format, for a model with Llama's names."""
    random = np.random.default_rng(seed)
    tensors = {}
    for file in model.glob("*.safetensors"):
        with safe_open(file, "np") as weights:
            for name in filter(lambda name: name.endswith("_proj.weight"), weights.keys()):
                outputs, inputs = weights.get_slice(name).get_shape()
                module = f"base_model.model.{name.removesuffix('.weight')}"
                tensors[f"{module}.lora_A.weight"] = random.standard_normal((RANK, inputs), np.float32) / 50
                tensors[f"{module}.lora_B.weight"] = random.standard_normal((outputs, RANK), np.float32) / 50
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))


def rate(server: HotshoeServer, names: Sequence[str], jobs: Sequence[Job], clients: int) -> float:
    """Return the output tokens a second."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        calls = [pool.submit(server.generate, [job], 1, model=names[n % len(names)]) for n, job in enumerate(jobs)]
    seconds = time.perf_counter() - start
    return sum(len(call.result().result[0]) for call in calls) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, help="a folder; default: SmolLM2-135M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--requests", type=int, default=WORKLOADS["serve"].requests)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = args.model or models.small_model()
    workload = replace(WORKLOADS["serve"], requests=args.requests)
    flags = ["--served-model-name", "base", "--disable-uvicorn-access-log"]
    if args.quantization:
        flags += ["--quantization", args.quantization]

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        names = [f"adapter-{number}" for number in range(ADAPTERS)]
        lora_flags = ["--enable-lora", "--max-loras", str(ADAPTERS), "--lora-modules"]
        for number, name in enumerate(names):
            save_adapter(folder / name, model, number)
            lora_flags.append(f"{name}={folder / name}")
        plain = stack.enter_context(closing(HotshoeServer(model, args.threads, *flags)))
        adapted = stack.enter_context(closing(HotshoeServer(model, args.threads, *flags, *lora_flags)))
        contestants = [(plain, ["base"]), (adapted, names)]
        for server, served in contestants:
            rate(server, served, [([1, 2], 2)] * ADAPTERS, ADAPTERS)
        rounds = [
            [rate(server, served, workload.jobs(number), workload.clients) for server, served in contestants]
            for number in range(args.rounds)
        ]

    base, with_adapters = map(median, zip(*rounds, strict=True))
    ratio = with_adapters / base
    print(json.dumps({"base": round(base, 1), "adapters": round(with_adapters, 1), "ratio": round(ratio, 2)}))
    if ratio < GOAL:
        sys.exit(f"the adapters made less than {GOAL} times the output tokens a second of the base")


if __name__ == "__main__":
    main()
