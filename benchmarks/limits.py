"""The least time that a workload can take here: in each phase, the larger of reading the weights and the arithmetic."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.contestant import Job

# Bytes that a weight takes in the layers and in the output head, with its share of a 16-bit scale.
_BYTES = {16: (2.0, 2.0), 8: (34 / 32, 34 / 32), 4: (18 / 32, 34 / 32)}


class Machine(NamedTuple):
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls, threads: int) -> "Machine":
        with tempfile.TemporaryDirectory() as folder:
            flags = ("-O3", "-march=native", "-ffp-contract=fast", "-pthread")
            subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", f"{folder}/limits"], check=True)
            return cls(*map(float, subprocess.check_output([f"{folder}/limits", str(threads)]).split()))

    def generation_seconds(self, model: Path, bits: int, jobs: Sequence[Job], clients: int) -> float:
        """Integer products are not held to the float32 rate, so below 16 bits only the reading counts."""
        config = json.loads((model / "config.json").read_text())
        size, depth = config["hidden_size"], config["num_hidden_layers"]
        key_size = size // config["num_attention_heads"] * config["num_key_value_heads"]
        layers: int = depth * size * (2 * size + 2 * key_size + 3 * config["intermediate_size"])
        head: int = size * config["vocab_size"]
        reading = (layers * _BYTES[bits][0] + head * _BYTES[bits][1]) / self.bytes_per_second

        def arithmetic(start: int, end: int, samples: int) -> float:
            attention: int = depth * size * (end**2 - start**2)
            return (bits == 16) * 2 * (layers * (end - start) + head * samples + attention) / self.flops

        prompts = sum(arithmetic(0, len(prompt), 1) for prompt, _ in jobs)
        decodes = sum(arithmetic(len(prompt), len(prompt) + count - 1, count - 1) for prompt, count in jobs)
        steps = sum(count - 1 for _, count in jobs) / clients
        return float(max(prompts, reading * len(jobs) / clients) + max(decodes, reading * steps))

    def embedding_seconds(self, model: Path, lengths: Sequence[int]) -> float:
        config = json.loads((model / "config.json").read_text())
        size, depth = config["hidden_size"], config["num_hidden_layers"]
        per_token = size * (4 * size + 2 * config["intermediate_size"])
        return float(sum(2 * depth * length * (per_token + 2 * size * length) for length in lengths) / self.flops)
