"""/v1/responses, through the openai client with its strict checking on."""

import json

import openai
import pydantic
import pytest

from hotshoe.server import limits
from hotshoe.server.routes.responses.request import call_of, input_items
from hotshoe.server.routes.responses.schemas import ResponsesBody
from hotshoe.server.serving.response_store import ResponseStore, StoredResponse
from tests.server.agent import ANSWER, CITY, THOUGHT
from tests.server.process import refusal
from tests.server.serving.test_fairness import with_an_image

WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def responses(server):
    options = {"api_key": server.key, "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", **options) as client:
        yield client.responses


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in response.output]


@slow
def test_text_is_what_chat_completions_gives(server, responses):
    chat = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "the cat"}]
    expected = server.client.chat.completions.create(model="llama", messages=chat, max_tokens=9, temperature=0)
    reply = responses.create(
        model="llama", instructions="be brief", input="the cat", max_output_tokens=9, temperature=0
    )
    assert reply.output_text == expected.choices[0].message.content
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (expected.usage.prompt_tokens, 9)


@slow
def test_an_image_is_seen_as_in_chat_completions(server, responses):
    chat = {**with_an_image(), "model": "seeing", "max_tokens": 5, "temperature": 0}
    expected = server.ask("/v1/chat/completions", **chat)
    content = [
        {"type": "input_image", "image_url": part["image_url"]["url"]}
        if part["type"] == "image_url"
        else {**part, "type": "input_text"}
        for part in chat["messages"][0]["content"]
    ]
    reply = responses.create(
        model="seeing", input=[{"role": "user", "content": content}], max_output_tokens=5, temperature=0
    )
    assert reply.output_text == expected["choices"][0]["message"]["content"]
    assert reply.usage.input_tokens == expected["usage"]["prompt_tokens"]


@slow
@pytest.mark.parametrize("options", [{}, {"tools": [WEATHER]}, {"max_output_tokens": 1}])
def test_a_stream_says_what_the_whole_reply_does(responses, options):
    whole = responses.create(model="agent", input="hi", **options)
    events = list(responses.create(model="agent", input="hi", stream=True, **options))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    assert without_ids(events[-1].response) == without_ids(whole)
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    for index, item in enumerate(whole.output):
        said = "".join(each.delta for each in events if each.type.endswith(".delta") and each.output_index == index)
        assert said == (item.arguments if item.type == "function_call" else item.content[0].text)


@slow
def test_reasoning_is_an_item_of_its_own_unless_it_is_turned_off(responses):
    with responses.stream(model="agent", input="hi") as stream:
        reply = stream.get_final_response()
    reasoning, message = reply.output
    assert (reasoning.type, reasoning.content[0].text, message.content[0].text) == ("reasoning", THOUGHT, ANSWER)
    assert reply.usage.output_tokens_details.reasoning_tokens == 2
    (message,) = responses.create(model="agent", input="hi", reasoning={"effort": "none"}).output
    assert message.content[0].text == ANSWER


@slow
def test_a_conversation_continues_by_id_by_reference_or_by_value(server, responses):
    first = responses.create(model="agent", instructions="not carried over", input="hi", tools=[WEATHER])
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Zürich"})
    assert responses.retrieve(first.id) == first
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    question = {"role": "user", "content": "hi"}
    replies = [
        responses.create(model="agent", tools=[WEATHER], input=[result], previous_response_id=first.id),
        responses.create(model="agent", tools=[WEATHER], input=[question, {"id": call.id}, result]),
        responses.create(model="agent", tools=[WEATHER], input=[question, call, result], store=False),
    ]
    assert {reply.output_text for reply in replies} == {ANSWER}
    assert len({reply.usage.input_tokens for reply in replies}) == 1

    responses.delete(first.id)
    for gone in (first.id, replies[-1].id):
        reply = server.post("/v1/responses", model="agent", input="hi", previous_response_id=gone)
        assert refusal(reply, 404)["param"] == "previous_response_id"


@slow
def test_structured_output(responses):
    class Verdict(pydantic.BaseModel):
        good: bool

    assert isinstance(responses.parse(model="llama", input="hi", text_format=Verdict).output_parsed, Verdict)


@slow
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"input": [{"type": "computer_call"}]}, "'computer_call'"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "'input_file'"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"guided_choice": ["yes", "no"]}, "guided_choice"),
        ({"max_completion_tokens": 1}, "max_completion_tokens"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"input": "x" * 600}, "This model's maximum context length is 512 tokens"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, fields, words):
    error = refusal(server.post("/v1/responses", **{"model": "llama", "input": "hi", **fields}))
    assert words in error["message"]
    assert error["param"] in fields


def test_an_assistants_items_become_one_message():
    items = [
        {"role": "developer", "content": "be brief"},
        {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So."}]},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "function_call", "call_id": "b", "name": "g", "arguments": '{"x": 1}'},
        {"type": "function_call_output", "call_id": "a", "output": "1"},
    ]
    body = ResponsesBody(input=items)
    assert call_of(body, input_items(body, ResponseStore())).source.messages == [
        {"role": "developer", "content": "be brief"},
        {"role": "user", "content": [{"type": "text", "text": "hi"}]},
        {
            "role": "assistant",
            "reasoning": "hm",
            "content": [{"type": "text", "text": "So."}],
            "tool_calls": [
                {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}},
                {"id": "b", "type": "function", "function": {"name": "g", "arguments": '{"x": 1}'}},
            ],
        },
        {"role": "tool", "tool_call_id": "a", "content": "1"},
    ]


def test_words_after_a_call_do_not_part_it_from_its_result():
    items = [
        {"role": "assistant", "content": "So."},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"role": "assistant", "content": "Wait."},
        {"type": "function_call_output", "call_id": "a", "output": "1"},
    ]
    body = ResponsesBody(input=items)
    calling, result = call_of(body, input_items(body, ResponseStore())).source.messages
    assert [part["text"] for part in calling["content"]] == ["So.", "Wait."]
    assert calling["tool_calls"][0]["id"] == result["tool_call_id"]


def test_the_store_returns_what_is_nested_as_deeply_as_a_body_may_be():
    tools = json.loads("[" * 200 + "]" * 200)
    store = ResponseStore()
    store.put(StoredResponse({"id": "a", "tools": tools}, []))
    assert store.get("a").response["tools"] == tools


def test_the_store_drops_the_least_recently_used(monkeypatch):
    monkeypatch.setattr(limits, "STORED_RESPONSE_BYTES", 2500)
    store = ResponseStore()
    for name, size in (("a", 1000), ("b", 1000), ("too large", 3000), ("c", 1000)):
        store.put(StoredResponse({"id": name}, [{"content": "x" * size}]))
        assert store.get("a")
    assert [name for name in ("a", "b", "too large", "c") if store.get(name)] == ["a", "c"]
