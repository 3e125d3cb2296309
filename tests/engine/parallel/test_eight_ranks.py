"""The report that began it: Llama-3.1-405B-FP8 on eight devices answered "!!!!". Here it is tiny, on CPU ranks."""

import re
import subprocess
import sys

import httpx
import openai
import psutil
import pytest

from tests.engine.parallel.processes import is_gone, wait_until
from tests.support import checkpoints, families, quantised
from tests.support.reference import greedy

REPORTED_FLAGS = [
    "-tp",
    "8",
    "--enable-prefix-caching",
    "--max-model-len",
    "16384",
    "--max-num-batched-tokens",
    "16384",
]
MESSAGES = [{"role": "user", "content": "the cat sat on the mat"}]


@pytest.mark.slow
def test_the_reported_command_answers_as_one_rank_does_and_notices_a_dead_worker_while_idle(tmp_path):
    folder, _ = quantised.save_meta_fp8_llama(tmp_path / "model")
    checkpoints.edit_json(folder / "config.json", max_position_embeddings=131072)
    (expected,) = families.load(folder).chat(MESSAGES, greedy(100, ignore_eos=False))[0].outputs

    log = tmp_path / "log"
    ours = ["--device", "cpu", "--dtype", "float32", "--port", "0"]
    with log.open("w") as stderr:
        server = subprocess.Popen(
            [sys.executable, "-m", "hotshoe", "serve", folder, *REPORTED_FLAGS, *ours], stderr=stderr
        )

    def address():
        assert server.poll() is None, log.read_text()
        return next(iter(re.findall(r"http://127\.0\.0\.1:\d+", log.read_text())), None)

    def status(route):
        return httpx.get(address() + route, timeout=60, trust_env=False).status_code

    try:
        wait_until(address, 300)
        wait_until(lambda: status("/ready") == 200, 500)
        workers = psutil.Process(server.pid).children()
        assert len(workers) == 8

        client = openai.OpenAI(base_url=f"{address()}/v1", api_key="unused", http_client=httpx.Client(trust_env=False))
        (choice,) = client.chat.completions.create(
            messages=MESSAGES, model=str(folder), max_tokens=100, temperature=0.0, logprobs=True
        ).choices
        assert choice.message.content == expected.text
        logprobs = [row[token].logprob for token, row in zip(expected.token_ids, expected.logprobs, strict=True)]
        assert [each.logprob for each in choice.logprobs.content] == pytest.approx(logprobs, abs=1e-3)

        assert status("/health") == 200
        workers[5].kill()
        wait_until(lambda: status("/health") == 503)
        wait_until(lambda: all(map(is_gone, workers)))
    finally:
        server.kill()
        server.wait()
