"""How much of a step one thread does alone, which limits what more cores gain: python -m benchmarks.serial_share"""

import argparse
import ctypes
import random
import time
from pathlib import Path

import psutil

from benchmarks import models
from hotshoe import LLM, SamplingParams
from hotshoe_cpu._library import instruction_sets, library_path, open_library

# Sequences, prompt tokens and steps.
_CASES = {"One decode": (1, 1, 64), "16 decodes": (16, 1, 16), "A prompt of 512": (1, 512, 1)}


def report(model: Path, quantization: str | None, threads: int) -> None:
    kernels = instruction_sets()[0]
    library = open_library(library_path(kernels))

    def totals() -> tuple[int, float]:
        """Return the barriers so far, and the seconds that were not spent on shared work."""
        shared = (ctypes.c_int64 * 2)()
        library.hotshoe_pool_totals(shared)
        return shared[0], time.perf_counter() - shared[1] / 1e9

    options = {"threads": threads, "kernels": kernels}
    tokens = random.Random(0)
    print("| Step | Milliseconds | Of them serial | Barriers |\n|---|---|---|---|")
    with LLM(str(model), device="cpu", quantization=quantization, additional_config=options) as llm:
        for name, (sequences, length, steps) in _CASES.items():
            prompts = [tokens.choices(range(300, 30000), k=length) for _ in range(sequences)]
            params = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True)
            llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
            llm.reset_prefix_cache()  # so the timed run does the same work, in memory that is resident
            time.sleep(1)
            start = time.perf_counter()
            barriers_before, serial_before = totals()
            llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
            barriers, serial = totals()
            whole_ms = (time.perf_counter() - start) / steps * 1e3
            serial_ms = (serial - serial_before) / steps * 1e3
            share = f"{serial_ms:.1f} ({serial_ms / whole_ms:.1%})"
            print(f"| {name} | {whole_ms:.1f} | {share} | {(barriers - barriers_before) / steps:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="A folder. The default is SmolLM2-135M-Instruct.")
    parser.add_argument("--quantization")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    args = parser.parse_args()
    report(args.model or models.small_model(), args.quantization, args.threads)
