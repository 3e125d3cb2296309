"""Completions and chat through the official client, against transformers."""

import json
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from transformers import AutoTokenizer

from tests.server.process import refusal
from tests.support.reference import random_prompts, reference_logits

# The client calls the completions route deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

HELLO = [{"role": "user", "content": "the cat sat"}]
GREEDY = {"temperature": 0, "extra_body": {"ignore_eos": True, "return_token_ids": True}}
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Zürich"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]


def assert_greedy(folder, prompt, generated):
    assert generated == reference_logits(folder, prompt + generated)[len(prompt) - 1 : -1].argmax(-1).tolist()


def joined(chunks):
    texts, reasons = defaultdict(str), defaultdict(list)
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] += choice.text
        reasons[choice.index] += [choice.finish_reason] * bool(choice.finish_reason)
    return [(texts[index], *reasons[index]) for index in sorted(texts)]


def test_chat_as_first_reported(server, folders):
    reply = server.client.chat.completions.create(messages=HELLO, model="llama", max_tokens=100, temperature=0.0)
    tokenizer = AutoTokenizer.from_pretrained(folders["llama"])
    ids = prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    while len(ids) < len(prompt) + 100 and ids[-1] != tokenizer.eos_token_id:
        ids = [*ids, int(reference_logits(folders["llama"], ids)[-1].argmax())]
    assert reply.choices[0].message.content == tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(prompt), len(ids))
    assert (reply.id[:9], reply.object, reply.model) == ("chatcmpl-", "chat.completion", "llama")


