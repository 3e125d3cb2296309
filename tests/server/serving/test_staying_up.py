"""Hang-ups, slow readers, overload and steps that throw. The device `faulty` is simulated."""

import asyncio
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from hotshoe import EngineArgs, InvalidRequestError
from hotshoe._api.request_factory import RequestFactory
from hotshoe.server import limits
from hotshoe.server.metrics.statistics import Statistics
from hotshoe.server.serving.calls import Caller, GenerationCall
from hotshoe.server.serving.service import ModelService
from hotshoe.server.settings import ModelSettings, ServerSettings
from tests.server import faulty
from tests.server.process import PATIENCE, eventually, refusal

# The client calls the completions route deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

COMPLETE = "/v1/completions"
ENDLESS = {"model": "slow", "prompt": "the", "ignore_eos": True, "max_tokens": 16000}


def count(server, reason, model="slow"):
    return server.metric("vllm:request_success_total", model, finished_reason=reason)


def under_way(server):
    return sum(server.metric(f"vllm:num_requests_{state}", "slow") for state in ("running", "waiting"))


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_the_work_within_a_few_steps(server, holding_steps, stream):
    aborted = count(server, "abort")
    connections = [server.send(COMPLETE, **ENDLESS, n=4, stream=stream)]
    eventually(lambda: server.metric("vllm:num_requests_running", "slow") == 4)
    connections.append(server.send(COMPLETE, **ENDLESS, n=3, stream=stream))
    eventually(lambda: server.metric("vllm:num_requests_waiting", "slow") == 3)
    assert server.metric("vllm:kv_cache_usage_perc", "slow") > 0
    with holding_steps():
        for connection in connections:
            connection.close()
        steps = server.metric("vllm:iteration_tokens_total_count", "slow")
        server.ask(COMPLETE, model="llama", prompt="the")  # time for the server to hear of it
    server.wait_until_idle("slow")
    assert server.metric("vllm:iteration_tokens_total_count", "slow") - steps <= 3
    assert count(server, "abort") - aborted == 7


def test_a_reader_that_stops_holds_up_nobody_and_is_cut_off(server):
    wordy = {**ENDLESS, "model": "fast", "n": 16, "logprobs": 20, "return_tokens_as_token_ids": True, "stream": True}
    with server.send(COMPLETE, receive_buffer=1024, **wordy) as stuck:
        eventually(lambda: count(server, "abort", "fast") == 16)
        assert server.ask(COMPLETE, model="fast", prompt="the", ignore_eos=True)["usage"]["completion_tokens"] == 16
        server.wait_until_idle("fast")
        with stuck.makefile("rb") as rest:
            assert b"tokens unread (--max-buffered-tokens)" in rest.read()[-400:]


def test_too_many_requests_get_503_until_there_is_room(server):
    rejected = server.metric("vllm:admission_rejections_total", "slow")
    with ExitStack() as clients:
        for _ in range(6):  # one call with six samples would have to give up a seat
            clients.enter_context(server.send(COMPLETE, **ENDLESS))
        eventually(lambda: under_way(server) == 6)
        for stream in (False, True):
            reply = server.post(COMPLETE, **ENDLESS, n=3, stream=stream)
            assert "--max-num-queued-reqs" in refusal(reply, 503)["message"]
            assert reply.headers["retry-after"] == "1"
        assert server.post(COMPLETE, model="llama", prompt="the").status_code == 200

        clients.enter_context(server.send(COMPLETE, **ENDLESS | {"prompt": [9] * 400}))
        eventually(lambda: under_way(server) == 7)
        reply = server.post(COMPLETE, model="slow", prompt=[9] * 201)
        assert "406 prompt tokens are waiting" in refusal(reply, 503)["message"]  # with two of three tokens
    server.wait_until_idle("slow")
    assert server.metric("vllm:admission_rejections_total", "slow") - rejected == 3
    # Larger than either bound, but the queue is empty.
    assert len(server.ask(COMPLETE, model="slow", prompt=[9] * 700, n=9, max_tokens=1)["choices"]) == 9


def test_a_step_that_throws_fails_only_the_guilty_request(server):
    healthy = {**ENDLESS, "max_tokens": 150, "seed": 1, "return_token_ids": True}
    stream = server.events(COMPLETE, **healthy)
    first = next(stream)
    assert "bad kernel launch" in refusal(server.post(COMPLETE, model="slow", prompt=faulty.THROWS), 500)["message"]
    with pytest.raises(openai.APIError, match="bad kernel launch"):
        list(server.client.completions.create(model="slow", prompt=[[9], faulty.THROWS], max_tokens=9000, stream=True))
    tokens = [token for event in [first, *stream] for token in event["choices"][0]["token_ids"]]
    assert tokens == server.ask(COMPLETE, **healthy)["choices"][0]["token_ids"]
    server.wait_until_idle("slow")
    assert server.http.get("/health?model=slow").status_code == 200


