import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from hotshoe.cli.bench import summarise
from hotshoe.cli.bench_targets import Timing

LOAD = ["--num-prompts", 5, "--max-concurrency", 2, "--input-len", 4, "--output-len", 6]


def report(outcome):
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def test_the_figures():
    timings = [
        Timing(start=1, end=2, arrivals=[(1.1, 1), (1.2, 2), (1.8, 5)], prompt_tokens=7, output_tokens=5),
        Timing(start=2, end=5, arrivals=[(2.3, 1)], prompt_tokens=3, output_tokens=1),
        Timing(start=0, end=9, prompt_tokens=99, error="failed"),
    ]
    figures = summarise(timings, 4)
    assert (figures["requests"], figures["failed"], figures["requests_per_second"]) == (2, 1, 0.5)
    assert (figures["prompt_tokens_per_second"], figures["output_tokens_per_second"]) == (2.5, 1.5)
    assert figures["time_to_first_token_ms"] == {"mean": 200, "p50": 200, "p90": 280, "p99": 298}
    assert figures["inter_token_latency_ms"] == {"mean": 175, "p50": 200, "p90": 200, "p99": 200}


def test_a_model_in_process(hotshoe, tiny_llama, tiny_bert):
    figures = report(hotshoe("bench", tiny_llama, *LOAD, "--json"))
    assert (figures["requests"], figures["output_tokens"]) == (5, 30)
    assert 0 < figures["time_to_first_token_ms"]["p50"] < figures["request_latency_ms"]["p50"]
    table = hotshoe("bench", tiny_bert, *LOAD).out
    assert "5 requests" in table
    assert ("request latency" in table, "first token" in table) == (True, False)


@pytest.mark.slow
def test_our_server(hotshoe, server):
    target = ["--url", server.url, "--api-key", server.key, *LOAD, "--json"]
    for endpoint in ("completions", "chat"):
        before = server.metric("vllm:generation_tokens_total", "slow")
        figures = report(hotshoe("bench", "slow", "--endpoint", endpoint, *target))
        assert figures["output_tokens"] == 30 == server.metric("vllm:generation_tokens_total", "slow") - before - 4
        assert figures["inter_token_latency_ms"]["p99"] > 0
    assert report(hotshoe("bench", "embedder", "--endpoint", "embeddings", *target))["prompt_tokens"] > 20
    assert "answered 401" in hotshoe("bench", "--url", server.url).err


def test_a_mock_server_that_takes_only_openais_fields_and_drops_a_stream(hotshoe):
    class Strict(BaseHTTPRequestHandler):
        answered = 0

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(400 if "ignore_eos" in body else 200)
            self.end_headers()
            Strict.answered += 1
            chunks = [{"choices": [{"text": "a"}]}, {"choices": [{"text": "b", "finish_reason": "stop"}]}]
            for chunk in chunks[: 1 if Strict.answered == 4 else 2]:
                self.wfile.write(f": comment\r\ndata:{json.dumps(chunk)}\r\n\r\n".encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Strict) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        outcome = hotshoe("bench", "any", "--url", f"127.0.0.1:{mock.server_port}", *LOAD, "--json")
        mock.shutdown()
    figures = json.loads(outcome.out)
    assert (outcome.status, figures["requests"], figures["failed"], figures["output_tokens"]) == (1, 4, 1, 8)
    assert "only OpenAI's fields" in outcome.err
    assert "without a finish reason" in outcome.err


@pytest.mark.slow
def test_chat_through_a_server_says_what_it_does_in_process(hotshoe, server, tiny_llama):
    said = "\n".join(letter * 150 for letter in "abcd").encode()
    greedy = ("--temperature", 0, "--max-tokens", 12)
    expected = hotshoe("chat", tiny_llama, *greedy, "--dtype", "float32", stdin=said)
    assert "were dropped" in expected.err
    assert hotshoe("chat", "--url", server.url, "--api-key", server.key, *greedy, stdin=said) == expected
    assert "401" in hotshoe("chat", "--url", server.url).err