def test_every_form_of_prompt_and_the_order_of_choices(server, folders):
    tokenizer, texts = AutoTokenizer.from_pretrained(folders["llama"]), ["the cat", "a dog ran"]
    ids = [tokenizer.encode(text) for text in texts]
    for prompt, expected in [(texts[0], ids[:1]), (ids[0], ids[:1]), (texts, ids), (ids, ids)]:
        reply = server.client.completions.create(model="llama", prompt=prompt, n=2, **GREEDY)
        assert [choice.index for choice in reply.choices] == list(range(2 * len(expected)))
        for choice in reply.choices:
            assert (len(choice.token_ids), choice.finish_reason) == (16, "length")
            assert_greedy(folders["llama"], expected[choice.index // 2], choice.token_ids)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
            sum(map(len, expected)),
            32 * len(expected),
        )


@pytest.mark.parametrize("max_tokens", [0, 5])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt(server, folders, max_tokens, stream):
    extra = {"ignore_eos": True, "return_tokens_as_token_ids": True}
    reply = server.client.completions.create(
        model="llama", prompt="the cat", echo=True, logprobs=2, max_tokens=max_tokens, stream=stream, extra_body=extra
    )
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    tokens, values, tops = (
        [item for choice in choices for item in getattr(choice.logprobs, name)]
        for name in ("tokens", "token_logprobs", "top_logprobs")
    )
    ids = [int(token.removeprefix("token_id:")) for token in tokens]
    expected = reference_logits(folders["llama"], ids).log_softmax(-1)
    assert choices[0].text.startswith("the cat")
    assert len(ids) == len(AutoTokenizer.from_pretrained(folders["llama"]).encode("the cat")) + max_tokens
    assert (values[0], tops[0]) == (None, None)
    assert values[1:] == pytest.approx([float(expected[i, token]) for i, token in enumerate(ids[1:])], abs=1e-3)
    for row, top in zip(expected, tops[1:], strict=False):
        assert list(top)[:2] == [f"token_id:{token}" for token in row.topk(2).indices.tolist()]


def test_text_offsets_point_at_their_tokens(server):
    letters = server.ask("/tokenize", model="llama", prompt="abc the")["tokens"]
    body = {"prompt": "the cat", "echo": True, "logprobs": 0, "allowed_token_ids": letters}
    (choice,) = server.ask("/v1/completions", model="llama", **body)["choices"]
    pieces = zip(choice["logprobs"]["text_offset"], choice["logprobs"]["tokens"], strict=True)
    assert all(choice["text"].startswith(token, offset) for offset, token in pieces)
    assert "".join(choice["logprobs"]["tokens"]) == choice["text"]


def test_chat_logprobs_and_streaming(server, folders):
    ask = dict(model="llama", messages=HELLO, max_completion_tokens=9, logprobs=True, top_logprobs=3, **GREEDY)
    whole = server.client.chat.completions.create(**ask)
    prompt, (choice,) = whole.prompt_token_ids, whole.choices
    expected = reference_logits(folders["llama"], prompt + choice.token_ids).log_softmax(-1)[len(prompt) - 1 : -1]
    for entry, row in zip(choice.logprobs.content, expected, strict=True):
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
        assert entry.logprob == entry.top_logprobs[0].logprob

    *chunks, last = server.client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    parts = [chunk.choices[0] for chunk in chunks]
    assert parts[0].delta.role == "assistant"
    assert "".join(part.delta.content for part in parts) == choice.message.content
    assert [entry for part in parts[1:] for entry in part.logprobs.content] == choice.logprobs.content
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


@pytest.mark.parametrize("seed", [1, 2**63 - 1])
def test_seeded_samples_differ_repeat_and_each_finish(server, seed):
    ask = dict(model="llama", prompt=["the cat", "a dog"], n=4, seed=seed, temperature=1, max_tokens=30)
    whole = joined([server.client.completions.create(**ask)])
    assert len(set(whole)) == 8
    assert all(len(each) == 2 for each in whole)
    assert joined(server.client.completions.create(**ask, stream=True)) == whole
    assert joined([server.client.completions.create(**{**ask, "prompt": "a dog"})]) == whole[4:]


def test_characters_that_span_tokens_stream_whole(server, folders):
    extra = {"allowed_token_ids": list(range(3, 259)), "return_token_ids": True}
    chunks = list(
        server.client.completions.create(
            model="gpt2", prompt="한", max_tokens=300, seed=0, stream=True, extra_body=extra
        )
    )
    ids = [token for chunk in chunks for token in chunk.choices[0].token_ids]
    expected = AutoTokenizer.from_pretrained(folders["gpt2"]).decode(ids, clean_up_tokenization_spaces=False)
    assert joined(chunks) == [(expected, "length")]
    assert any(ord(character) > 127 and character != "\ufffd" for character in expected)


def test_a_stop_string_is_held_back_and_released(server):
    letters = server.ask("/tokenize", model="slow", prompt="bdefgijklm")["tokens"]
    ask = dict(model="slow", prompt="the", seed=3, extra_body={"allowed_token_ids": letters})
    text = server.client.completions.create(**ask, max_tokens=20).choices[0].text
    stop = text[9:13]
    assert text.find(stop) == 9
    for stream in (False, True):
        for max_tokens, expected in [(20, (text[:9], "stop")), (11, (text[:11], "length"))]:
            reply = server.client.completions.create(**ask, stop=[stop], max_tokens=max_tokens, stream=stream)
            assert joined(reply if stream else [reply]) == [expected]


def test_one_bos_by_every_route(server, folders):
    tokenizer = AutoTokenizer.from_pretrained(folders["spaced"])
    expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    chat = server.ask("/v1/chat/completions", model="spaced", messages=HELLO, return_token_ids=True)
    counted = server.ask("/tokenize", model="spaced", messages=HELLO, return_token_strs=True)
    assert chat["prompt_token_ids"] == counted["tokens"] == expected
    assert (counted["token_strs"].count("<s>"), counted["count"], counted["max_model_len"]) == (1, len(expected), 512)
    plain = server.ask("/tokenize", model="spaced", prompt="the cat")["tokens"]
    assert plain == tokenizer.encode("the cat")
    assert server.ask("/detokenize", model="spaced", tokens=plain) == {"prompt": tokenizer.decode(plain)}


def test_the_models_own_defaults_and_ends(server, folders):
    def complete(**fields):
        return server.ask("/v1/completions", model="spaced", return_token_ids=True, **fields)["choices"][0]

    prompt = random_prompts(300)[0]["prompt_token_ids"]  # in steps of 7 tokens
    usual = complete(prompt=prompt, ignore_eos=True)["token_ids"]
    assert len(usual) == 7
    assert_greedy(folders["spaced"], prompt, usual)
    second_end = {"prompt": "the", "logit_bias": {"9": 100}}
    assert complete(**second_end)["token_ids"] == [9]
    assert complete(**second_end, ignore_eos=True)["token_ids"] == [9] * 7
    assert complete(**second_end, min_tokens=9, max_tokens=20)["token_ids"].index(9) == 9


@pytest.mark.parametrize("length", [31, 32, 33])
def test_a_cache_hit_is_reported_and_changes_nothing(server, folders, length):
    prompt = random_prompts(length, seed=length)[0]["prompt_token_ids"]
    replies = [server.client.completions.create(model="llama", prompt=prompt, **GREEDY) for _ in range(2)]
    assert [each.usage.prompt_tokens_details.cached_tokens for each in replies] == [0, (length - 1) // 16 * 16]
    assert_greedy(folders["llama"], prompt, replies[1].choices[0].token_ids)


def test_two_live_requests_may_share_an_id(server):
    def complete(extra):
        return server.client.completions.create(model="slow", prompt="the", max_tokens=20, temperature=0, **extra)

    same = [{"extra_headers": {"X-Request-Id": "twin"}}, {"extra_body": {"request_id": "twin"}}] * 2
    with ThreadPoolExecutor(4) as pool:
        assert len({(reply.id, reply.choices[0].text) for reply in pool.map(complete, same)}) == 1
    assert complete(same[0]).id == "cmpl-twin"


def test_a_huge_top_k_is_no_limit(server):
    ask = dict(model="gpt2", prompt="the", seed=5)
    assert (
        server.ask("/v1/completions", **ask, top_k=9999999)["choices"]
        == server.ask("/v1/completions", **ask)["choices"]
    )


def is_city(text):
    return jsonschema.Draft202012Validator(CITY).is_valid(json.loads(text))


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
@pytest.mark.parametrize(
    ("fields", "obeys"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}}, is_city),
        ({"response_format": {"type": "json_object"}, "max_tokens": 1}, lambda text: text == "{"),
        ({"guided_json": CITY}, is_city),
        ({"guided_json": json.dumps(CITY)}, is_city),
        ({"guided_choice": ["yes", "no"]}, lambda text: text in ("yes", "no")),
        ({"guided_regex": "[0-9]{3}-x"}, lambda text: re.fullmatch("[0-9]{3}-x", text)),
        ({"structured_outputs": {"choice": ["up", "down"]}}, lambda text: text in ("up", "down")),
    ],
)
def test_structured_output_in_every_spelling(server, route, fields, obeys):
    given = {"messages": HELLO} if "chat" in route else {"prompt": "the"}
    (choice,) = server.ask(route, **{"model": "llama", "seed": 0, "max_tokens": 300, **given, **fields})["choices"]
    assert obeys(choice["message"]["content"] if "chat" in route else choice["text"])