def test_models_answer_side_by_side_as_they_do_alone(server):
    calls = [
        (COMPLETE, {"model": "llama", "prompt": "the", "seed": 1, "max_tokens": 40}, "choices"),
        (COMPLETE, {"model": "gpt2", "prompt": "the", "seed": 1, "max_tokens": 40}, "choices"),
        ("/v1/embeddings", {"model": "embedder", "input": ["the cat"] * 9}, "data"),
        ("/rerank", {"model": "reranker", "query": "cat", "documents": ["dog", "cat"]}, "results"),
    ]

    def ask(call):
        return server.ask(call[0], **call[1])[call[2]]

    with ThreadPoolExecutor(12) as clients:
        assert list(clients.map(ask, calls * 3)) == list(map(ask, calls)) * 3


def test_models_and_version(server, folders):
    cards = {card.id: card for card in server.client.models.list()}
    assert set(cards) == {*folders, "fast", 'odd "name"\n'}
    assert (cards["gpt2"].root, cards["gpt2"].max_model_len) == (str(folders["gpt2"]), 800)
    assert server.client.models.retrieve("gpt2") == cards["gpt2"]
    assert server.ask(COMPLETE, model='odd "name"\n', prompt="a")["model"] == "llama"
    assert list(server.http.get("/version").json()) == ["version"]


def test_metrics_count_what_happened(server):
    expected = {
        "prompt_tokens_total": 2 * 40,
        "generation_tokens_total": 2 * 2 * 5,
        "prefix_cache_queries_total": 2 * 40,
        "prefix_cache_hits_total": 32,
        "prompt_tokens_cached_total": 32,
        "iteration_tokens_total_sum": 100,
        "request_prompt_tokens_sum": 80,
        "request_generation_tokens_sum": 20,
        "request_params_n_sum": 4,
        "request_params_max_tokens_sum": 10,
        **{f"request_{phase}_time_seconds_count": 2 for phase in ("queue", "prefill", "decode", "inference")},
        **{f"{name}_seconds_count": 2 for name in ("time_to_first_token", "e2e_request_latency")},
        "request_time_per_output_token_seconds_count": 2,
    }
    timed = [f"{name}_seconds_sum" for name in ("inter_token_latency", "request_decode_time", "e2e_request_latency")]
    before, ended = (
        {name: server.metric(f"vllm:{name}", "slow") for name in [*expected, *timed]},
        count(server, "length"),
    )
    body = {**ENDLESS, "prompt": [77] * 40, "max_tokens": 5, "n": 2}
    server.ask(COMPLETE, **body)
    list(server.events(COMPLETE, **body))
    added = {name: server.metric(f"vllm:{name}", "slow") - value for name, value in before.items()}
    between_tokens, decoding, in_all = (added.pop(name) for name in timed)
    assert added == expected
    assert count(server, "length") - ended == 4
    assert 8 * 0.005 <= between_tokens == pytest.approx(decoding)  # each step of this device sleeps that long
    assert decoding < in_all
    assert server.metric("vllm:cache_config_info", "gpt2", num_gpu_blocks="50", block_size="16") == 1


def test_unfinished_uploads_are_bounded_and_shut_no_small_request_out(server):
    def large():
        return server.http.post("/tokenize", content=b'{"model": "llama", "prompt": "a"}'.ljust(1 << 20))

    size = 4 << 20
    head = f"POST {COMPLETE} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer first\r\nContent-Length: {size}\r\n\r\n"
    with ExitStack() as clients:
        uploads = [clients.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(17)]
        for upload in uploads:
            upload.sendall(head.encode() + bytes(size - 1))
        (refused, *_), _, _ = select.select(uploads, [], [], PATIENCE)
        assert refused.recv(12) == b"HTTP/1.1 503"
        assert server.post(COMPLETE, model="llama", prompt="the").status_code == 200
    eventually(lambda: large().status_code == 200)


def test_a_reply_that_is_held_whole_is_bounded(tiny_llama, monkeypatch):
    monkeypatch.setattr(limits, "UNSTREAMED_NUMBERS", 50)
    args = EngineArgs(tiny_llama, device="cpu")
    model = ModelService(RequestFactory.load(args), ModelSettings(engine=args), ServerSettings(), Statistics())

    async def generate(tokens):
        sampling = {"max_tokens": tokens, "ignore_eos": True, "logprobs": 2}  # 4 numbers a token
        generation = await model.generate(GenerationCall(source=["the"], sampling=sampling), Caller(0))
        await generation.whole()
        return generation.usage.generated_tokens

    try:
        assert asyncio.run(generate(12)) == 12
        with pytest.raises(InvalidRequestError, match="ask for a stream"):
            asyncio.run(generate(13))
    finally:
        model.engine.background.stop()
