"""Seeded schemathesis over the server's own OpenAPI schema: whatever is sent, no 5xx."""

import json
from collections import Counter

import pytest
import schemathesis
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.slow

# Left to chance, nearly every request would end at the model's name or its first bad field.
USABLE = {
    "/v1/chat/completions": {"model": "hermes", "messages": [{"role": "user", "content": "a"}], "max_tokens": 3},
    "/v1/completions": {"model": "llama", "prompt": "a", "max_tokens": 3},
    "/v1/responses": {"model": "agent", "input": "a", "max_output_tokens": 3},
    "/v1/messages": {"model": "agent", "messages": [{"role": "user", "content": "a"}], "max_tokens": 3},
    "/v1/embeddings": {"model": "embedder", "input": "a"},
    "/pooling": {"model": "tagger", "input": "a"},
    "/classify": {"model": "classifier", "input": "a"},
    "/score": {"model": "reranker", "text_1": "a", "text_2": "b"},
    "/rerank": {"model": "reranker", "query": "a", "documents": ["b"]},
    "/tokenize": {"model": "spaced", "messages": [{"role": "user", "content": "a"}]},
    "/detokenize": {"model": "llama", "tokens": [5]},
}


@pytest.fixture(scope="module")
def schema(server):
    return schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())


@pytest.mark.parametrize("path", USABLE)
def test_no_body_gets_a_server_error(server, schema, path):
    operation, statuses = schema[path]["POST"], Counter()
    cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode])

    @seed(0)
    @settings(max_examples=25, phases=[Phase.generate])
    @given(cases)
    def send(case):
        case.call_and_validate(
            base_url=server.url, headers=server.headers, checks=[schemathesis.checks.not_a_server_error]
        )
        for name, value in case.body.items() if isinstance(case.body, dict) else ():
            if name != "model" and name in fields:
                reply = server.http.post(path, content=json.dumps({**USABLE[path], name: value}))
                assert reply.status_code < 500, reply.text
                assert "InternalServerError" not in reply.text
                statuses[reply.status_code] += 1

    fields = schema.raw_schema["components"]["schemas"][
        operation.definition.raw["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
    ]["properties"]
    send()
    assert statuses[200] > 0 < statuses[400]
    assert server.http.get(f"/health?model={USABLE[path]['model']}").status_code == 200


def test_nor_does_any_other_route(server, schema):
    operations = [each.ok() for each in schema.get_all_operations() if each.ok().path not in USABLE]
    assert len(operations) >= 12

    @seed(0)
    @settings(max_examples=60, phases=[Phase.generate])
    @given(st.one_of([operation.as_strategy() for operation in operations]))
    def send(case):
        case.call_and_validate(
            base_url=server.url, headers=server.headers, checks=[schemathesis.checks.not_a_server_error]
        )

    send()
