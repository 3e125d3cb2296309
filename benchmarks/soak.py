"""Soak a server on loopback with mixed requests, some invalid and some abandoned, on tiny random models.

    python -m benchmarks.soak [--clients 64] [--requests 5000]

It fails if a valid request fails or changes its answer, an invalid one is not refused, a block does not come back, or
the server's memory grows.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil

MOST_GROWTH = 0.02
"""Of resident memory, from the end of the first half to the end of the second."""
BLOCKS = 160  # too few for all the clients at once, so sequences are preempted
PATIENCE = 300
COMPLETE, CHAT, EMBED = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"
# The tokenizers library caches some 10,000 words a thread, so ever new words would look like a leak for a while.
WORDS = ["the", "river", "city", "market", "water", "Zürich", "한국어", "😀", "42", "engine,", "paper.", "\n"]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "additionalProperties": False}
FAULTS: list[dict[str, Any]] = [
    {"logit_bias": {"999999": 5}},
    {"seed": 2**64},
    {"top_k": 0.01},
    {"prompt": [5] * 600},
    {"prompt": [-1]},
    {"guided_json": {"type": "nonsense"}},
    {"model": "embedder"},
    {"model": "nobody"},
]


class Request(NamedTuple):
    kind: str
    route: str
    body: dict[str, Any]


def save_model(folder: Path) -> None:
    import tokenizers
    import transformers

    pieces = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 512, **shape}
    (folder / "config.json").write_text(json.dumps({**config, "vocab_size": len(pieces), "eos_token_id": 0}))


@contextmanager
def serving(folder: Path) -> Iterator[tuple[str, psutil.Process]]:
    models = [
        {"model": str(folder), "served-model-name": "writer", "num-gpu-blocks-override": BLOCKS},
        {"model": str(folder), "served-model-name": "embedder", "convert": "embed"},
    ]
    config, log = folder / "serve.yaml", folder / "log"
    config.write_text(json.dumps({"load-format": "dummy", "host": "127.0.0.1", "port": 0, "models": models}))
    command = [sys.executable, "-m", "hotshoe", "serve", "--config", str(config), "--disable-uvicorn-access-log"]
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as server:
        try:
            deadline = time.monotonic() + PATIENCE
            while not (ready := re.search(r"ready: writer, embedder at (\S+)", log.read_text())):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(log.read_text())
                time.sleep(0.2)
            yield ready[1], psutil.Process(server.pid)
        finally:
            server.terminate()


def valid_request(rng: random.Random) -> Request:
    text = "a shared start " * rng.randint(0, 4) + " ".join(rng.choices(WORDS, k=rng.randint(1, 20)))
    if rng.random() < 0.15:
        return Request(
            "valid", EMBED, {"model": "embedder", "input": [text[i:] or "a" for i in range(rng.randint(1, 8))]}
        )
    options: list[dict[str, Any]] = [
        {"temperature": 0},
        {"n": 3, "top_p": 0.9},
        {"top_k": 5, "repetition_penalty": 1.2},
        {"stop": ["ab", "z"]},
        {"logprobs": True, "top_logprobs": 5},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"tools": [{"function": {"name": "f", "parameters": SCHEMA}}], "tool_choice": "required"},
    ]
    body = {"model": "writer", "max_tokens": rng.randint(1, 48), "seed": rng.getrandbits(32), "return_token_ids": True}
    body["stream"] = rng.random() < 0.5
    if rng.random() < 0.5:
        return Request("valid", CHAT, {**body, "messages": [{"role": "user", "content": text}], **rng.choice(options)})
    return Request(
        "valid", COMPLETE, {**body, "prompt": text, **rng.choice([*options[:4], {"echo": True, "logprobs": 2}])}
    )


def draw_requests(count: int) -> list[Request]:
    """Valid requests come from a pool, so that each is asked several times among different neighbours."""
    rng, plain = random.Random(0), {"model": "writer", "prompt": "a"}
    pool = [valid_request(rng) for _ in range(count // 4 + 1)]
    requests = [Request("invalid", COMPLETE, plain | rng.choice(FAULTS)) for _ in range(count // 10)]
    endless = plain | {"max_tokens": 500, "ignore_eos": True, "n": 2}
    requests += [Request("abandoned", COMPLETE, endless | {"stream": i % 2 == 0}) for i in range(count // 10)]
    requests += rng.choices(pool, k=count - len(requests))
    rng.shuffle(requests)
    return requests


def answer_of(request: Request, reply: httpx.Response) -> object:
    """Return the vectors, or each sample's tokens. Raise if anything is missing."""
    reply.raise_for_status()
    if request.route == EMBED:
        return [each["embedding"] for each in reply.json()["data"]]
    *events, last = (
        reply.text.removesuffix("\n\n").split("\n\n") if request.body["stream"] else [reply.text, "data: [DONE]"]
    )
    choices = [choice for event in events for choice in json.loads(event.removeprefix("data: "))["choices"]]
    samples = range(request.body.get("n", 1))
    if last != "data: [DONE]" or sorted(each["index"] for each in choices if each["finish_reason"]) != list(samples):
        raise ValueError("a sample did not finish")
    return [[t for each in choices if each["index"] == i for t in each.get("token_ids", ())] for i in samples]


