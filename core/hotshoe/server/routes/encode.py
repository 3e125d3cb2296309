"""POST /pooling: whatever numbers a pooling model gives, such as a label's probability for every token."""

from collections.abc import Sequence
from typing import Literal

from starlette.responses import Response

from hotshoe.engine.pooling.task import PoolingRequest
from hotshoe.server.http.responses import json_reply
from hotshoe.server.routes.context import Context, off_the_loop_if_large
from hotshoe.server.routes.pooling import encoded, pooling_call, usage
from hotshoe.server.routes.schemas import EmbeddingBody


class EncodeBody(EmbeddingBody):
    task: Literal["embed", "classify", "token_classify"] | None = None


async def encode(context: Context[EncodeBody]) -> Response:
    """Give each input its embedding, its labels' probabilities, or those of each of its tokens."""
    call = pooling_call(context.body, context.body.task)
    call.pooling["dimensions"] = context.body.dimensions
    requests = await context.model.pool(call, context.caller)
    return await off_the_loop_if_large(sum(request.vector.size for request in requests), _reply, context, requests)


def _reply(context: Context[EncodeBody], requests: Sequence[PoolingRequest]) -> Response:
    data = [
        {"index": index, "object": "pooling", "data": encoded(request.vector, context.body)}
        for index, request in enumerate(requests)
    ]
    return json_reply({**context.heading("pool", "list"), "data": data, "usage": usage(requests)})
