"""What one client can do to the others: `python -m benchmarks.fairness`.

One server holds a tiny random Llama with SmolLM2's tokenizer, MiniLM and SmolVLM. `time` runs each heavy call in a loop
beside a small one and `/health`. `memory` sends the calls that take most memory, all at once.
"""

import argparse
import base64
import io
import json
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil
from PIL import Image

_VOCABULARY = 49152
_TINY = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 1}
_MODELS = [
    {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "served-model-name": "llama",
        "load-format": "dummy",
        "max-num-seqs": 128,
        "hf-overrides": {**_TINY, "num_key_value_heads": 1},
    },
    {"model": "sentence-transformers/all-MiniLM-L6-v2", "served-model-name": "embedder"},
]
_SEEING = {"model": "HuggingFaceTB/SmolVLM-256M-Instruct", "served-model-name": "seeing"}
_SMALL_IMAGES = {"mm-processor-kwargs": {"do_image_splitting": False}}
_POD_BUDGET = "512MiB"  # the default under a limit of 4 GiB


class Call(NamedTuple):
    route: str
    body: bytes
    clients: int = 1


def completion(**fields: Any) -> Call:
    body = {"model": "llama", "prompt": "Once upon a time", "ignore_eos": True, **fields}
    return Call("/v1/completions", json.dumps(body, separators=(",", ":")).encode())


def embedding(texts: list[str]) -> Call:
    return Call("/v1/embeddings", json.dumps({"model": "embedder", "input": texts}).encode())


def picture() -> Call:
    Image.new("RGB", (8192, 8192)).save(file := io.BytesIO(), "WEBP", lossless=True, method=0)
    url = "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    return Call("/v1/chat/completions", json.dumps({"model": "seeing", "messages": messages, "max_tokens": 1}).encode())


def prompt_logprobs() -> Call:
    return completion(prompt=list(range(100, 490)), n=256, prompt_logprobs=20, max_tokens=1)


def heavy_and_small_calls() -> dict[str, tuple[Call, Call]]:
    generate = completion(max_tokens=8)
    embed = embedding(["A short question"])
    ambiguous = "start: x\nx: x x | /[a-z ]/"
    biases = dict.fromkeys(range(_VOCABULARY), 1)
    keys = dict.fromkeys(map(str, range(990_000)), 0)
    tokenize = Call("/tokenize", json.dumps({"model": "embedder", "prompt": "Some words. " * 85_000}).encode())
    return {
        "128 texts to embed": (embedding(["Some words. " * 60] * 128), embed),
        "`n=256`": (completion(n=256, max_tokens=200), generate),
        "160 calls of one sequence, for 128 seats": (completion(max_tokens=150)._replace(clients=160), generate),
        "An ambiguous grammar, `n=8`": (completion(n=8, max_tokens=20, guided_grammar=ambiguous), generate),
        "`logit_bias` for every token, `n=128`": (completion(n=128, max_tokens=50, logit_bias=biases), generate),
        "524,288 `allowed_token_ids`, `n=128`": (completion(n=128, allowed_token_ids=[5] * (1 << 19)), generate),
        "2.4 million unknown keys": (completion(**dict.fromkeys(map(str, range(2_400_000)), 0)), generate),
        "990,000 unknown keys": (completion(**keys), generate),
        "990,000 keys in `structured_outputs`": (completion(structured_outputs=keys), generate),
        "A prompt of 8 million token ids": (completion(prompt=[300] * 8_000_000), generate),
        "`/tokenize` of 1 MB": (tokenize, embed),
        "`prompt_logprobs=20`, `n=256`": (prompt_logprobs(), generate),
    }


