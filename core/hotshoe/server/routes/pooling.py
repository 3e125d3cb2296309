"""POST /v1/embeddings, /classify, /score and /rerank."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
from starlette.responses import Response

from hotshoe._types.errors import InvalidRequestError
from hotshoe.engine.pooling.task import PoolingRequest, Vector
from hotshoe.server.http.responses import reply_of_size
from hotshoe.server.routes import fields
from hotshoe.server.routes.context import Context, off_the_loop_if_large
from hotshoe.server.routes.schemas import (
    ChatEmbeddingBody,
    ClassifyBody,
    EmbeddingBody,
    Object,
    PairsBody,
    PoolingBody,
    RerankBody,
    ScoreBody,
    VectorBody,
)
from hotshoe.server.serving.calls import Conversation, PoolingCall, Prompt, ScoringCall

_PACKED_NUMBERS_PER_NUMBER = 16  # in the time that they take to write
_CHARACTERS_PER_NUMBER = 32
_SCORE_FIELDS = (("text_1", "text_2"), ("data_1", "data_2"), ("queries", "documents"), ("queries", "items"))


async def embeddings(context: Context[EmbeddingBody | ChatEmbeddingBody]) -> Response:
    """Embed one or more inputs, or a conversation in `messages`."""
    call = await off_the_loop_if_large(context.caller, pooling_call, context.body, "embed")
    call.pooling["dimensions"] = context.body.dimensions
    requests = await context.model.pool(call, context.caller)
    data = (
        {"index": index, "object": "embedding", "embedding": encoded(request.vector, context.body)}
        for index, request in enumerate(requests)
    )
    numbers = numbers_in(requests)
    if context.body.encoding_format == "base64":
        numbers //= _PACKED_NUMBERS_PER_NUMBER
    return reply_of_size(numbers, {**context.heading("embd", "list"), "data": data, "usage": usage(requests)})


async def classify(context: Context[ClassifyBody]) -> Response:
    """Give each input a probability for every label."""
    requests = await context.model.pool(pooling_call(context.body, "classify"), context.caller)
    return _classify_reply(context, requests)


async def score(context: Context[ScoreBody]) -> Response:
    """Score one query against each document, or pair by pair."""
    body = context.body
    given = {name for pair in _SCORE_FIELDS for name in pair if getattr(body, name) is not None}
    names = next((pair for pair in _SCORE_FIELDS if given == set(pair)), None)
    if names is None:
        forms = ", ".join(" and ".join(pair) for pair in _SCORE_FIELDS)
        raise InvalidRequestError(f"give exactly one of these pairs of fields: {forms}", min(given, default="text_1"))
    queries, documents = (_listed(getattr(body, name)) for name in names)
    scores, requests = await context.model.score(_scoring_call(body, queries, documents, names), context.caller)
    data = [{"index": index, "object": "score", "score": each} for index, each in enumerate(scores)]
    return reply_of_size(len(data), {**context.heading("score", "list"), "data": data, "usage": usage(requests)})


async def rerank(context: Context[RerankBody]) -> Response:
    """Order documents by their relevance to a query, the best first."""
    body = context.body
    texts = [each if isinstance(each, str) else each.text for each in _listed(body.documents)]
    call = _scoring_call(body, [body.query], texts, ("query", "documents"))
    scores, requests = await context.model.score(call, context.caller)
    best_first = sorted(range(len(texts)), key=lambda index: -scores[index])
    results = []
    for index in best_first[: body.top_n or None]:
        result: Object = {"index": index, "relevance_score": scores[index]}
        if body.return_documents is not False:
            result["document"] = {"text": texts[index]}
        results.append(result)
    reply = {**context.heading("rerank", "list"), "results": iter(results), "usage": usage(requests)}
    return reply_of_size(words_in(texts), reply)


def pooling_call(body: EmbeddingBody | ChatEmbeddingBody | ClassifyBody, task: str | None) -> PoolingCall:
    prompts: Conversation | list[Prompt]
    if isinstance(body, ChatEmbeddingBody):
        prompts = fields.conversation_of(body, body.messages)
        prompts.add_generation_prompt = bool(body.add_generation_prompt)
        prompt_field = "messages"
    else:
        prompts = fields.prompts_of(body.input)
        prompt_field = "input"
    return PoolingCall(
        prompts=prompts,
        task=task,
        pooling=_pooling_of(body),
        tokenization=fields.tokenization_of(body),
        field_names={"prompt": prompt_field, "pooling_task": "task", "max_length": "truncate_prompt_tokens"},
    )


def _scoring_call(body: PairsBody, queries: list[str], documents: list[str], names: tuple[str, str]) -> ScoringCall:
    return ScoringCall(
        queries=queries,
        documents=documents,
        max_tokens_per_query=body.max_tokens_per_query,
        max_tokens_per_document=body.max_tokens_per_doc,
        pooling=_pooling_of(body),
        tokenization=fields.tokenization_of(body),
        field_names={"data_1": names[0], "prompt": names[1], "max_length": "truncate_prompt_tokens"},
    )


def _pooling_of(body: PoolingBody) -> Object:
    return {"use_activation": body.use_activation, "prompt_name": body.prompt_name}


def _listed(given: str | list[Any]) -> list[Any]:
    return [given] if isinstance(given, str) else given


def encoded(vector: Vector, body: VectorBody) -> object:
    if body.encoding_format != "base64":
        return vector.tolist()
    packed_type = np.dtype(body.embed_dtype or "float32").newbyteorder(body.endianness or "little")
    return base64.b64encode(vector.astype(packed_type).tobytes()).decode()


def _classify_reply(context: Context[ClassifyBody], requests: Sequence[PoolingRequest]) -> Response:
    labels = context.model.labels
    data = (
        {
            "index": index,
            "label": labels[int(request.vector.argmax())],
            "probs": request.vector.tolist(),
            "num_classes": len(labels),
        }
        for index, request in enumerate(requests)
    )
    reply = {**context.heading("classify", "list"), "data": data, "usage": usage(requests)}
    return reply_of_size(numbers_in(requests), reply)


def numbers_in(requests: Sequence[PoolingRequest]) -> int:
    return sum(request.vector.size for request in requests)


def words_in(texts: Sequence[str]) -> int:
    return sum(map(len, texts)) // _CHARACTERS_PER_NUMBER


def usage(requests: Sequence[PoolingRequest]) -> Object:
    tokens = sum(len(request.token_ids) for request in requests)
    return {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
