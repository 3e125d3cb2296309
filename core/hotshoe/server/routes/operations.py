"""The routes that describe the server and its health, and the page at `/`."""

from importlib import resources
from typing import Any, get_args

from fastapi import FastAPI, Request
from starlette.responses import Response

import hotshoe
from hotshoe.engine.load import EngineLoad
from hotshoe.plugin import Task
from hotshoe.server.errors import HttpError
from hotshoe.server.http.middleware import Traffic
from hotshoe.server.http.responses import json_reply
from hotshoe.server.serving.registry import Models, ServedModel
from hotshoe.text.chat import read_template

# The page is one file, and talks to this server alone.
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def add_operations(api: FastAPI, models: Models, traffic: Traffic) -> None:
    def card(name: str) -> dict[str, Any]:
        model = models.named(name)
        adapter = model.adapters.get(name)
        return {
            "id": name,
            "object": "model",
            "created": models.created,
            "owned_by": "hotshoe",
            "root": adapter.path if adapter else model.settings.engine.model,
            "parent": model.name if adapter else None,
            "max_model_len": model.service.max_model_len if model.service else None,
        }

    @api.get("/v1/models")
    async def list_models() -> Response:
        """List the models. Scripts wait for this to answer, so it does not until they are loaded."""
        if models.loading:
            raise HttpError(503, "the server is still loading")
        return json_reply({"object": "list", "data": [card(name) for name in (*models.by_name, *models.by_adapter)]})

    @api.get("/v1/models/{name:path}")
    async def describe_model(request: Request) -> Response:
        """Describe one model."""
        name = request.path_params["name"]
        return json_reply(card(name if models.find(name) else models.named(name).name))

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

    @api.get("/load")
    async def load() -> Response:
        """What each model is, where it runs, and how busy it is."""
        described = [_load_of(model) for model in models.all]
        return json_reply({"server_load": traffic.calls - 1, "models": described})  # less this call

    @api.get("/tokenizer_info")
    async def tokenizer_info(request: Request) -> Response:
        """The tokenizer's class, special tokens and chat template. `?model=` chooses among several models."""
        model = models.choose(request.query_params.get("model"), get_args(Task))
        tokenizer = model.tokenizer.transformers
        info = {
            "tokenizer_class": type(tokenizer).__name__,
            "vocab_size": len(tokenizer),
            "model_max_length": model.max_model_len,
            "chat_template": read_template(model.settings.engine.chat_template) or tokenizer.chat_template,
        }
        for name in ("bos_token", "eos_token", "pad_token", "unk_token"):
            info[name] = getattr(tokenizer, name)
        return json_reply(info)

    page = resources.files("hotshoe.server").joinpath("page.html").read_bytes()

    @api.get("/", include_in_schema=False)
    async def index() -> Response:
        return Response(page, media_type="text/html", headers={"Content-Security-Policy": _PAGE_POLICY})


def _load_of(model: ServedModel) -> dict[str, Any]:
    service = model.service
    state = "ready" if service else "loading"
    loads = service.engine.loads() if service else [EngineLoad()]
    return {
        "id": model.name,
        "state": "failed" if model.failure else state,
        "error": model.failure,
        "task": service and service.task,
        "device": service and service.device,
        "max_model_len": service and service.max_model_len,
        "takes_images": service is not None and service.takes_images,
        "running": sum(load.running for load in loads),
        "waiting": sum(load.waiting for load in loads),
        "kv_cache_usage": sum(load.cache_usage for load in loads) / len(loads),
        "prompt_tokens": model.statistics.prompt_tokens,
        "generation_tokens": model.statistics.generation_tokens,
    }