def calls_made(server, **fields):
    """Return the content, the calls and the finish reason, which the client's own stream reader must agree with."""
    ask = {"messages": HELLO, "tools": TOOLS, "seed": 0, "max_tokens": 400, **fields}
    state = ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**ask, stream=True):
        state.handle_chunk(chunk)
    outcomes = []
    for (choice,) in (server.client.chat.completions.create(**ask).choices, state.current_completion_snapshot.choices):
        calls = choice.message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        made = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        outcomes.append((choice.message.content or None, made, choice.finish_reason))
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


def test_automatic_tool_calls(server):
    both = [("weather", {"city": "Zürich }"}), ("time", {})]
    assert calls_made(server, model="hermes") == ("Let me look.", both, "tool_calls")
    assert calls_made(server, model="hermes", parallel_tool_calls=False) == ("Let me look.", both[:1], "tool_calls")
    assert calls_made(server, model="llama3") == (None, [("weather", {"city": "Oslo"})], "tool_calls")
    said = '{"name": "weather", "parameters": {"city": "Oslo"}}'
    assert calls_made(server, model="llama3", tool_choice="none") == (said, [], "stop")
    cut_short = 'Let me look.\n<tool_call>\n{"name": "weather", '
    assert calls_made(server, model="hermes", max_tokens=2) == (cut_short, [], "length")
    error = refusal(server.post("/v1/chat/completions", model="llama", messages=HELLO, tools=TOOLS))
    assert "--tool-call-parser" in error["message"]


