"""POST /pooling: whatever numbers a pooling model gives, such as a label's probability for every token."""

from typing import Literal

from starlette.responses import Response

from hotshoe.server.http.responses import reply_of_size
from hotshoe.server.routes.context import Context
from hotshoe.server.routes.pooling import encoded, numbers_in, pooling_call, usage
from hotshoe.server.routes.schemas import EmbeddingBody


class EncodeBody(EmbeddingBody):
    task: Literal["embed", "classify", "token_classify"] | None = None


async def encode(context: Context[EncodeBody]) -> Response:
    """Give each input its embedding, its labels' probabilities, or those of each of its tokens."""
    call = pooling_call(context.body, context.body.task)
    call.pooling["dimensions"] = context.body.dimensions
    requests = await context.model.pool(call, context.caller)
    data = (
        {"index": index, "object": "pooling", "data": encoded(request.vector, context.body)}
        for index, request in enumerate(requests)
    )
    reply = {**context.heading("pool", "list"), "data": data, "usage": usage(requests)}
    return reply_of_size(numbers_in(requests), reply)
