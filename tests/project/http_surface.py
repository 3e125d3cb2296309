"""Describes the server as a client sees it, one fact to a line: routes, request fields, reply fields and metrics."""

import json

import transformers
from prometheus_client.parser import text_string_to_metric_families

from tests.server.process import Server
from tests.support import checkpoints

GENERATING = {"model": "llama", "max_tokens": 3, "temperature": 0, "prompt_logprobs": 1, "return_token_ids": True}
CHAT = {**GENERATING, "messages": [{"role": "user", "content": "hi"}], "ignore_eos": True}
TOOL = {"type": "function", "function": {"name": "time"}}
FLAT_TOOL = {"type": "function", "name": "time"}
RERANK = {"model": "embedder", "query": "the cat", "documents": ["a mat"]}

# Between them, these requests draw out every field of a reply. A new route or field needs one that shows it.
STREAMABLE = [
    ("/v1/completions", {**GENERATING, "prompt": "the cat", "logprobs": 1, "ignore_eos": True}),
    ("/v1/chat/completions", {**CHAT, "logprobs": True, "top_logprobs": 1}),
    ("/v1/chat/completions", {**CHAT, "tools": [TOOL], "tool_choice": TOOL}),
]
RESPONSE = {"model": "llama", "input": "hi", "max_output_tokens": 3, "ignore_eos": True}
MESSAGE = {"model": "llama", "messages": CHAT["messages"], "max_tokens": 3, "ignore_eos": True}
STREAMABLE += [
    ("/v1/responses", RESPONSE),
    ("/v1/responses", {**RESPONSE, "tools": [FLAT_TOOL], "tool_choice": FLAT_TOOL}),
    ("/v1/messages", MESSAGE),
]
WHOLE = [
    ("/v1/messages/count_tokens", MESSAGE),
    ("/v2/embed", {"model": "embedder", "texts": ["the cat"]}),
    ("/rerank", {"model": "embedder", "query": "the cat", "texts": ["a mat"], "return_text": True}),
    ("/v1/embeddings", {"model": "embedder", "input": "the cat"}),
    ("/classify", {"model": "classifier", "input": "the cat"}),
    ("/pooling", {"model": "classifier", "input": "the cat"}),
    ("/score", {"model": "embedder", "text_1": "the cat", "text_2": "a mat"}),
    ("/rerank", RERANK),
    ("/v2/rerank", RERANK),
    ("/tokenize", {"model": "llama", "prompt": "the cat"}),
    ("/detokenize", {"model": "llama", "tokens": [5]}),
]
DESCRIBING = ("/v1/models", "/version", "/load", "/tokenizer_info?model=llama")
# The keys of these objects are tokens, not fields.
KEYED_BY_TOKEN = ("prompt_logprobs[]", "choices[].logprobs.top_logprobs[]")


def http_surface(folder):
    head = transformers.BertForSequenceClassification
    models = {
        "llama": checkpoints.save_llama(folder / "llama"),
        "embedder": checkpoints.save_bert(folder / "embedder"),
        "classifier": checkpoints.save_bert(folder / "classifier", head, num_labels=2),
    }
    listed = [{"model": str(path), "served-model-name": name} for name, path in models.items()]
    config = folder / "config.yaml"
    config.write_text(json.dumps({"device": "cpu", "enable-prompt-tokens-details": True, "models": listed}))
    with Server(folder, "--config", config) as server:
        server.ready()
        yield from describe_requests(server.http.get("/openapi.json").json())
        yield from describe_replies(server)
        yield from describe_metrics(server.http.get("/metrics").text)


def describe_requests(api):
    schemas = {f"#/components/schemas/{name}": schema for name, schema in api["components"]["schemas"].items()}
    for path, methods in api["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield route
            if body := operation.get("requestBody"):
                schema = body["content"]["application/json"]["schema"]
                schema = schemas.get(schema.get("$ref"), schema)
                yield f"{route} needs ({', '.join(sorted(schema.get('required', ())))})"
                yield from (f"{route} {line}" for line in request_fields("", schema, schemas))


def request_fields(path, schema, schemas):
    if name := schema.get("$ref"):
        # A schema may contain itself, so each is opened once on a path.
        others = {other: each for other, each in schemas.items() if other != name}
        yield from request_fields(path, schemas.get(name, {}), others)
    for value in [schema["const"]] if "const" in schema else schema.get("enum", ()):
        yield f"{path} may be {value!r}"
    for alternative in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from request_fields(path, alternative, schemas)
    if "items" in schema:
        yield from request_fields(f"{path}[]", schema["items"], schemas)
    for name, field in schema.get("properties", {}).items():
        inner = f"{path}.{name}".removeprefix(".")
        yield inner
        yield from request_fields(inner, field, schemas)


def describe_replies(server):
    replies = [(f"POST {route} replies", server.ask(route, **body)) for route, body in (*STREAMABLE, *WHOLE)]
    for route, body in STREAMABLE:
        events = server.events(route, **body, stream_options={"include_usage": True})
        replies += [(f"POST {route} streams", event) for event in events]
    replies += [(f"GET {route} replies", server.http.get(route).json()) for route in DESCRIBING]
    replies.append(("GET /v1/models/{name} replies", server.http.get("/v1/models/llama").json()))
    replies.append(("POST /v1/completions refuses with", server.post("/v1/completions", model="llama").json()))
    for heading, reply in replies:
        yield from (f"{heading} {field}" for field in reply_fields("", reply))


def reply_fields(path, value):
    if isinstance(value, list):
        for each in value:
            yield from reply_fields(f"{path}[]", each)
    elif isinstance(value, dict):
        for name, each in value.items():
            inner = f"{path}.{'*' if path.endswith(KEYED_BY_TOKEN) else name}".removeprefix(".")
            yield inner
            yield from reply_fields(inner, each)


def describe_metrics(text):
    for family in text_string_to_metric_families(text):
        if not family.name.startswith("process_"):  # the Prometheus client's own, and only on Linux
            for sample in family.samples:
                yield f"GET /metrics {sample.name} is of a {family.type}"
                yield from (f"GET /metrics {sample.name}{{{label}}}" for label in sample.labels)
