"""What a route works with: one checked request, and the model that it is for."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Generic, ParamSpec, TypeVar

from hotshoe.server import limits
from hotshoe.server.routes.schemas import BodyT, Object
from hotshoe.server.serving.calls import Caller
from hotshoe.server.serving.response_store import ResponseStore
from hotshoe.server.serving.service import ModelService
from hotshoe.server.serving.thread_pools import run_to_its_end

# They hold the GIL for most of their work, so more would only take more of it from the event loop.
_BODY_THREADS = ThreadPoolExecutor(2, "hotshoe-body")

Arguments = ParamSpec("Arguments")
ResultT = TypeVar("ResultT")


class Context(Generic[BodyT]):
    """The argument of every route that calls a model."""

    def __init__(self, body: BodyT, model: ModelService, caller: Caller, request_id: str, store: ResponseStore) -> None:
        self.body = body
        self.model = model
        self.model_name = model.name
        """What the reply calls it: an adapter's name, if the request gave one."""
        self.caller = caller
        self.request_id = body.request_id or request_id
        self.store = store

    def heading(self, id_prefix: str, kind: str) -> Object:
        """Return the fields that each of OpenAI's replies starts with."""
        return {
            "id": f"{id_prefix}-{self.request_id}",
            "object": kind,
            "created": int(time.time()),
            "model": self.model_name,
        }


async def off_the_loop_if_large(
    caller: Caller, work: Callable[Arguments, ResultT], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> ResultT:
    """Do work whose time grows with the body, on another thread if that is large."""
    if caller.body_bytes <= limits.SMALL_BODY_BYTES:
        return work(*args, **kwargs)
    return await run_to_its_end(_BODY_THREADS, caller, partial(work, *args, **kwargs))
