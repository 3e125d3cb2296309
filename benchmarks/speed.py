"""Hotshoe through HTTP beside its peers, taking turns in one run."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks import models
from benchmarks.contestant import Contestant, Outcome
from benchmarks.hotshoe_server import HotshoeServer
from benchmarks.limits import Machine
from benchmarks.peers.install import Peers
from hotshoe.conformance._workloads import WORKLOADS, Workload

HEADER = "| Workload | Weights | Hotshoe | Best peer | Ratio | Share of the limit |\n|---|---|---|---|---|---|"

Engine = HotshoeServer | Contestant


class Cell(NamedTuple):
    workload: str
    weights: str
    rates: dict[str, list[float]]
    """Each engine's rate in each round, Hotshoe's first."""
    limit: float | None

    @property
    def ours(self) -> float:
        return median(self.rates["Hotshoe"])

    @property
    def best_peer(self) -> tuple[str, float]:
        return max(((name, median(rates)) for name, rates in list(self.rates.items())[1:]), key=lambda each: each[1])

    def row(self) -> str:
        (name, rate), own = self.best_peer, self.rates["Hotshoe"]
        digits, share = int(rate < 50), f"{self.ours / self.limit:.0%}" if self.limit else ""
        ours = f"{self.ours:.{digits}f} ({min(own):.{digits}f}-{max(own):.{digits}f})"
        peer = f"{rate:.{digits}f}, {name}"
        return f"| `{self.workload}` | {self.weights} | {ours} | {peer} | {self.ours / rate:.2f} | {share} |"


class Race(NamedTuple):
    peers: Peers
    machine: Machine
    threads: int
    rounds: int

    def small(self, bits: int) -> Iterator[Cell]:
        return self._generation(models.small_model(), "small", bits, list(WORKLOADS.values()))

    def large(self, folder: Path) -> Iterator[Cell]:
        # With half the requests, since the peers take minutes over each round.
        halved = [replace(WORKLOADS[name], requests=WORKLOADS[name].requests // 2) for name in ("single", "serve")]
        return self._generation(models.large_model(folder), "large", 16, halved)

    def gguf(self, folder: Path) -> Iterator[Cell]:
        """Both engines on one Q4_K_M file that llama.cpp quantised. It has no vocabulary."""
        model = models.large_model(folder)
        file = self.peers.gguf_file("large", "Q4_K_M")
        with ExitStack() as stack:
            peer = stack.enter_context(closing(self.peers.llama_cpp_on(model, "large", "Q4_K_M")))
            peer.generate([([1], 1)], 1)
            ours = stack.enter_context(closing(HotshoeServer(file, self.threads, "--tokenizer", str(model))))
            memory = psutil.Process(ours.process.pid).memory_info().rss
            sizes = f"{memory / 2**20:.0f} MiB with the runtime, for a file of {file.stat().st_size / 2**20:.0f} MiB"
            print(f"Q4_K_M: ready in {ours.seconds_to_ready:.1f} s, in {sizes}", file=sys.stderr)
            for name in ("single", "prefill", "serve"):
                workload = replace(WORKLOADS[name], requests=WORKLOADS[name].requests // 2)
                count = workload.counted_tokens(workload.jobs(0))
                yield Cell(name, "Q4_K_M, 1B", self._take_turns([ours, peer], count, partial(_run, workload)), None)

    def mixture(self, folder: Path, bits: int) -> Iterator[Cell]:
        """A mixture of 64 experts, beside llama.cpp."""
        return self._beside_llama_cpp(models.large_model(folder, models.MIXTURE), "1B mixture", bits, "write_gguf")

    def hybrid(self, folder: Path, bits: int) -> Iterator[Cell]:
        """A model with recurrent layers, beside llama.cpp."""
        return self._beside_llama_cpp(models.large_model(folder, models.HYBRID), "Qwen3.5", bits, "write_qwen35_gguf")

    def _beside_llama_cpp(self, model: Path, title: str, bits: int, gguf_writer: str) -> Iterator[Cell]:
        flags = ("--quantization", f"int{bits}") if bits < 16 else ()
        with ExitStack() as stack:
            engines: list[Engine] = [stack.enter_context(closing(HotshoeServer(model, self.threads, *flags)))]
            engines.append(stack.enter_context(closing(self.peers.llama_cpp(model, model.name, bits, gguf_writer))))
            for engine in engines:
                engine.generate([(list(range(300, 556)), 2)], 1)  # pages most weights in, off the clock
            for workload in WORKLOADS.values():
                count = workload.counted_tokens(workload.jobs(0))
                rates = self._take_turns(engines, count, partial(_run, workload))
                yield Cell(workload.name, f"{bits}-bit, {title}", rates, None)

    def embedding(self) -> Iterator[Cell]:
        model, batches = models.embedding_model(), models.embedding_batches(0)
        with ExitStack() as stack:
            engines: list[Engine] = [stack.enter_context(closing(HotshoeServer(model, self.threads)))]
            engines += [stack.enter_context(closing(peer)) for peer in self.peers.embedding(model)]
            ours, *theirs = (engine.embed(batches[:1]).result for engine in engines)
            if not np.allclose(theirs, ours, atol=1e-3):
                raise SystemExit("the engines disagree on an embedding")
            texts = [text for batch in batches for text in batch]
            lengths = [min(256, len(each)) for each in models.tokenizer(model).encode_batch(texts)]
            rates = self._take_turns(engines, len(texts), lambda engine, i: engine.embed(models.embedding_batches(i)))
            yield Cell("embed", "float32", rates, len(texts) / self.machine.embedding_seconds(model, lengths))

    def _generation(self, model: Path, name: str, bits: int, workloads: Sequence[Workload]) -> Iterator[Cell]:
        with ExitStack() as stack:
            flags = ("--quantization", f"int{bits}") if bits < 16 else ()
            engines: list[Engine] = [stack.enter_context(closing(HotshoeServer(model, self.threads, *flags)))]
            engines += [stack.enter_context(closing(peer)) for peer in self.peers.generating(model, name, bits)]
            prompt = models.tokenizer(model).encode("The capital of France is").ids
            ours, *theirs = (engine.generate([(prompt, 8)], 1).result for engine in engines)
            # Rounding may rightly change the choice of a quantised model, or of one with random weights.
            if (name, bits) == ("small", 16) and any(other != ours for other in theirs):
                raise SystemExit(f"the engines disagree on a simple prompt: {ours} and {theirs}")
            for workload in workloads:
                jobs = workload.jobs(0)
                count = workload.counted_tokens(jobs)
                rates = self._take_turns(engines, count, partial(_run, workload))
                limit = count / self.machine.generation_seconds(model, bits, jobs, workload.clients)
                weights = f"{bits}-bit" + ", 1B" * (name == "large")
                yield Cell(workload.name, weights, rates, limit if bits == 16 or workload.name == "single" else None)

    def _take_turns(
        self, engines: Sequence[Engine], count: int, run: Callable[[Engine, int], Outcome]
    ) -> dict[str, list[float]]:
        rates: dict[str, list[float]] = {engine.name: [] for engine in engines}
        for round_number in range(self.rounds):
            for engine in engines:
                rates[engine.name].append(count / run(engine, round_number).seconds)
        return rates


def _run(workload: Workload, engine: Engine, round_number: int) -> Outcome:
    return engine.generate(workload.jobs(round_number), workload.clients)