@contextmanager
def serving(models: list[Any], threads: int) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    config = {"device": "cpu", "additional-config": {"threads": threads}, "max-request-memory": _POD_BUDGET}
    with tempfile.TemporaryDirectory() as folder:
        config_file = Path(folder, "config.yaml")
        config_file.write_text(json.dumps({**config, "models": models}))
        log_file = Path(folder, "log")
        command = [sys.executable, "-m", "hotshoe", "serve", "--config", str(config_file), "--host", "127.0.0.1"]
        with log_file.open("w") as log, subprocess.Popen([*command, "--port", "0"], stdout=log, stderr=log) as server:
            try:
                while not (ready := re.search(r"ready: .* at (\S+)", log_file.read_text())):
                    if server.poll() is not None:
                        raise SystemExit(log_file.read_text())
                    time.sleep(0.2)
                with httpx.Client(base_url=ready[1], timeout=600, trust_env=False) as client:
                    yield client, psutil.Process(server.pid)
            finally:
                server.kill()


def send(client: httpx.Client, call: Call) -> int:
    """Read the reply without keeping it, and return its status."""
    with client.stream("POST", call.route, content=call.body) as reply:
        for _ in reply.iter_raw():
            pass
    return reply.status_code


def probe(client: httpx.Client, small: Call, seconds: float) -> tuple[list[float], list[float]]:
    """Return the milliseconds of each small call, and of each `/health`."""
    calls = []
    checks = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        if send(client, small) != 200:
            raise SystemExit("a small call has failed")
        middle = time.perf_counter()
        client.get("/health").raise_for_status()
        calls.append(1000 * (middle - start))
        checks.append(1000 * (time.perf_counter() - middle))
        time.sleep(0.05)
    return calls, checks


def repeat(url: httpx.URL, call: Call, stop: threading.Event) -> set[int]:
    statuses = set()
    # Its own client, since a pool of many connections would slow the small call. Plain HTTP needs no certificates.
    with httpx.Client(base_url=url, timeout=600, trust_env=False, verify=False) as client:
        while not stop.is_set():
            statuses.add(send(client, call))
    return statuses


def measure_time(threads: int, seconds: float, beside: str) -> None:
    print("| Beside | Its status | Small call alone, ms | Median, ms | Worst, ms | Worst `/health`, ms |")
    with serving(_MODELS, threads) as (client, _), ThreadPoolExecutor(256) as pool:
        for name, (heavy, small) in heavy_and_small_calls().items():
            if not re.search(beside, name):
                continue
            alone = statistics.median(probe(client, small, 0.5)[0])
            stop = threading.Event()
            repeats = [pool.submit(repeat, client.base_url, heavy, stop) for _ in range(heavy.clients)]
            try:
                calls, checks = probe(client, small, seconds)
            finally:
                stop.set()
            statuses = {status for each in repeats for status in each.result()}
            figures = " | ".join(f"{each:.0f}" for each in (alone, statistics.median(calls), max(calls), max(checks)))
            print(f"| {name} | {', '.join(map(str, sorted(statuses)))} | {figures} |", flush=True)


def measure_memory(threads: int) -> None:
    stops = completion(prompt=["a"] * 2048, stop_token_ids=list(range(49_000)), max_tokens=1)
    calls = [*[picture()] * 4, stops, *[prompt_logprobs()] * 4]
    with serving([*_MODELS, _SEEING | _SMALL_IMAGES], threads) as (client, server), ThreadPoolExecutor(9) as pool:
        before = peak = server.memory_info().rss
        replies = [pool.submit(send, client, call) for call in calls]
        while not all(reply.done() for reply in replies):
            peak = max(peak, server.memory_info().rss)
            time.sleep(0.005)
        print("Statuses:", dict(Counter(reply.result() for reply in replies)))
        after = server.memory_info().rss
        print(f"Resident: {before / 2**30:.2f} GiB before, {peak / 2**30:.2f} at the peak, {after / 2**30:.2f} after")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("time", "memory"))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=4, help="of each heavy call")
    parser.add_argument("--beside", default="", help="a pattern for the names of the heavy calls to run")
    options = parser.parse_args()
    if options.only != "memory":
        measure_time(options.threads, options.seconds, options.beside)
    if options.only != "time":
        measure_memory(options.threads)


if __name__ == "__main__":
    main()
