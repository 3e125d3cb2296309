"""Each peer runs in a process of its own, which sleeps while the others are timed."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]

Job = tuple[list[int], int]  # a prompt, and how many tokens to generate


class Outcome(NamedTuple):
    seconds: float
    result: Any


class Contestant:
    """The parent's end."""

    def __init__(self, name: str, command: Sequence[str | Path]) -> None:
        self.name = name
        self._process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def generate(self, jobs: Sequence[Job], clients: int) -> Outcome:
        """The result is each job's tokens."""
        outcome = self.call("generate", jobs, clients)
        if [len(output) for output in outcome.result] != [new_tokens for _, new_tokens in jobs]:
            raise SystemExit(f"{self.name} generated another number of tokens than it was asked for")
        return outcome

    def time_phases(self, job: Job) -> tuple[float, float]:
        """Return the seconds to the first token and from there to the last."""
        first, rest = self.call("time_phases", *job).result
        return first, rest

    def embed(self, batches: Sequence[Sequence[str]]) -> Outcome:
        """The result is the first text's vector."""
        return self.call("embed", batches)

    def call(self, function: str, *arguments: object) -> Outcome:
        assert self._process.stdin
        assert self._process.stdout
        print(json.dumps([function, *arguments]), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        if not reply:
            raise SystemExit(f"{self.name} has died")
        return Outcome(*json.loads(reply))

    def close(self) -> None:
        self._process.communicate()


def serve(**functions: Callable[..., object]) -> None:
    """The child's end: time each call that arrives."""
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        start = time.perf_counter()
        result = functions[name](*arguments)
        print(json.dumps([time.perf_counter() - start, result]), flush=True)
