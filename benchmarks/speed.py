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
from benchmarks.hotshoe_server import EARLIER, HotshoeServer
from benchmarks.limits import Machine
from benchmarks.peers.install import Peers
from hotshoe.conformance._workloads import WORKLOADS, Workload

HEADER = (
    "| Workload | Weights | Hotshoe | Best peer | Ratio | Share of the limit | Over the earlier release |\n"
    "|---|---|---|---|---|---|---|"
)
_LONG = Workload("long", requests=1, clients=1, prompt_tokens=(8192, 8192), new_tokens=(129, 129))
# For the larger models, over which the peers take minutes in each round.
_HALVED = [replace(workload, requests=workload.requests // 2) for workload in WORKLOADS.values()]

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
        peers = [(name, median(rates)) for name, rates in self.rates.items() if name not in ("Hotshoe", EARLIER)]
        return max(peers, key=lambda each: each[1])

    def row(self) -> str:
        (name, rate), own = self.best_peer, self.rates["Hotshoe"]
        digits, share = int(rate < 50), f"{self.ours / self.limit:.0%}" if self.limit else ""
        ours = f"{self.ours:.{digits}f} ({min(own):.{digits}f}-{max(own):.{digits}f})"
        peer = f"{rate:.{digits}f}, {name}"
        gain = f"{self.ours / median(self.rates[EARLIER]):.2f}" if EARLIER in self.rates else ""
        return f"| `{self.workload}` | {self.weights} | {ours} | {peer} | {self.ours / rate:.2f} | {share} | {gain} |"


class Race(NamedTuple):
    peers: Peers
    machine: Machine
    threads: int
    rounds: int
    earlier: Path | None = None
    """An interpreter that has an earlier release installed, which then takes its turns too."""

    def small(self, bits: int) -> Iterator[Cell]:
        return self._generation(models.small_model(), "small", bits, list(WORKLOADS.values()))

    def large(self, folder: Path, bits: int) -> Iterator[Cell]:
        return self._generation(models.large_model(folder), "large", bits, _HALVED)

    def long_context(self, bits: int) -> Iterator[Cell]:
        """An 8,192-token prompt and the decoding after it, timed apart."""
        model = models.small_model()
        # The prompt alone fills the model's context. Only the speed counts here.
        longer = ("--hf-overrides", '{"max_position_embeddings": 16384}')
        with ExitStack() as stack:
            engines = self._our_servers(stack, model, bits, *longer)
            engines += [stack.enter_context(closing(peer)) for peer in self.peers.generating(model, "small", bits)]
            prefill: dict[str, list[float]] = {engine.name: [] for engine in engines}
            decode: dict[str, list[float]] = {engine.name: [] for engine in engines}
            _page_in(engines)
            for round_number in range(self.rounds):
                (job,) = _LONG.jobs(round_number)
                for engine in engines:
                    _wait_for_quiet()
                    first, rest = engine.time_phases(job)
                    prefill[engine.name].append(len(job.prompt) / first)
                    decode[engine.name].append((job.new_tokens - 1) / rest)
            yield Cell("long prefill", f"{bits}-bit", prefill, None)
            yield Cell("long decode", f"{bits}-bit", decode, None)

    def gguf(self, folder: Path) -> Iterator[Cell]:
        """Both engines on one Q4_K_M file that llama.cpp quantised. It has no vocabulary."""
        model = models.large_model(folder)
        file = self.peers.gguf_file("large", "Q4_K_M")
        with ExitStack() as stack:
            peer = stack.enter_context(closing(self.peers.llama_cpp_on(model, "large", "Q4_K_M")))
            peer.generate([([1], 1)], 1)  # which waits until it has written the file
            ours = stack.enter_context(closing(HotshoeServer(file, self.threads, "--tokenizer", str(model))))
            memory = psutil.Process(ours.process.pid).memory_info().rss
            sizes = f"{memory / 2**20:.0f} MiB with the runtime, for a file of {file.stat().st_size / 2**20:.0f} MiB"
            print(f"Q4_K_M: ready in {ours.seconds_to_ready:.1f} s, in {sizes}", file=sys.stderr)
            yield from self._cells([ours, peer], "Q4_K_M, 1B")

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
            yield from self._cells(engines, f"{bits}-bit, {title}")

    def _cells(self, engines: Sequence[Engine], weights: str) -> Iterator[Cell]:
        _page_in(engines)
        for workload in _HALVED:
            count = workload.counted_tokens(workload.jobs(0))
            yield Cell(workload.name, weights, self._take_turns(engines, count, partial(_run, workload)), None)

    def embedding(self, bits: int) -> Iterator[Cell]:
        model, batches = models.embedding_model(), models.embedding_batches(0)
        with ExitStack() as stack:
            engines = self._our_servers(stack, model, bits)
            engines += [stack.enter_context(closing(peer)) for peer in self.peers.embedding(model)]
            ours, *theirs = (engine.embed(batches[:1]).result for engine in engines)
            for engine, vector in zip(engines[1:], theirs, strict=True):
                is_exact = bits == 32 and "default" not in engine.name
                if not (np.allclose(vector, ours, atol=1e-3) if is_exact else np.dot(vector, ours) > 0.99):
                    raise SystemExit(f"{engine.name} disagrees on an embedding")
            texts = [text for batch in batches for text in batch]
            lengths = [min(256, len(each)) for each in models.tokenizer(model).encode_batch(texts)]
            rates = self._take_turns(engines, len(texts), lambda engine, i: engine.embed(models.embedding_batches(i)))
            least = self.machine.embedding_seconds(model, bits, lengths)
            yield Cell(
                "embed", "float32" if bits == 32 else f"{bits}-bit", rates, len(texts) / least if least else None
            )

    def _our_servers(self, stack: ExitStack, model: Path, bits: int, *flags: str) -> list[Engine]:
        if bits < 16:
            flags += ("--quantization", f"int{bits}")
        servers: list[Engine] = []
        for python in (None, self.earlier) if self.earlier else (None,):
            server = stack.enter_context(closing(HotshoeServer(model, self.threads, *flags, python=python)))
            print(f"{server.name} at {bits} bits: ready in {server.seconds_to_ready:.1f} s", file=sys.stderr)
            servers.append(server)
        return servers

    def _generation(self, model: Path, name: str, bits: int, workloads: Sequence[Workload]) -> Iterator[Cell]:
        with ExitStack() as stack:
            engines = self._our_servers(stack, model, bits)
            engines += [stack.enter_context(closing(peer)) for peer in self.peers.generating(model, name, bits)]
            prompt = models.tokenizer(model).encode("The capital of France is").ids
            ours, *theirs = (engine.generate([(prompt, 8)], 1).result for engine in engines)
            # Rounding may rightly change the choice of a quantised model, or of one with random weights.
            # So may bfloat16 arithmetic, after some tokens.
            if (name, bits) == ("small", 16) and any(other[0][:2] != ours[0][:2] for other in theirs):
                raise SystemExit(f"the engines disagree on a simple prompt: {ours} and {theirs}")
            for workload in workloads:
                jobs = workload.jobs(0)
                count = workload.counted_tokens(jobs)
                rates = self._take_turns(engines, count, partial(_run, workload))
                limit = count / self.machine.generation_seconds(model, bits, jobs, workload.clients)
                weights = f"{bits}-bit" + ", 1B" * (name == "large")
                is_known = self.machine.rates(bits) or workload.name == "single"
                yield Cell(workload.name, weights, rates, limit if is_known else None)

    def _take_turns(
        self, engines: Sequence[Engine], count: int, run: Callable[[Engine, int], Outcome]
    ) -> dict[str, list[float]]:
        rates: dict[str, list[float]] = {engine.name: [] for engine in engines}
        for round_number in range(self.rounds):
            for engine in engines:
                _wait_for_quiet()
                rates[engine.name].append(count / run(engine, round_number).seconds)
        return rates


def _wait_for_quiet() -> None:
    """An engine may go on working after its turn, which must not slow the next one."""
    for _ in range(50):
        if sum(psutil.cpu_percent(0.1, percpu=True)) < 25:
            return


def _page_in(engines: Sequence[Engine]) -> None:
    """Have each engine touch its weights, off the clock."""
    for engine in engines:
        engine.generate([(list(range(300, 428)), 2)], 1)


def _run(workload: Workload, engine: Engine, round_number: int) -> Outcome:
    return engine.generate(workload.jobs(round_number), workload.clients)
