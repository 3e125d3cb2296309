"""POST /v1/responses, and GET and DELETE /v1/responses/ID."""

import asyncio

from fastapi import FastAPI, Request
from starlette.responses import Response

from hotshoe.server.errors import HttpError
from hotshoe.server.http.responses import json_reply
from hotshoe.server.routes.context import Context, off_the_loop_if_large
from hotshoe.server.routes.responses.reply import ResponseReply
from hotshoe.server.routes.responses.request import NOT_STORED, call_of, input_items
from hotshoe.server.routes.responses.schemas import ResponsesBody
from hotshoe.server.serving import costs
from hotshoe.server.serving.response_store import ResponseStore

__all__ = ["ResponsesBody", "add_store_routes", "create_response"]


async def create_response(context: Context[ResponsesBody]) -> Response:
    """Reply to a text or to a list of items, in the shape of OpenAI's Responses."""
    caller = context.caller
    # A small body may continue a long conversation, which then counts as if it had come in the body.
    stored = context.store.json_of(context.body.previous_response_id)
    caller.body_bytes += len(stored)
    caller.body_cost += await off_the_loop_if_large(caller, costs.of_body, stored)
    await caller.reserve(0)
    items = await asyncio.to_thread(input_items, context.body, context.store)
    call = await off_the_loop_if_large(caller, call_of, context.body, items)
    generation = await context.model.generate(call, caller)
    return await ResponseReply(context, generation, items).send(stream=bool(context.body.stream))


def add_store_routes(api: FastAPI, store: ResponseStore) -> None:
    @api.get("/v1/responses/{response_id}")
    async def retrieve_response(request: Request) -> Response:
        """Return a response that is still stored."""
        stored = await asyncio.to_thread(store.get, request.path_params["response_id"])
        if stored is None:
            raise HttpError(404, NOT_STORED)
        return json_reply(stored.response)

    @api.delete("/v1/responses/{response_id}")
    async def delete_response(request: Request) -> Response:
        """Forget a response."""
        response_id = request.path_params["response_id"]
        if not store.delete(response_id):
            raise HttpError(404, NOT_STORED)
        return json_reply({"id": response_id, "object": "response", "deleted": True})
