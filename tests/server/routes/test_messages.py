"""/v1/messages, through the anthropic client with its strict checking on."""

import anthropic
import pydantic
import pytest

from hotshoe.server.routes.messages.request import conversation_of
from hotshoe.server.routes.messages.schemas import MessagesBody
from tests.server.agent import ANSWER, CITY, THOUGHT

HI = [{"role": "user", "content": "hi"}]
WEATHER = {"name": "weather", "input_schema": CITY}
GREEDY = {"extra_body": {"temperature": 0}}
slow = pytest.mark.slow


def client_of(server, key):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def messages(server):
    with client_of(server, server.key) as client:
        yield client.messages


def without_ids(message):
    return [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]


@slow
def test_text_and_counts_are_what_chat_completions_gives(server, messages):
    chat = [{"role": "system", "content": "be brief"}, *HI]
    expected = server.client.chat.completions.create(model="gpt2", messages=chat, max_tokens=9, temperature=0)
    reply = messages.create(model="gpt2", system="be brief", messages=HI, max_tokens=9, **GREEDY)
    assert (reply.content[0].text, reply.stop_reason) == (expected.choices[0].message.content, "max_tokens")
    counted = messages.count_tokens(model="gpt2", system="be brief", messages=HI)
    assert counted.input_tokens == reply.usage.input_tokens == expected.usage.prompt_tokens


@slow
@pytest.mark.parametrize(
    ("options", "stop_reason", "content"),
    [
        ({}, "end_turn", [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]),
        ({"thinking": {"type": "disabled"}}, "end_turn", [{"type": "text", "text": ANSWER}]),
        ({"thinking": {"type": "disabled"}, "stop_sequences": [" <i>"]}, "stop_sequence", [{"text": "It is"}]),
        ({"tools": [WEATHER]}, "tool_use", [{"type": "tool_use", "name": "weather", "input": {"city": "Zürich"}}]),
    ],
)
def test_a_stream_says_what_the_whole_reply_does(messages, options, stop_reason, content):
    whole = messages.create(model="agent", messages=HI, max_tokens=32000, timeout=60, **options)
    assert whole.stop_reason == stop_reason
    for block, expected in zip(without_ids(whole), content, strict=True):
        assert expected.items() <= block.items()
    with messages.stream(model="agent", messages=HI, max_tokens=32000, **options) as stream:
        streamed = stream.get_final_message()
    assert without_ids(streamed) == without_ids(whole)
    assert (streamed.stop_reason, streamed.stop_sequence) == (stop_reason, whole.stop_sequence)
    assert streamed.usage.output_tokens == whole.usage.output_tokens


@slow
def test_a_coding_agents_turn_is_accepted(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    reply = server.ask(
        "/v1/messages?beta=true",
        model="agent",
        max_tokens=32000,
        system=[{"type": "text", "text": "be brief", **cached}],
        tools=[{**WEATHER, **cached}],
        messages=[
            {"role": "user", "content": [{"type": "text", "text": "hi", **cached}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "sunny", **cached}]},
        ],
        metadata={"user_id": "someone"},
        thinking={"type": "enabled", "budget_tokens": 31999},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    assert reply["content"][-1]["text"] == ANSWER


@slow
def test_a_forced_tool_and_structured_output(messages):
    class Verdict(pydantic.BaseModel):
        good: bool

    tool = {"name": "judge", "input_schema": {**Verdict.model_json_schema(), "additionalProperties": False}}
    for choice in ({"type": "tool", "name": "judge"}, {"type": "any", "disable_parallel_tool_use": True}):
        reply = messages.create(model="hermes", messages=HI, max_tokens=900, tools=[tool], tool_choice=choice)
        (call,) = reply.content
        assert (reply.stop_reason, call.name, list(call.input)) == ("tool_use", "judge", ["good"])
    parsed = messages.parse(model="llama", messages=HI, max_tokens=200, output_format=Verdict).parsed_output
    assert isinstance(parsed, Verdict)


@slow
def test_errors_have_anthropics_shape(server, messages):
    with client_of(server, "wrong") as client, pytest.raises(anthropic.AuthenticationError) as caught:
        client.messages.create(model="llama", messages=HI, max_tokens=1)
    assert caught.value.body["error"]["type"] == "authentication_error"
    for fields, words in [
        ({"messages": [{"role": "user", "content": "x" * 600}]}, "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"extra_body": {"mcp_servers": [{"name": "a"}]}}, "mcp_servers"),
        ({"extra_body": {"context_management": {"edits": [{"type": "compact_20260112"}]}}}, "context_management"),
    ]:
        with pytest.raises(anthropic.BadRequestError) as caught:
            messages.create(**{"model": "llama", "messages": HI, "max_tokens": 1, **fields})
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
        assert words in caught.value.body["error"]["message"]


def text(words):
    return {"type": "text", "text": words}


def test_blocks_become_the_messages_that_a_template_takes():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("no file")], "is_error": True}
    body = MessagesBody(
        system=[text("x-anthropic-billing-header: cch=1;"), text("be brief")],
        messages=[
            {"role": "user", "content": [image, text("hi")]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm", "signature": "s"}, call]},
            {"role": "user", "content": [result, text("go on")]},
            {"role": "assistant", "content": "Well,"},
        ],
    )
    conversation = conversation_of(body)
    assert conversation.continue_final_message
    assert conversation.messages == [
        {"role": "system", "content": "be brief"},
        {
            "role": "user",
            "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, text("hi")],
        },
        {
            "role": "assistant",
            "content": [],
            "reasoning": "hm",
            "tool_calls": [{"id": "a", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}],
        },
        {"role": "tool", "tool_call_id": "a", "content": [text("Error:"), text("no file")]},
        {"role": "user", "content": [text("go on")]},
        {"role": "assistant", "content": "Well,"},
    ]


@slow
@pytest.mark.parametrize(("budget", "thought"), [(0, THOUGHT[:8]), (1, THOUGHT)])
def test_reasoning_ends_when_its_budget_is_spent(messages, budget, thought):
    thinking = {"type": "enabled", "budget_tokens": budget}
    sampling = {"temperature": 0, "logit_bias": {"70": 1}}  # so that it has something to say once it is interrupted
    reply = messages.create(model="agent", messages=HI, max_tokens=30, thinking=thinking, extra_body=sampling)
    assert reply.content[0].thinking == thought
    assert reply.content[1].type == "text"
    # A model that does not reason is within any budget.
    assert messages.create(model="llama", messages=HI, max_tokens=9, thinking=thinking).content[0].type == "text"
