"""Bad requests get an error that names the field, and disturb nobody."""

import json

import httpx
import pytest

from tests.server.process import refusal

pytestmark = pytest.mark.slow

COMPLETE, CHAT, EMBED = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"
VALID = {
    COMPLETE: {"model": "slow", "prompt": "the"},
    CHAT: {"model": "slow", "messages": [{"role": "user", "content": "the"}], "max_tokens": 1},
    EMBED: {"model": "embedder", "input": "the"},
    "/rerank": {"model": "reranker", "query": "the", "documents": ["cat"]},
    "/score": {"model": "reranker", "text_1": "the", "text_2": "cat"},
    "/tokenize": {"model": "slow", "prompt": "the"},
    "/detokenize": {"model": "slow", "tokens": [5]},
}
TOOL = {"type": "function", "function": {"name": "f"}}


def schema(definition):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": definition}}


def saying(content):
    return [{"role": "user", "content": content}]


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


# The first field of each is the one at fault.
BAD = [
    *[(COMPLETE, {"logit_bias": {key: 5}}) for key in ("999999", "-1", "abc")],
    *[(COMPLETE, {name: [token]}) for name in ("prompt", "allowed_token_ids") for token in (999999, -1, 1.5, True)],
    *[(COMPLETE, {"prompt": prompt}) for prompt in (None, "", [], [[]], ["a", 5], {"a": 1}, [5] * 16385)],
    (COMPLETE, {"seed": 2**64}),
    (COMPLETE, {"top_k": 0.01}),
    (COMPLETE, {"temperature": 3}),
    (COMPLETE, {"max_tokens": -1}),
    (COMPLETE, {"max_tokens": True}),
    (COMPLETE, {"logprobs": 21}),
    (COMPLETE, {"logprobs": 21, "echo": True, "stream": True}),
    (COMPLETE, {"stream_options": {"include_usage": True}}),
    (COMPLETE, {"truncate_prompt_tokens": 0}),
    (COMPLETE, {"response_format": schema({"type": "nonsense"})}),
    (COMPLETE, {"response_format": {"type": "json_schema"}}),
    (COMPLETE, {"response_format": {"type": "structural_tag"}}),
    (COMPLETE, {"guided_regex": "("}),
    (COMPLETE, {"guided_choice": []}),
    (COMPLETE, {"guided_choice": ["a"], "guided_regex": "a"}),
    (COMPLETE, {"structured_outputs": {"self": 1}}),
    (COMPLETE, {"structured_outputs": {"structural_tag": "{}"}}),
    *[(COMPLETE, {name: value}) for name, value in [("best_of", 3), ("suffix", "x"), ("use_beam_search", True)]],
    *[(CHAT, {name: value}) for name, value in [("priority", 1), ("cache_salt", ""), ("functions", [{"name": "f"}])]],
    *[(CHAT, {"messages": messages}) for messages in ([], [{}], [5], saying(None), saying([{"type": "input_audio"}]))],
    (CHAT, {"messages": saying([image("file:///nowhere.png")])}),
    (CHAT, {"top_logprobs": 2}),
    (CHAT, {"top_logprobs": 21, "logprobs": True}),
    (CHAT, {"max_completion_tokens": -1}),
    (CHAT, {"tool_choice": "required"}),
    (CHAT, {"tool_choice": {"type": "function", "function": {"name": "g"}}, "tools": [TOOL]}),
    (CHAT, {"tools": [{"function": {"name": "f", "parameters": {"required": 5}}}], "tool_choice": "required"}),
    (CHAT, {"continue_final_message": True, "add_generation_prompt": True}),
    *[(EMBED, {"input": given}) for given in (None, [], [999999], [5] * 65)],
    (EMBED, {"dimensions": 3}),
    (EMBED, {"encoding_format": "bytes"}),
    (EMBED, {"normalize": False}),
    ("/rerank", {"top_n": -1}),
    ("/rerank", {"max_chunks_per_doc": 5}),
    ("/score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}),
    ("/score", {"items": "a"}),
    ("/tokenize", {"prompt": None}),
    ("/tokenize", {"tools": [TOOL]}),
    ("/detokenize", {"tokens": [2**40]}),
    # The stated limits.
    (COMPLETE, {"n": 257}),
    (COMPLETE, {"n": 256, "prompt": ["a"] * 17}),
    (COMPLETE, {"prompt": ["a"] * 2049}),
    (COMPLETE, {"prompt": [[5] * 16000] * 3, "n": 256}),
    (COMPLETE, {"prompt_logprobs": 20, "prompt": [[5] * 16000] * 7}),
    (COMPLETE, {"stop": ["a"] * 65}),
    (COMPLETE, {"stop": "a" * 1025}),
    (COMPLETE, {"guided_json": {"description": "a" * 2**18}}),
    (CHAT, {"messages": saying("a") * 10001}),
    (CHAT, {"tools": [TOOL] * 513}),
    (CHAT, {"messages": [{"role": "user", "content": "a", "image_url": "a" * 2**20}]}),
    ("/rerank", {"query": "a" * 4096, "documents": ["a"] * 2048}),
    (EMBED, {"input": "a" * (2**20 + 1)}),
    ("/tokenize", {"messages": saying("a" * 2**20), "prompt": None}),
]


def test_each_names_its_field_while_a_stream_goes_on_unchanged(server):
    healthy = {**VALID[COMPLETE], "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    stream = server.events(COMPLETE, **healthy, max_tokens=300)
    events, wrong = [next(stream)], []
    for route, fields in BAD:
        reply, field = server.post(route, **VALID[route] | fields), next(iter(fields))
        error = reply.json().get("error", {})
        if (reply.status_code, error.get("param")) != (400, field) or field not in error["message"]:
            wrong.append((route, str(fields)[:80], reply.text[:200]))
    assert not wrong, "\n".join(map(str, wrong))
    streamed = [token for event in [*events, *stream] for token in event["choices"][0]["token_ids"]]
    assert streamed == server.ask(COMPLETE, **healthy | {"model": "fast"}, max_tokens=300)["choices"][0]["token_ids"]


def test_a_grammar_that_leads_nowhere_is_the_requests_fault(server):
    only_a = server.ask("/tokenize", model="llama", prompt="a", add_special_tokens=False)["tokens"]
    body = {"model": "llama", "prompt": "the", "structured_outputs": {"regex": "ab"}, "allowed_token_ids": only_a}
    error = refusal(server.post(COMPLETE, **body))
    assert (error["param"], "could not be followed" in error["message"]) == ("structured_outputs", True)
    assert list(server.events(COMPLETE, **body))[-1] == {"error": error}


def test_what_users_really_send_is_within_the_limits(server):
    idle = {"best_of": 1, "priority": 0, "suffix": None, "stop": "", "user": "me", "max_tokens": 1.0, "n": 256}
    assert len(server.ask(COMPLETE, model="llama", prompt="the", **idle)["choices"]) == 256
    assert len(server.ask(EMBED, model="embedder", input=["cat"] * 2048)["data"]) == 2048
    marked = b"\xef\xbb\xbf" + json.dumps(VALID[EMBED]).encode()
    assert server.http.post(EMBED, content=marked, headers={"Content-Type": "text/plain"}).status_code == 200


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b"[1]", "must be a JSON object"),
        (b'{"a":' * 201 + b"1" + b"}" * 201, "nested too deeply"),
        (b"[" * 900_000, "nested too deeply"),
        (b"[" + b"[]," * 1_000_000 + b"1]", "opening brackets"),
        (b'{"messages": [{"role": "user", "content": 5}]}', "messages[0].content: Input should be a valid string or"),
        (b'{"messages": [{"content": "a"}]}', "messages[0].role: Field required"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_malformed_bodies(server, body, message):
    assert message in refusal(server.http.post(CHAT, content=body))["message"]


def test_the_deepest_nesting_that_is_allowed_breaks_nothing(server):
    deep = {}
    for _ in range(190):
        deep = {"not": deep}
    tools = [{"function": {"name": "f", "parameters": deep}}]
    for fields in [{"tools": tools, "tool_choice": choice} for choice in ("required", "none")] + [
        {"guided_json": deep}
    ]:
        assert server.post(CHAT, **VALID[CHAT] | fields | {"model": "hermes"}).status_code in (200, 400)
    assert server.post(CHAT, **VALID[CHAT] | {"messages": [{**saying("a")[0], "extra": deep}]}).status_code == 200


def test_a_body_that_is_too_large_however_it_is_sent(server):
    for content in (b" " * (5 << 20), iter([b" " * (1 << 20)] * 5)):
        assert "4.00 MiB" in refusal(server.http.post(COMPLETE, content=content), 413)["message"]


def test_a_prompt_that_could_never_fit_in_the_cache_is_refused(server):
    for prompt, wanted in [([5] * 1000, 1), ([5] * 700, 300)]:
        error = refusal(server.post(COMPLETE, model="gpt2", prompt=prompt, max_tokens=wanted))
        assert "800 tokens" in error["message"]
    assert server.ask(COMPLETE, model="gpt2", prompt=[5] * 790, ignore_eos=True)["usage"]["total_tokens"] == 800


def test_an_unknown_model_or_route_is_a_404(server, folders):
    error = refusal(server.post(COMPLETE, model="lama", prompt="a"), 404)
    assert error["type"] == "NotFoundError"
    assert all(name in error["message"] for name in folders)
    assert refusal(server.post(COMPLETE, prompt="a"))["param"] == "model"
    assert "/v1/audio/speech" in refusal(server.post("/v1/audio/speech"), 404)["message"]
    assert "GET" in refusal(server.http.get(COMPLETE), 405)["message"]


def test_the_key_guards_every_route_but_the_probes(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    assert len(routes) >= 20
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for header in ("", "Bearer", "Bearer secon", "Bearer second2", "Basic second", "Bearer é".encode()):
            headers = {"Authorization": header}
            replies = {
                path: stranger.request(verb, path, headers=headers)
                for verb, path in [*routes, ("get", "/openapi.json")]
            }
            assert {path for path, reply in replies.items() if reply.status_code != 401} == {
                *("/health", "/ping", "/ready", "/readyz", "/metrics")
            }
            assert replies["/rerank"].json() == {"error": "Unauthorized"}
        assert stranger.get("/version", headers={"Authorization": "bearer first"}).status_code == 200
        asking = {"Access-Control-Request-Method": "POST"}
        for origin, status in [("http://page.test", 200), ("http://other.test", 400)]:
            assert stranger.options(CHAT, headers={"Origin": origin, **asking}).status_code == status


def test_users_text_stays_out_of_logs_and_stays_text(server):
    forged = {"request_id": "a\r\nSet-Cookie: b"}
    reply = server.post(COMPLETE, model="llama", prompt="confidential", **forged)
    assert reply.json()["id"] == "cmpl-a\r\nSet-Cookie: b"
    assert "set-cookie" not in reply.headers
    assert server.http.get("/version", headers={"X-Request-Id": "mine"}).headers["x-request-id"] == "mine"
    assert server.http.get("/version", headers={"X-Request-Id": "a\tb"}).headers["x-request-id"].isalnum()
    server.http.get("/%0Aerror: forged")
    assert "confidential" not in server.log
    assert "\nerror: forged" not in server.log


@pytest.mark.parametrize("route", ["/v1/load_lora_adapter", "/v1/unload_lora_adapter"])
def test_adapters_change_only_by_opt_in(server, route):
    error = refusal(server.post(route, lora_name="a", lora_path="./a"), 403)
    assert "--allow-runtime-lora-updating" in error["message"]
