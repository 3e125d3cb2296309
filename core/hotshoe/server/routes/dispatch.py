"""Reads a request's body, finds its model, and hands both to a route."""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence

from fastapi import Request
from starlette.responses import Response

from hotshoe.server.http.body_reader import BodyReader, parse_body
from hotshoe.server.http.middleware import Exchange
from hotshoe.server.routes.context import Context, off_the_loop_if_large
from hotshoe.server.routes.schemas import Body, Object
from hotshoe.server.routes.table import Route
from hotshoe.server.serving import costs
from hotshoe.server.serving.calls import Caller
from hotshoe.server.serving.memory_budget import MemoryBudget, default_budget
from hotshoe.server.serving.registry import Models
from hotshoe.server.serving.response_store import ResponseStore
from hotshoe.server.settings import ServerSettings

_logger = logging.getLogger("hotshoe")


class Dispatcher:
    """Makes the endpoints of the routes that call a model."""

    def __init__(self, settings: ServerSettings, models: Models, store: ResponseStore) -> None:
        self._settings = settings
        self._models = models
        self._store = store
        self._reader = BodyReader()
        self._memory = MemoryBudget(settings.max_request_memory or default_budget())

    def endpoint(self, routes: Sequence[Route]) -> Callable[[Request], Awaitable[Response]]:
        """`routes` are those that share one path."""

        async def answer(request: Request) -> Response:
            return await self._answer(request.scope["hotshoe"], routes)

        return answer

    async def _answer(self, exchange: Exchange, routes: Sequence[Route]) -> Response:
        memory = self._memory.open()
        exchange.cleanup.callback(memory.release)
        caller = Caller(time.monotonic(), len(exchange.body), exchange.cleanup, memory=memory)
        caller.body_cost = await off_the_loop_if_large(caller, costs.of_body, exchange.body)
        await caller.reserve(0)
        route, body = await off_the_loop_if_large(caller, self._read, exchange.body, routes)
        caller.priority = body.priority
        caller.cache_salt = body.cache_salt
        model = self._models.choose(body.model, route.tasks)
        context = Context(body, model, caller, exchange.request_id, self._store)
        if body.model and (adapter := self._models.named(body.model).adapters.get(body.model)):
            caller.adapter = adapter.weights
            context.model_name = body.model
        if self._settings.enable_log_requests:
            await off_the_loop_if_large(caller, _log, context.request_id, body)
        return await route.answer(context)

    def _read(self, raw: bytearray, routes: Sequence[Route]) -> tuple[Route, Body]:
        document = parse_body(raw, [route.shape for route in routes])
        route = routes[0]
        if len(routes) > 1:
            # The first of equals wins, so a body that suits none gets the usual route's complaint.
            route = max(routes, key=lambda each: (self._has_model(each, document), _has_fields(each, document)))
        return route, self._reader.validate(document, route.shape)

    def _has_model(self, route: Route, document: Object) -> bool:
        name = document.get("model")
        named = self._models.find(name) if isinstance(name, str) else None
        candidates = [named] if named else self._models.all
        return any(model.service and model.service.task in route.tasks for model in candidates)


def _log(request_id: str, body: Body) -> None:
    _logger.info("request %a: %.4000a", request_id, body.model_dump(exclude_unset=True))


def _has_fields(route: Route, document: Object) -> bool:
    return all(name in document for name, field in route.shape.model_fields.items() if field.is_required())
