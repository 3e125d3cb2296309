"""What Hotshoe's features cost or gain, each against Hotshoe without it, through HTTP."""

import itertools
import random
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import psutil

from benchmarks import models
from benchmarks.contestant import Job
from benchmarks.hotshoe_server import HotshoeServer
from hotshoe import LLM, SamplingParams
from hotshoe.conformance._workloads import WORKLOADS, Workload

_SPECULATION = '{"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_max": 4, "prompt_lookup_min": 2}'
_OPTIONS: dict[str, dict[str, Any]] = {
    "Sampling with top-p 0.9": {"temperature": 1, "top_p": 0.9},
    "Five logprobs a token": {"logprobs": 5},
    "Streaming": {"stream": True},
}
_QUESTIONS = ("Write a story about a lighthouse keeper.", "Explain why the sky is blue.", "Plan a weekend in Rome.")
_TEXT = (
    "The ferry leaves the harbour at seven every morning, and on most days Anna is the first passenger on board. "
    "She buys a coffee, finds a seat by the window and watches the town disappear behind the cliffs. The crossing "
    "takes forty minutes in calm weather. On the island she teaches mathematics to eleven children in a school with "
    "one room, and in the afternoon she helps her brother repair fishing nets until the last boat takes her home."
)

Timer = Callable[[], float]

_fresh_rounds = itertools.count()  # so that no prompt is in a prefix cache


class _Table:
    def __init__(self, rounds: int) -> None:
        self.rounds = rounds
        print("| What | Measured |\n|---|---|")

    def row(self, name: str, value: str) -> None:
        print(f"| {name} | {value} |", flush=True)

    def compare(self, name: str, plain: Timer, variant: Timer, *, rounds: int | None = None) -> None:
        """A machine's speed drifts, so each round times the two back to back."""
        ratios = [plain() / variant() for _ in range(rounds or self.rounds)]
        self.row(name, f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})")


def report(threads: int, rounds: int) -> None:
    model, table = models.small_model(), _Table(rounds)
    with closing(HotshoeServer(model, threads, "--kv-cache-memory-bytes", "256MiB")) as server:
        process = psutil.Process(server.process.pid)
        table.row("From the command to `/ready`", f"{server.seconds_to_ready:.1f} s")
        timers = {name: partial(_through_http, server, workload) for name, workload in WORKLOADS.items()}
        with LLM(str(model), device="cpu", max_num_seqs=16, additional_config={"threads": threads}) as llm:
            for name, timer in timers.items():
                table.compare(f"HTTP against in process, `{name}`", partial(in_process, llm, WORKLOADS[name]), timer)
        table.row("Resident memory after `serve`, with a 256 MiB cache", f"{process.memory_info().rss / 1e6:.0f} MB")
        # These differences are smaller than a shared machine's drift, so they get more and shorter rounds.
        brief = partial(_through_http, server, replace(WORKLOADS["single"], requests=1, new_tokens=(48, 48)))
        for name, fields in _OPTIONS.items():
            table.compare(f"{name}, one client", brief, partial(brief, **fields), rounds=4 * rounds + 1)
        table.compare(
            "Another process busy on one core, `single`",
            timers["single"],
            partial(_beside_a_busy_core, timers["single"]),
        )
        table.row("Decoding at 4,096 tokens of context", f"{_long_context_rate(server, rounds):.0f} tokens/s")
        time.sleep(1)
        process.cpu_percent()
        table.row("An idle server", f"{process.cpu_percent(10):.1f}% of a core")
        with closing(HotshoeServer(model, threads, "--speculative-config", _SPECULATION)) as speculating:
            _speculation(table, server, speculating)


def _speculation(table: _Table, plain: HotshoeServer, speculating: HotshoeServer) -> None:
    tasks: dict[str, tuple[list[Job], dict[str, Any]]] = {
        "editing a text": ([_chat(f"Repeat this text, but change Anna to Maria.\n\n{_TEXT}", 80)], {}),
        "open questions, sampled": ([_chat(each, 64) for each in _QUESTIONS], {"temperature": 0.8, "seed": 0}),
    }
    for name, (jobs, fields) in tasks.items():
        if plain.generate(jobs, 1, **fields).result != speculating.generate(jobs, 1, **fields).result:
            raise SystemExit("speculation changed the output")
        without, with_drafts = (partial(_seconds, each, jobs, fields) for each in (plain, speculating))
        table.compare(f"Speculation, {name}", without, with_drafts)


def _seconds(server: HotshoeServer, jobs: list[Job], fields: Mapping[str, Any]) -> float:
    return server.generate(jobs, 1, **fields).seconds


def _through_http(server: HotshoeServer, workload: Workload, **fields: Any) -> float:
    return server.generate(workload.jobs(next(_fresh_rounds)), workload.clients, **fields).seconds


def in_process(llm: LLM, workload: Workload) -> float:
    jobs, start = workload.jobs(next(_fresh_rounds)), time.perf_counter()
    for together in [jobs] if workload.clients > 1 else [[job] for job in jobs]:
        params = [SamplingParams(temperature=0, max_tokens=job.new_tokens, ignore_eos=True) for job in together]
        llm.generate([{"prompt_token_ids": job.prompt} for job in together], params, use_tqdm=False)
    return time.perf_counter() - start


def _beside_a_busy_core(timer: Timer) -> float:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return timer()
        finally:
            busy.kill()


def _long_context_rate(server: HotshoeServer, rounds: int) -> float:
    """The prefix cache holds the prompt, and the time to the first token is taken off."""
    prompt, count = random.Random(0).choices(range(300, 30000), k=4096), 64
    server.generate([(prompt, 1)], 1)
    timed = [[server.generate([(prompt, new)], 1).seconds for new in (1, 1 + count)] for _ in range(rounds)]
    return median(count / (whole - first) for first, whole in timed)


def _chat(request: str, new_tokens: int) -> Job:
    text = f"<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n"
    return models.tokenizer(models.small_model()).encode(text).ids, new_tokens
