"""The routes, and the OpenAPI schema that describes them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from fastapi import FastAPI, Request
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp

import hotshoe
from hotshoe.plugin import Task
from hotshoe.server import limits
from hotshoe.server.errors import HttpError
from hotshoe.server.http.body_reader import BodyReader
from hotshoe.server.http.middleware import Exchange, RequestMiddleware, Traffic
from hotshoe.server.http.responses import json_reply
from hotshoe.server.routes import pooling, schemas, tokens
from hotshoe.server.routes.chat import chat_completions
from hotshoe.server.routes.completions import completions
from hotshoe.server.routes.context import Context
from hotshoe.server.routes.encode import EncodeBody, encode
from hotshoe.server.serving.calls import Caller
from hotshoe.server.serving.registry import Models
from hotshoe.server.settings import ServerSettings

_logger = logging.getLogger("hotshoe")
_SCHEMAS = "#/components/schemas/{model}"
_ANY_TASK: tuple[Task, ...] = ("generate", "embed", "classify")


class _Route(NamedTuple):
    paths: tuple[str, ...]
    shape: type[schemas.Body]
    tasks: tuple[Task, ...]
    answer: Callable[[Context[Any]], Awaitable[Response]]


_ROUTES = (
    _Route(("/v1/chat/completions",), schemas.ChatBody, ("generate",), chat_completions),
    _Route(("/v1/completions",), schemas.CompletionBody, ("generate",), completions),
    _Route(("/v1/embeddings",), schemas.EmbeddingBody, ("embed",), pooling.embeddings),
    _Route(("/classify", "/v1/classify"), schemas.ClassifyBody, ("classify",), pooling.classify),
    _Route(("/pooling",), EncodeBody, ("embed", "classify"), encode),
    _Route(("/score", "/v1/score"), schemas.ScoreBody, ("embed", "classify"), pooling.score),
    _Route(("/rerank", "/v1/rerank", "/v2/rerank"), schemas.RerankBody, ("embed", "classify"), pooling.rerank),
    _Route(("/tokenize",), schemas.TokenizeBody, _ANY_TASK, tokens.tokenize),
    _Route(("/detokenize",), schemas.DetokenizeBody, _ANY_TASK, tokens.detokenize),
)


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The routes read their own bodies, to bound them first, so FastAPI has to be told of the shapes."""
        if self.openapi_schema is None:
            _, found = models_json_schema([(route.shape, "validation") for route in _ROUTES], ref_template=_SCHEMAS)
            super().openapi().setdefault("components", {}).setdefault("schemas", {}).update(found["$defs"])
        return super().openapi()


def build_app(settings: ServerSettings, models: Models, traffic: Traffic) -> ASGIApp:
    api = _Api(
        title="Hotshoe",
        version=hotshoe.__version__,
        root_path=settings.root_path,
        docs_url=None,
        redoc_url=None,
        exception_handlers={HTTPException: _no_such_route},
    )
    # As middleware, it sees errors before Starlette's last resort does.
    api.add_middleware(RequestMiddleware, settings=settings, traffic=traffic)
    if settings.allowed_origins:
        api.add_middleware(CORSMiddleware, settings.allowed_origins, allow_methods=["*"], allow_headers=["*"])
    _add_model_routes(api, settings, models)
    _add_operations(api, models, traffic)
    return api


def _add_model_routes(api: FastAPI, settings: ServerSettings, models: Models) -> None:
    reader = BodyReader()

    def endpoint(route: _Route) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            exchange: Exchange = request.scope["hotshoe"]
            arrival = time.monotonic()
            if len(exchange.body) <= limits.SMALL_BODY_BYTES:
                body = reader.read(exchange.body, route.shape)
            else:
                body = await asyncio.to_thread(reader.read, exchange.body, route.shape)
            model = models.choose(body.model, route.tasks)
            context = Context(body, model, Caller(arrival, len(exchange.body), exchange.cleanup), exchange.request_id)
            if settings.enable_log_requests:
                _logger.info("request %a: %.4000a", context.request_id, body.model_dump(exclude_unset=True))
            return await route.answer(context)

        return answer

    for route in _ROUTES:
        content = {"application/json": {"schema": {"$ref": _SCHEMAS.format(model=route.shape.__name__)}}}
        for path in route.paths:
            api.post(
                path,
                name=route.answer.__name__,
                description=route.answer.__doc__,
                openapi_extra={"requestBody": {"required": True, "content": content}},
            )(endpoint(route))


def _add_operations(api: FastAPI, models: Models, traffic: Traffic) -> None:
    def card(name: str) -> dict[str, Any]:
        model = models.by_name[name]
        return {
            "id": name,
            "object": "model",
            "created": models.created,
            "owned_by": "hotshoe",
            "root": model.settings.engine.model,
            "parent": None,
            "max_model_len": model.service.max_model_len if model.service else None,
        }

    @api.get("/v1/models")
    async def list_models() -> Response:
        """List the models. Scripts wait for this to answer, so it does not until they are loaded."""
        if models.loading:
            raise HttpError(503, "the server is still loading")
        return json_reply({"object": "list", "data": [card(name) for name in models.by_name]})

    @api.get("/v1/models/{name:path}")
    async def describe_model(request: Request) -> Response:
        """Describe one model."""
        name = request.path_params["name"]
        return json_reply(card(name if name in models.by_name else models.named(name).name))

    @api.get("/health")
    async def health(request: Request) -> Response:
        """503 once every model has failed, or the one that `?model=` names."""
        name = request.query_params.get("model")
        failures = [each.failure for each in ([models.named(name)] if name else models.all)]
        if all(failures):
            raise HttpError(503, "; ".join(filter(None, failures)))
        return Response()

    @api.get("/ready")
    @api.get("/readyz")
    @api.get("/ping")
    async def ready(request: Request) -> Response:
        """200 while the server is warm, healthy and not draining. `?model=` asks about one model."""
        if traffic.draining:
            raise HttpError(503, "the server is shutting down")
        if name := request.query_params.get("model"):
            models.named(name).serving()
        elif models.loading:
            raise HttpError(503, "the server is still loading")
        return await health(request)

    @api.get("/version")
    async def version() -> Response:
        """Hotshoe's version."""
        return json_reply({"version": hotshoe.__version__})

    @api.get("/metrics")
    async def metrics() -> Response:
        """Prometheus metrics."""
        from hotshoe.server.metrics.prometheus import scrape

        return scrape(models)


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    reply = HttpError(error.status_code, f"there is no route {request.method} {request.scope['path']}").reply()
    reply.headers.update(error.headers or {})
    return reply