@pytest.mark.parametrize("seed", range(3))
def test_forced_tool_calls_work_with_any_model(server, seed):
    named = {"type": "function", "function": {"name": "weather"}}
    content, ((name, arguments),), reason = calls_made(server, model="llama", tool_choice=named, seed=seed)
    assert (content, name, reason) == (None, "weather", "stop")
    assert is_city(json.dumps(arguments))

    (closing,) = server.ask("/tokenize", model="llama", prompt="]")["tokens"]  # or a random model lists calls for ever
    blanks = server.ask("/tokenize", model="llama", prompt="\t\r\n ")["tokens"]  # or it fills the context with these
    bias = {closing: 20, **dict.fromkeys(blanks, -20)}
    content, calls, reason = calls_made(server, model="llama", tool_choice="required", seed=seed, logit_bias=bias)
    assert (content, bool(calls), reason) == (None, True, "tool_calls")
    assert all(
        is_city(json.dumps(given)) if name == "weather" else (name, given) == ("time", {}) for name, given in calls
    )


def test_tools_and_their_results_reach_the_template(server):
    first = server.client.chat.completions.create(model="llama3", messages=HELLO, tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "sleet"}
    reply = server.client.chat.completions.create(
        model="llama3", messages=[*HELLO, first, result], tools=TOOLS, **GREEDY, max_tokens=1
    )
    prompt = server.ask("/detokenize", model="llama3", tokens=reply.prompt_token_ids)["prompt"]
    assert json.loads(prompt.partition("<s>")[0]) == TOOLS
    assert "tool: sleet" in prompt


def test_a_request_brings_a_template_only_where_that_is_allowed(server, tmp_path):
    def render(model, **fields):
        return server.post("/tokenize", model=model, messages=HELLO, **fields)

    own = "{{ word }}"
    reply = render("spaced", chat_template=own, chat_template_kwargs={"word": "cat"}, return_token_strs=True)
    assert reply.json()["token_strs"] == ["▁cat"]
    assert "--trust-request-chat-template" in refusal(render("llama", chat_template=own))["message"]
    assert refusal(render("llama", chat_template_kwargs={"chat_template": own}))["param"] == "chat_template_kwargs"
    (tmp_path / "file").write_text("private")
    assert "text of a Jinja template" in refusal(render("spaced", chat_template=str(tmp_path / "file")))["message"]


@pytest.mark.parametrize("model", ["llama", "spaced"])
def test_logprobs_give_the_bytes_of_split_characters(server, model):
    text = "한😀\u00ad"
    ask = dict(model=model, messages=HELLO, logprobs=True, max_tokens=20, extra_body={"guided_choice": [text]})
    (choice,) = server.client.chat.completions.create(**ask).choices
    assert len(choice.logprobs.content) > len(text)
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes) == text.encode()


def test_continuing_and_echoing_the_last_message(server):
    messages = [*HELLO, {"role": "assistant", "content": [{"type": "text", "text": "well:"}]}]
    reply = server.ask(
        "/v1/chat/completions", model="llama3", messages=messages, continue_final_message=True, echo=True
    )
    assert reply["choices"][0]["message"]["content"].startswith('well:{"name"')
