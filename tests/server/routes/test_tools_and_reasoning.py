"""The model `thinker` thinks of one call and makes another, in special tokens. Its template ignores tools."""

import json

import pytest

from tests.server.process import refusal

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
TIME = {"type": "function", "function": {"name": "time"}}
THOUGHT = "Or [TOOL_CALLS]time{}?"
CALL = ("weather", {"city": "Oslo"})
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": {"a": 1}}}}


def said(server, model="splitter", **fields):
    """Return the reasoning, the content and the calls, on which the stream and the whole reply must agree."""
    body = {"model": model, "messages": HELLO, "temperature": 0, "max_tokens": 400, **fields}
    whole = [server.ask(CHAT, **body)["choices"][0]["message"]]
    deltas = [chunk["choices"][0]["delta"] for chunk in server.events(CHAT, **body)]
    outcomes = []
    for pieces in (whole, deltas):
        functions = [call["function"] for piece in pieces for call in piece.get("tool_calls") or ()]
        calls = []
        for function in functions:
            if "name" in function:
                calls.append([function["name"], ""])
            calls[-1][1] += function["arguments"]
        texts = ["".join(piece.get(key) or "" for piece in pieces) for key in ("reasoning", "content")]
        outcomes.append((*texts, [(name, json.loads(arguments)) for name, arguments in calls]))
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


def prompt_of(server, model, **fields):
    reply = server.ask(CHAT, **{"model": model, "messages": HELLO, **fields}, max_tokens=1, return_token_ids=True)
    return server.ask("/detokenize", model=model, tokens=reply["prompt_token_ids"])["prompt"]


def test_reasoning_has_its_own_field_only_under_the_flag(server):
    assert said(server, tools=[WEATHER, TIME]) == (THOUGHT, "", [CALL])
    assert said(server, "thinker", tools=[WEATHER, TIME]) == ("", f"[THINK]{THOUGHT}[/THINK]", [CALL])
    assert said(server, "thinker") == ("", THOUGHT + 'weather{"city": "Oslo"}', [])
    assert said(server, tools=[WEATHER], include_reasoning=False) == ("", "", [CALL])
    usage = server.ask(CHAT, model="splitter", messages=HELLO, temperature=0)["usage"]
    assert usage["completion_tokens_details"] == {"reasoning_tokens": 3}


def test_a_grammar_binds_only_the_answer(server):
    reasoning, content, _ = said(server, response_format=JSON_FORMAT)
    assert (reasoning, json.loads(content)) == (THOUGHT, {"a": 1})
    assert said(server, tools=[WEATHER], tool_choice=WEATHER) == (THOUGHT, "", [CALL])
    assert json.loads(said(server, "thinker", response_format=JSON_FORMAT)[1]) == {"a": 1}


def test_reasoning_that_the_client_began_is_continued(server):
    messages = [*HELLO, {"role": "assistant", "content": "[THINK]"}]
    assert said(server, messages=messages, continue_final_message=True, tools=[WEATHER]) == (THOUGHT, "", [CALL])


def test_tools_with_a_format_give_a_call_or_text_in_that_format(server):
    both = {"tools": [WEATHER], "response_format": JSON_FORMAT}
    assert said(server, **both) == (THOUGHT, "", [CALL])
    _, content, calls = said(server, **both, bad_words=["[TOOL_CALLS]"])
    assert (json.loads(content), calls) == ({"a": 1}, [])
    assert said(server, **both, tool_choice="required", parallel_tool_calls=False) == (THOUGHT, "", [CALL])


def test_allowed_tools(server):
    def only(tool, mode):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool]}}

    ask = {"tools": [WEATHER, TIME], "parallel_tool_calls": False}
    assert said(server, **ask, tool_choice=only(TIME, "required"))[2] == [("time", {})]
    assert said(server, **ask, tool_choice=only(WEATHER, "auto"))[2] == [CALL]
    assert said(server, **ask, tool_choice=only(TIME, "auto"))[2] == []
    unknown = server.post(CHAT, model="thinker", messages=HELLO, tools=[WEATHER], tool_choice=only(TIME, "auto"))
    assert "'time', which is not among the tools" in refusal(unknown)["message"]


def test_a_json_schema_format_without_a_schema_is_any_object(server):
    (closing,) = server.ask("/tokenize", model="thinker", prompt="}")["tokens"]
    response_format = {"type": "json_schema", "json_schema": {"name": "n"}}
    assert said(server, "thinker", response_format=response_format, logit_bias={closing: 20})[1] == "{}"


def test_a_tools_keys_keep_their_order(server):
    tool = {"function": {"parameters": {}, "description": "d", "name": "f"}, "type": "function"}
    assert prompt_of(server, "llama3", tools=[tool]).startswith(json.dumps([tool]))


@pytest.mark.parametrize(
    ("model", "choice", "example"),
    [("thinker", "auto", "[TOOL_CALLS]TOOL_NAME[ARGS]{"), ("gpt2", "required", '[{"name": "TOOL_NAME"')],
)
def test_tools_that_the_template_ignores_are_described(server, model, choice, example):
    call = {"id": "1", "type": "function", "function": {"name": "time", "arguments": '{"zone": 1}'}}
    past = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "noon"}]
    prompt = prompt_of(server, model, messages=HELLO + past, tools=[WEATHER], tool_choice=choice)
    assert json.dumps(WEATHER["function"]) in prompt
    assert example in prompt
    assert '{"zone": 1}' in prompt
    assert "user: <tool_response>\nnoon\n</tool_response>" in prompt
    assert "weather" not in prompt_of(server, model, tools=[WEATHER], tool_choice="none")


def test_tokenize_counts_the_description_too(server):
    body = {"model": "thinker", "messages": HELLO, "tools": [WEATHER]}
    assert server.ask("/tokenize", **body)["count"] == server.ask(CHAT, **body, max_tokens=1)["usage"]["prompt_tokens"]
