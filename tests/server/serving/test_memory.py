"""Calls reserve memory before they take it, and large replies are never whole in memory. Nothing here is timed."""

import asyncio
import base64
import io
import json
import threading

import httpx
import pytest
from PIL import Image

from hotshoe import EngineArgs, InvalidRequestError
from hotshoe.engine.generation import images
from hotshoe.server.app import build_app
from hotshoe.server.http import json_parser
from hotshoe.server.http.body_reader import parse_body
from hotshoe.server.http.json_pieces import Repeated, pieces_of, serialised
from hotshoe.server.http.middleware import Traffic
from hotshoe.server.routes import choices
from hotshoe.server.routes.schemas import CompletionBody, Message
from hotshoe.server.serving import memory_budget
from hotshoe.server.serving.memory_budget import MemoryBudget
from hotshoe.server.serving.registry import Models
from hotshoe.server.settings import ModelSettings, ServerSettings
from tests.server.process import PATIENCE
from tests.support import minicpmv

MIB = 1 << 20


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def ask(reservation, mebibytes):
    task = asyncio.ensure_future(reservation.resize(int(mebibytes * MIB)))
    await asyncio.sleep(0)
    return task


def test_large_calls_queue_in_order_small_ones_pass_and_an_oversized_one_runs_alone():
    async def scenario():
        budget = MemoryBudget(400 * MIB)
        calls = [budget.open() for _ in range(5)]
        for call, size in zip(calls, (200, 1000, 50, 5, 0.1), strict=True):
            await ask(call, size)
        assert [call.size // MIB for call in calls] == [200, 0, 0, 5, 0]
        calls[0].release()
        assert [call.size // MIB for call in calls[1:3]] == [1000, 0]
        await calls[1].resize(250 * MIB)
        assert calls[2].size == 50 * MIB

    run(scenario())


def test_calls_that_each_hold_some_and_want_more_all_end_and_one_that_leaves_frees_its_place():
    async def scenario():
        budget = MemoryBudget(400 * MIB)
        calls = [budget.open() for _ in range(3)]
        for call in calls:
            await call.resize(100 * MIB)
        growing = [await ask(call, 300) for call in reversed(calls)]
        assert [call.size // MIB for call in calls] == [300, 100, 100]
        growing[1].cancel()
        calls[1].release()
        calls[0].release()
        assert calls[2].size == 300 * MIB

    run(scenario())


def test_the_default_budget_follows_a_containers_limit(tmp_path, monkeypatch):
    (tmp_path / "none").write_text("max\n")
    (tmp_path / "some").write_text(f"{512 * MIB}\n")
    monkeypatch.setattr(memory_budget, "_CONTAINER_LIMIT_FILES", [tmp_path / each for each in ("none", "some", "no")])
    assert memory_budget.default_budget() == 64 * MIB


def test_a_body_of_many_values_is_parsed_in_another_process_and_only_what_is_known_comes_back(monkeypatch):
    monkeypatch.setattr(json_parser, "from_json", None)
    known = {"prompt": list(range(30_000)), "logit_bias": {"7": 0.1}, "best_of": 2, "stop": "é"}
    unknown = {f"key{number}": [number] for number in range(1000)}
    raw = json.dumps(unknown | known).encode()
    assert parse_body(raw, [CompletionBody]) == known | dict.fromkeys(list(unknown)[:64])
    with pytest.raises(InvalidRequestError, match="not valid JSON: EOF while parsing an object"):
        parse_body(raw[:-1], [CompletionBody])


def test_a_document_in_pieces_is_the_same_document():
    plain = {"a": [{"b": list(range(700)), "c": {}}, [], None], "d": [], 5: ["0", "1"] * 300, "é": float("nan")}

    def lazy():
        return {**plain, "a": iter(plain["a"]), "d": iter([]), 5: Repeated([0, 1] * 300, str)}

    expected = json.dumps({**plain, "é": None}, separators=(",", ":"), ensure_ascii=False).encode()
    assert b"".join(pieces_of(lazy())) == serialised(lazy()) == expected


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = str(minicpmv.save_minicpmv(tmp_path_factory.mktemp("seeing")))
    engine = EngineArgs(folder, device="cpu", enforce_eager=True, additional_config={"threads": 1})
    loaded = Models([ModelSettings(engine=engine)], ServerSettings())
    loaded.load()
    yield loaded
    loaded.close()


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")


def test_large_images_are_decoded_one_at_a_time_even_if_a_client_hangs_up(models, monkeypatch):
    Image.new("RGB", (1024, 1024)).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    body = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}
    gate, decodings, budgets = threading.Event(), [], []

    def read_image(given):
        decodings.append(given)
        gate.wait(PATIENCE)
        return minicpmv.picture(8, 8)

    monkeypatch.setattr(images, "read_image", read_image)
    monkeypatch.setattr(MemoryBudget, "open", lambda self, real=MemoryBudget.open: budgets.append(self) or real(self))
    app = build_app(ServerSettings(max_request_memory=32 * MIB), models, Traffic())

    async def hang_up_while_decoding():
        messages = [{"type": "http.request", "body": json.dumps(body).encode()}]

        async def receive():
            while not messages and not decodings:
                await asyncio.sleep(0.01)
            return messages.pop() if messages else {"type": "http.disconnect"}

        scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": [], "query_string": b""}
        await app(scope, receive, None)

    async def scenario():
        async with client_of(app) as client:
            first = asyncio.ensure_future(hang_up_while_decoding())
            while not decodings:
                await asyncio.sleep(0.01)
            others = asyncio.gather(*(client.post("/v1/chat/completions", json=body | {"max_tokens": 1}) for _ in "ab"))
            while budgets[0].waiting_calls < 2 and len(decodings) == 1:
                await asyncio.sleep(0.01)
            assert (await client.post("/v1/completions", json={"prompt": "the"})).status_code == 200
            assert len(decodings) == 1
            gate.set()
            await first
            assert [reply.status_code for reply in await others] == [200, 200]

    try:
        run(scenario())
    finally:
        gate.set()


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_reply_goes_in_pieces_with_its_prompt_logprobs_described_once(models, monkeypatch, stream):
    app = build_app(ServerSettings(), models, Traffic())
    writes, rows = [], []
    monkeypatch.setattr(choices, "_described", lambda row, real=choices._described: rows.append(row) or real(row))

    async def watched(scope, receive, send):
        async def counting(message):
            writes.append(len(message.get("body", b"")))
            await send(message)

        await app(scope, receive, counting)

    async def scenario():
        body = {"prompt": list(range(10, 70)), "n": 32, "prompt_logprobs": 20, "max_tokens": 1, "stream": stream}
        async with client_of(watched) as client:
            return (await client.post("/v1/completions", json=body)).text

    text = run(scenario())
    documents = [line.removeprefix("data: ") for line in text.splitlines() if "choices" in line]
    tables = [choice["prompt_logprobs"] for document in documents for choice in json.loads(document)["choices"]]
    assert tables == [tables[0]] * 32
    assert all(str(token_id) in row for token_id, row in enumerate(tables[0][1:], 11))
    assert len(rows) == 60
    assert max(writes) < MIB / 2 < sum(writes) / 4


def test_a_salt_keeps_cached_prefixes_apart_and_a_priority_needs_its_flag(models):
    async def scenario():
        async with client_of(build_app(ServerSettings(), models, Traffic())) as client:
            for route, field in [("chat/completions", "messages"), ("responses", "input"), ("messages", "messages")]:
                body = {field: [{"role": "user", "content": "cat " * 60}], "max_tokens": 1}
                was_cached = []
                for salt in ("ann", "bob", "ann"):
                    before = models.all[0].statistics.prompt_tokens_cached
                    (await client.post(f"/v1/{route}", json=body | {"cache_salt": route + salt})).raise_for_status()
                    was_cached.append(models.all[0].statistics.prompt_tokens_cached > before)
                assert was_cached == [False, False, True]
                assert "--scheduling-policy" in (await client.post(f"/v1/{route}", json=body | {"priority": 1})).text

    run(scenario())


def test_a_messages_other_fields_reach_the_template_without_a_copy_by_pydantic():
    details = {"nested": None}
    message = Message.model_validate({"name": None, "details": details, "content": "hi", "role": "user"})
    fields = message.without_nulls()
    assert list(fields.items()) == [("role", "user"), ("content", "hi"), ("details", details)]
    assert fields["details"] is details
    assert not message.model_extra
