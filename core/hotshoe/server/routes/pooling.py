"""POST /v1/embeddings, /classify, /score and /rerank."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
from starlette.responses import Response

from hotshoe._api.request_factory import scoring_output
from hotshoe._types.errors import InvalidRequestError
from hotshoe._types.params import PoolingParams
from hotshoe.engine.pooling.task import PoolingRequest, Vector
from hotshoe.plugin import Task
from hotshoe.server import limits
from hotshoe.server.http.responses import json_reply
from hotshoe.server.routes.context import Call, off_the_loop_if_large
from hotshoe.server.routes.generation import tokenization
from hotshoe.server.routes.schemas import ClassifyBody, EmbeddingBody, Object, RerankBody, ScoreBody

_SCORE_FIELDS = (("text_1", "text_2"), ("data_1", "data_2"), ("queries", "documents"), ("queries", "items"))


async def embeddings(call: Call[EmbeddingBody]) -> Response:
    """Embed one or more inputs."""
    body = call.body
    requests = await _pool(call, "embed", dimensions=body.dimensions)
    packs = body.encoding_format == "base64"
    packed_type = np.dtype(body.embed_dtype or "float32").newbyteorder(body.endianness or "little")

    def encode(vector: Vector) -> object:
        return base64.b64encode(vector.astype(packed_type).tobytes()).decode() if packs else vector.tolist()

    def write() -> Response:
        data = [{"index": i, "object": "embedding", "embedding": encode(r.vector)} for i, r in enumerate(requests)]
        return json_reply({**call.heading("embd", "list"), "data": data, "usage": _usage(requests)})

    return await off_the_loop_if_large(write, len(requests) * (1 if packs else len(requests[0].vector)))


async def classify(call: Call[ClassifyBody]) -> Response:
    """Give each input a probability for every label."""
    requests = await _pool(call, "classify")
    labels = call.model.calls.runtime.pooling("classify").labels

    def write() -> Response:
        data = [
            {"index": i, "label": labels[r.vector.argmax()], "probs": r.vector.tolist(), "num_classes": len(labels)}
            for i, r in enumerate(requests)
        ]
        return json_reply({**call.heading("classify", "list"), "data": data, "usage": _usage(requests)})

    return await off_the_loop_if_large(write, len(requests) * len(labels))


async def score(call: Call[ScoreBody]) -> Response:
    """Score one query against each document, or pair by pair."""
    given = {name for pair in _SCORE_FIELDS for name in pair if getattr(call.body, name) is not None}
    names = next((pair for pair in _SCORE_FIELDS if given == set(pair)), None)
    if names is None:
        forms = ", ".join(" and ".join(pair) for pair in _SCORE_FIELDS)
        raise InvalidRequestError(f"give exactly one of these pairs of fields: {forms}", min(given, default="text_1"))
    scores, usage = await _score_pairs(call, *((name, getattr(call.body, name)) for name in names))
    data = [{"index": index, "object": "score", "score": each} for index, each in enumerate(scores)]
    return json_reply({**call.heading("score", "list"), "data": data, "usage": usage})


async def rerank(call: Call[RerankBody]) -> Response:
    """Order documents by their relevance to a query, the best first."""
    body = call.body
    given = [body.documents] if isinstance(body.documents, str) else body.documents
    texts = [each if isinstance(each, str) else each.text for each in given]
    scores, usage = await _score_pairs(call, ("query", body.query), ("documents", texts))
    results = [
        {"index": i, "relevance_score": scores[i]}
        | ({} if body.return_documents is False else {"document": {"text": texts[i]}})
        for i in sorted(range(len(texts)), key=lambda i: -scores[i])[: body.top_n or None]
    ]
    return json_reply({**call.heading("rerank", "list"), "results": results, "usage": usage})


async def _pool(call: Call[Any], task: Task, **options: Any) -> list[PoolingRequest]:
    def make() -> list[PoolingRequest]:
        params, cutting = _params(call, **options), tokenization(call.body)
        requests, tokens = [], 0
        for request in call.one_by_one(
            call.prompts(call.body.input, "input"), lambda each: call.model.calls.pool(task, [each], params, cutting)
        ):
            requests.append(request)
            if (tokens := tokens + len(request.token_ids)) > limits.CALL_TOKENS:
                raise InvalidRequestError(f"the call has more than {limits.CALL_TOKENS} tokens; split it", "input")
        return requests

    requests = await call.prepare(make, fields={"prompt": "input", "max_length": "truncate_prompt_tokens"})
    await call.start(requests).wait()
    return requests


async def _score_pairs(
    call: Call[Any], queries: tuple[str, str | list[str]], documents: tuple[str, str | list[str]]
) -> tuple[list[float], Object]:
    """Each side comes with the name of its field."""
    # A lone query is tokenised again beside each document.
    asked = [queries[1]] if isinstance(queries[1], str) else queries[1]
    repeated = len(asked[0]) * len(documents[1]) if len(asked) == 1 and isinstance(documents[1], list) else 0
    if repeated > call.server.max_body_bytes:
        raise InvalidRequestError(f"{queries[0]} is too long for so many {documents[0]}", queries[0])
    if repeated > limits.SMALL_BODY_BYTES:
        call.lane = "bulk"

    def make() -> list[tuple[PoolingRequest, ...]]:
        left, right = (call.prompts(texts, name) for name, texts in (queries, documents))
        return call.model.calls.score(left, right, _params(call), tokenization(call.body))

    fields = {"data_1": queries[0], "prompt": documents[0], "max_length": "truncate_prompt_tokens"}
    pairs = await call.prepare(make, fields=fields)
    requests = list(dict.fromkeys(request for pair in pairs for request in pair))
    await call.start(requests).wait()
    return [scoring_output(pair).outputs.score for pair in pairs], _usage(requests)


def _params(call: Call[Any], **options: Any) -> PoolingParams:
    return PoolingParams(use_activation=call.body.use_activation, prompt_name=call.body.prompt_name, **options)


def _usage(requests: Sequence[PoolingRequest]) -> Object:
    tokens = sum(len(request.token_ids) for request in requests)
    return {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
