"""Each engine runs in a process of its own, which sleeps while the others are timed."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

Job = tuple[list[int], int]  # a prompt, and how many tokens to generate
Generate = Callable[[list[Job], int], list[list[int]]]


class Outcome(NamedTuple):
    seconds: float
    outputs: list[list[int]]


class Contestant:
    """The parent's end."""

    def __init__(self, name: str, command: Sequence[str | Path]) -> None:
        self.name = name
        root = Path(__file__).parents[1]
        self.process = subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def run(self, jobs: Sequence[Job], clients: int) -> Outcome:
        assert self.process.stdin
        assert self.process.stdout
        print(json.dumps([jobs, clients]), file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        if not reply:
            raise SystemExit(f"{self.name} has died")
        outcome = Outcome(*json.loads(reply))
        if [len(output) for output in outcome.outputs] != [new_tokens for _, new_tokens in jobs]:
            raise SystemExit(f"{self.name} generated another number of tokens than it was asked for")
        return outcome

    def close(self) -> None:
        self.process.communicate()


def serve(generate: Generate) -> None:
    """The child's end: time each line of jobs that arrives."""
    for line in sys.stdin:
        jobs, clients = json.loads(line)
        start = time.perf_counter()
        outputs = generate(jobs, clients)
        print(json.dumps([time.perf_counter() - start, outputs]), flush=True)
