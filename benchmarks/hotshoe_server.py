"""Hotshoe as a contestant: `hotshoe serve` on loopback, with a thread and a connection for each request."""

import base64
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contestant import Job, Outcome

EARLIER = "earlier Hotshoe"
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class HotshoeServer:
    def __init__(self, model: Path, threads: int, *flags: str, python: str | Path | None = None) -> None:
        """`python` is an interpreter that has another release installed."""
        self.name = EARLIER if python else "Hotshoe"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, start = f"http://127.0.0.1:{port}", time.perf_counter()
        device = ("--device", "cpu", "--additional-config", json.dumps({"threads": threads}))
        command = (
            python or sys.executable,
            "-m",
            "hotshoe",
            "serve",
            model,
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
        )
        self.process = subprocess.Popen([*command, *device, "--disable-log-stats", *flags], stdout=sys.stderr)
        while not self._is_ready():
            if self.process.poll() is not None:
                raise SystemExit("hotshoe serve has died")
            time.sleep(0.1)
        self.seconds_to_ready = time.perf_counter() - start

    def generate(self, jobs: Sequence[Job], clients: int, **fields: Any) -> Outcome:
        """The result is each job's tokens, unless they are streamed."""

        def complete(job: Job) -> list[int] | None:
            prompt, count = job
            body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True, **fields}
            if fields.get("stream"):
                if not self._post("completions", body).endswith(b"data: [DONE]\n\n"):
                    raise SystemExit("a stream broke off")
                return None
            reply = json.loads(self._post("completions", {**body, "return_token_ids": True}))
            token_ids: list[int] = reply["choices"][0]["token_ids"]
            if len(token_ids) != count:
                raise SystemExit("Hotshoe generated another number of tokens than it was asked for")
            return token_ids

        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            outputs = list(pool.map(complete, jobs))
        return Outcome(time.perf_counter() - start, outputs)

    def time_phases(self, job: Job) -> tuple[float, float]:
        """Return the seconds to the first token and from there to the last. The prefix cache holds the prompt."""
        prompt, count = job
        first, again, whole = (self.generate([(prompt, new)], 1).seconds for new in (1, 1, count))
        return first, whole - again

    def embed(self, batches: Sequence[Sequence[str]]) -> Outcome:
        """The result is the first text's vector."""
        start = time.perf_counter()
        replies = [
            json.loads(self._post("embeddings", {"input": each, "encoding_format": "base64"})) for each in batches
        ]
        first = np.frombuffer(base64.b64decode(replies[0]["data"][0]["embedding"]), np.float32)
        return Outcome(time.perf_counter() - start, first.tolist())

    def close(self) -> None:
        self.process.terminate()
        self.process.wait()

    def _post(self, route: str, body: object) -> bytes:
        headers = {"Content-Type": "application/json"}
        with _OPENER.open(
            urllib.request.Request(f"{self.url}/v1/{route}", json.dumps(body).encode(), headers)
        ) as reply:
            content: bytes = reply.read()
            return content

    def _is_ready(self) -> bool:
        try:
            _OPENER.open(f"{self.url}/ready").close()
        except OSError:
            return False
        return True
