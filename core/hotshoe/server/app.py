"""Puts the routes behind their middleware, and describes them in an OpenAPI schema."""

import difflib
from typing import Any

from fastapi import FastAPI, Request
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp

import hotshoe
from hotshoe.server.errors import HttpError
from hotshoe.server.http.middleware import RequestMiddleware, Traffic, route_path
from hotshoe.server.routes.adapters import add_adapter_routes
from hotshoe.server.routes.dispatch import Dispatcher
from hotshoe.server.routes.operations import add_operations
from hotshoe.server.routes.responses import add_store_routes
from hotshoe.server.routes.table import ROUTES, routes_by_path
from hotshoe.server.serving.registry import Models
from hotshoe.server.serving.response_store import ResponseStore
from hotshoe.server.settings import ServerSettings

_SCHEMAS = "#/components/schemas/{model}"
_LONGEST_PATH_COMPARED = 200


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The routes read their own bodies, to bound them first, so FastAPI has to be told of the shapes."""
        if self.openapi_schema is None:
            _, found = models_json_schema([(route.shape, "validation") for route in ROUTES], ref_template=_SCHEMAS)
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
    store = ResponseStore()
    _add_model_routes(api, Dispatcher(settings, models, store))
    add_store_routes(api, store)
    add_adapter_routes(api, settings, models)
    add_operations(api, models, traffic)
    return api


def _add_model_routes(api: FastAPI, dispatcher: Dispatcher) -> None:
    for path, routes in routes_by_path().items():
        usual = routes[0]
        content = {"application/json": {"schema": {"$ref": _SCHEMAS.format(model=usual.shape.__name__)}}}
        api.post(
            path,
            name=usual.answer.__name__,
            description=usual.answer.__doc__,
            openapi_extra={"requestBody": {"required": True, "content": content}},
        )(dispatcher.endpoint(routes))


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    path = route_path(request.scope)
    methods = {route.path: min(route.methods) for route in request.app.routes}
    (nearest,) = difflib.get_close_matches(path[:_LONGEST_PATH_COMPARED], methods, n=1, cutoff=0)
    reason = f"there is no route {request.method} {request.scope['path']}; the nearest is {methods[nearest]} {nearest}"
    reply = HttpError(error.status_code, reason).reply(path)
    reply.headers.update(error.headers or {})
    return reply
