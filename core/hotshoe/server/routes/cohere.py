"""POST /v2/embed, as Cohere has it."""

import base64
from collections.abc import Callable, Collection, Sequence

import numpy as np
from starlette.responses import Response

from hotshoe.engine.pooling.task import PoolingRequest, Vector
from hotshoe.server.http.responses import reply_of_size
from hotshoe.server.routes.context import Context
from hotshoe.server.routes.pooling import numbers_in, words_in
from hotshoe.server.routes.schemas import CohereEmbedBody
from hotshoe.server.serving.calls import PoolingCall

# What sentence-transformers checkpoints call the prompt for each of Cohere's input types.
_PROMPT_NAMES = {
    "search_query": ("query",),
    "search_document": ("document", "passage", "corpus"),
    "classification": ("Classification",),
    "clustering": ("Clustering",),
}
_ENCODINGS: dict[str, Callable[[Vector], object]] = {
    "float": lambda vector: vector.tolist(),
    "base64": lambda vector: base64.b64encode(vector.astype("<f4").tobytes()).decode(),
    "ubinary": lambda vector: np.packbits(vector > 0).tolist(),
    "binary": lambda vector: (np.packbits(vector > 0).astype(int) - 128).tolist(),
}


async def embed(context: Context[CohereEmbedBody]) -> Response:
    """Embed texts, in one or more encodings."""
    body = context.body
    prompt_name = _prompt_name(body.input_type, context.model.prompt_names)
    call = PoolingCall(
        prompts=body.texts,
        pooling={"dimensions": body.output_dimension, "prompt_name": prompt_name},
        tokenization={
            "truncation": body.truncate != "NONE",
            "truncation_side": "left" if body.truncate == "START" else "right",
            "max_length": body.max_tokens,
        },
        field_names={
            "prompt": "texts",
            "dimensions": "output_dimension",
            "max_length": "max_tokens",
            "prompt_name": "input_type",
        },
    )
    requests = await context.model.pool(call, context.caller)
    return _reply(context, requests)


def _prompt_name(input_type: str | None, known: Collection[str]) -> str | None:
    """Cohere's clients must send one of its types, which means nothing to a model with no prompt for it."""
    if input_type not in _PROMPT_NAMES:
        return input_type
    return next((name for name in (input_type, *_PROMPT_NAMES[input_type]) if name in known), None)


def _reply(context: Context[CohereEmbedBody], requests: Sequence[PoolingRequest]) -> Response:
    kinds = set(context.body.embedding_types or ["float"])
    vectors = [request.vector for request in requests]
    reply = {
        "id": f"embd-{context.request_id}",
        "response_type": "embeddings_by_type",
        "embeddings": {kind: map(_ENCODINGS[kind], vectors) for kind in sorted(kinds)},
        "texts": context.body.texts,
        "meta": {
            "api_version": {"version": "2"},
            "billed_units": {"input_tokens": sum(len(request.token_ids) for request in requests)},
        },
    }
    return reply_of_size(numbers_in(requests) + words_in(context.body.texts), reply)
