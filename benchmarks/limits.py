"""The least time that a workload can take here: in each phase, the larger of reading the weights and the arithmetic."""

import json
import math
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
    bfloat16_flops: float
    byte_ops: float
    """Like `bfloat16_flops`, 0 where it was not measured."""

    def rates(self, bits: int) -> tuple[float, float] | None:
        """Return the operations a second in products and in attention, which is in 16 bits below 16 bits too."""
        if bits < 16:
            return (self.byte_ops, self.byte_ops / 2) if self.byte_ops else None
        rate = max(self.flops, self.bfloat16_flops) if bits == 16 else self.flops
        return rate, rate

    @classmethod
    def measure(cls, threads: int) -> "Machine":
        with tempfile.TemporaryDirectory() as folder:
            flags = ("-O3", "-march=native", "-ffp-contract=fast", "-pthread")
            subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", f"{folder}/limits"], check=True)
            return cls(*map(float, subprocess.check_output([f"{folder}/limits", str(threads)]).split()))

    def generation_seconds(self, model: Path, bits: int, jobs: Sequence[Job], clients: int) -> float:
        """Where the rate of integer products is not known, only the reading counts."""
        product_rate, attention_rate = self.rates(bits) or (math.inf, math.inf)
        config = json.loads((model / "config.json").read_text())
        size, depth = config["hidden_size"], config["num_hidden_layers"]
        key_size = size // config["num_attention_heads"] * config["num_key_value_heads"]
        layers: int = depth * size * (2 * size + 2 * key_size + 3 * config["intermediate_size"])
        head: int = size * config["vocab_size"]
        reading = (layers * _BYTES[bits][0] + head * _BYTES[bits][1]) / self.bytes_per_second

        def arithmetic(start: int, end: int, samples: int) -> float:
            attention: int = depth * size * (end**2 - start**2)
            return 2 * (layers * (end - start) + head * samples) / product_rate + 2 * attention / attention_rate

        prompts = sum(arithmetic(0, len(prompt), 1) for prompt, _ in jobs)
        decodes = sum(arithmetic(len(prompt), len(prompt) + count - 1, count - 1) for prompt, count in jobs)
        steps = sum(count - 1 for _, count in jobs) / clients
        return float(max(prompts, reading * len(jobs) / clients) + max(decodes, reading * steps))

    def embedding_seconds(self, model: Path, bits: int, lengths: Sequence[int]) -> float:
        product_rate, attention_rate = self.rates(bits) or (math.inf, math.inf)
        config = json.loads((model / "config.json").read_text())
        size, depth = config["hidden_size"], config["num_hidden_layers"]
        per_token = size * (4 * size + 2 * config["intermediate_size"])
        products, attention = per_token * sum(lengths), 2 * size * sum(length**2 for length in lengths)
        return float(2 * depth * (products / product_rate + attention / attention_rate))
