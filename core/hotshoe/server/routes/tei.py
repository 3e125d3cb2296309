"""POST /embed and /rerank, as text-embeddings-inference has them."""

import numpy as np
from starlette.responses import Response

from hotshoe._util.arithmetic import sigmoid
from hotshoe.server.http.responses import reply_of_size
from hotshoe.server.routes import fields
from hotshoe.server.routes.context import Context
from hotshoe.server.routes.pooling import numbers_in, words_in
from hotshoe.server.routes.schemas import Object, TeiBody, TeiEmbedBody, TeiRerankBody
from hotshoe.server.serving.calls import PoolingCall, ScoringCall


async def embed(context: Context[TeiEmbedBody]) -> Response:
    """Embed one or more inputs, as a bare list of vectors of unit length."""
    body = context.body
    call = PoolingCall(
        prompts=fields.prompts_of(body.inputs),
        pooling={
            "use_activation": body.normalize is not False,
            "prompt_name": body.prompt_name,
            "dimensions": body.dimensions,
        },
        tokenization=_tokenization_of(body),
        field_names={"prompt": "inputs"},
    )
    requests = await context.model.pool(call, context.caller)
    return reply_of_size(numbers_in(requests), (request.vector.tolist() for request in requests))


async def rerank(context: Context[TeiRerankBody]) -> Response:
    """Order texts by their relevance to a query. A cross-encoder's scores go through a sigmoid, whatever it says."""
    body = context.body
    call = ScoringCall(
        queries=[body.query],
        documents=body.texts,
        pooling={"use_activation": False},
        tokenization=_tokenization_of(body),
        field_names={"data_1": "query", "prompt": "texts"},
    )
    raw_scores, _ = await context.model.score(call, context.caller)
    scores = raw_scores
    if context.model.task == "classify" and not body.raw_scores:
        scores = sigmoid(np.array(raw_scores)).tolist()
    results = []
    for index in sorted(range(len(scores)), key=lambda index: -raw_scores[index]):
        result: Object = {"index": index, "score": scores[index]}
        if body.return_text:
            result["text"] = body.texts[index]
        results.append(result)
    return reply_of_size(words_in(body.texts), iter(results))


def _tokenization_of(body: TeiBody) -> Object:
    side = body.truncation_direction and body.truncation_direction.lower()
    return {"truncation": body.truncate, "truncation_side": side}