class Soak:
    def __init__(self, url: str, server: psutil.Process, requests: list[Request]) -> None:
        self.sent: Counter[str] = Counter()
        self.problems: list[str] = []
        self.resident: list[int] = []
        self._url = url
        self._server = server
        self._total = len(requests)
        self._unsent = iter(requests)
        self._answers: dict[int, object] = {}
        self._delays = random.Random(1)

    async def run(self, clients: int) -> None:
        await asyncio.gather(*(self._client() for _ in range(clients)))

    async def _client(self) -> None:
        async with httpx.AsyncClient(base_url=self._url, timeout=PATIENCE, trust_env=False, verify=False) as http:
            for request in self._unsent:
                try:
                    await self._send(http, request)
                except (httpx.HTTPError, ValueError, KeyError) as error:
                    self.problems.append(f"{request}: {error!r}")
                self.sent[request.kind] += 1
                if self.sent.total() % max(1, self._total // 10) == 0:
                    self.resident.append(self._server.memory_info().rss)

    async def _send(self, http: httpx.AsyncClient, request: Request) -> None:
        sending = http.post(request.route, json=request.body)
        if request.kind == "abandoned":
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(sending, self._delays.uniform(0.02, 0.5))
        elif request.kind == "invalid":
            if (reply := await sending).status_code not in (400, 404):
                raise ValueError(f"it got {reply.status_code}")
        elif (answer := answer_of(request, await sending)) != self._answers.setdefault(id(request), answer):
            raise ValueError("its answer changed")


def metric(url: str, name: str, label: str = "") -> float:
    text = httpx.get(f"{url}/metrics", trust_env=False).text
    return sum(map(float, re.findall(rf"^vllm:{name}{{.*{label}.*}} (\S+)$", text, re.MULTILINE)))


def left_over(url: str) -> float:
    """Return what still runs, waits or holds blocks, once the last abandoned requests have had a moment to end."""
    time.sleep(1)
    return sum(metric(url, name) for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=5000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        save_model(folder := Path(name))
        with serving(folder) as (url, server):
            soak, start = Soak(url, server, draw_requests(args.requests)), time.monotonic()
            asyncio.run(soak.run(args.clients))
            seconds, left = time.monotonic() - start, left_over(url)
            aborted, preemptions = metric(url, "request_success_total", "abort"), metric(url, "num_preemptions_total")
        log = (folder / "log").read_text()
    growth = soak.resident[-1] / soak.resident[(len(soak.resident) - 1) // 2] - 1
    problems = soak.problems + ["work or blocks were left over"] * (left > 0) + ["memory grew"] * (growth > MOST_GROWTH)
    problems += [line for line in log.splitlines() if line.startswith("error")]
    report = {
        **soak.sent,
        "seconds": round(seconds),
        "sequences_aborted": int(aborted),
        "preemptions": int(preemptions),
        "resident_mib_by_tenth": [round(size / 2**20) for size in soak.resident],
        "growth_in_second_half": round(growth, 4),
        "problems": len(problems),
    }
    print(json.dumps(report))
    if problems:
        sys.exit("\n".join(problems[:10]))


if __name__ == "__main__":
    main()
