"""What a route works with: one checked request, and the model that it is for."""

import asyncio
import time
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

from hotshoe.server.routes.schemas import BodyT, Object
from hotshoe.server.serving.calls import Caller
from hotshoe.server.serving.response_store import ResponseStore
from hotshoe.server.serving.service import ModelService

# Writing out more numbers than this would hold up other clients' streams.
_MOST_NUMBERS_INLINE = 4096

Arguments = ParamSpec("Arguments")
ResultT = TypeVar("ResultT")


class Context(Generic[BodyT]):
    """The argument of every route that calls a model."""

    def __init__(self, body: BodyT, model: ModelService, caller: Caller, request_id: str, store: ResponseStore) -> None:
        self.body = body
        self.model = model
        self.caller = caller
        self.request_id = body.request_id or request_id
        self.store = store

    def heading(self, id_prefix: str, kind: str) -> Object:
        """Return the fields that each of OpenAI's replies starts with."""
        return {
            "id": f"{id_prefix}-{self.request_id}",
            "object": kind,
            "created": int(time.time()),
            "model": self.model.name,
        }


async def off_the_loop_if_large(
    numbers: int, write: Callable[Arguments, ResultT], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> ResultT:
    """Call `write`, on another thread if it has many numbers to write out."""
    if numbers <= _MOST_NUMBERS_INLINE:
        return write(*args, **kwargs)
    return await asyncio.to_thread(write, *args, **kwargs)
