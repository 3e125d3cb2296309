"""What Hotshoe's features cost or gain, each against Hotshoe without it, through HTTP."""

import random
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from statistics import median
from typing import Any

import psutil

from benchmarks import models
from benchmarks.contestant import Job
from benchmarks.hotshoe_server import HotshoeServer
from hotshoe.conformance._workloads import WORKLOADS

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

Timer = Callable[[int], float]


def report(threads: int, rounds: int) -> None:
    model, single, serve = models.small_model(), WORKLOADS["single"], WORKLOADS["serve"]

    def compare(plain: Timer, variants: Mapping[str, Timer]) -> None:
        seconds = [[timer(i * 10 + j) for j, timer in enumerate((plain, *variants.values()))] for i in range(rounds)]
        for column, name in enumerate(variants, 1):
            _row(name, f"{median(row[0] / row[column] for row in seconds):.2f} times the speed without")

    print("| What | Measured |\n|---|---|")
    with closing(HotshoeServer(model, threads, "--kv-cache-memory-bytes", "256MiB")) as server:
        process = psutil.Process(server.process.pid)
        _row("From the command to `/ready`", f"{server.seconds_to_ready:.1f} s")

        def alone(seed: int, **fields: Any) -> float:
            return server.generate(single.jobs(seed), 1, **fields).seconds

        def batched(seed: int) -> float:
            return server.generate(serve.jobs(seed), serve.clients).seconds

        compare(alone, {f"{name}, on `single`": partial(alone, **fields) for name, fields in _OPTIONS.items()})
        for name, timer in {"single": alone, "serve": batched}.items():
            compare(
                partial(_shifted, timer),
                {f"Another process busy on one core, on `{name}`": partial(_beside_a_busy_core, timer)},
            )
        _row("Resident memory after `serve`, with a 256 MiB cache", f"{process.memory_info().rss / 1e6:.0f} MB")
        _row("Decoding at 4,096 tokens of context", f"{_long_context_rate(server, rounds):.0f} tokens/s")
        time.sleep(1)
        process.cpu_percent()
        _row("An idle server", f"{process.cpu_percent(5):.1f}% of a core")

        with closing(HotshoeServer(model, threads, "--speculative-config", _SPECULATION)) as speculating:
            tasks: dict[str, tuple[list[Job], dict[str, Any]]] = {
                "editing a text": ([_chat(f"Repeat this text, but change Anna to Maria.\n\n{_TEXT}", 80)], {}),
                "open questions": ([_chat(each, 100) for each in _QUESTIONS], {"temperature": 0.8, "seed": 0}),
            }
            for name, (jobs, fields) in tasks.items():
                if server.generate(jobs, 1, **fields).result != speculating.generate(jobs, 1, **fields).result:
                    raise SystemExit("speculation changed the output")
                plain, faster = (partial(_same_jobs, each, jobs, fields) for each in (server, speculating))
                compare(plain, {f"Speculation, {name}": faster})


def _row(name: str, value: str) -> None:
    print(f"| {name} | {value} |", flush=True)


def _shifted(timer: Timer, seed: int) -> float:
    """Use prompts that no earlier comparison has left in the prefix cache."""
    return timer(1000 + seed)


def _same_jobs(server: HotshoeServer, jobs: list[Job], fields: Mapping[str, Any], seed: int) -> float:
    return server.generate(jobs, 1, **fields).seconds


def _beside_a_busy_core(timer: Timer, seed: int) -> float:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return _shifted(timer, seed)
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
