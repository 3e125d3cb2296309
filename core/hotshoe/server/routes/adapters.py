"""Loading and unloading LoRA adapters while the server runs."""

import asyncio
import logging
from typing import Annotated

from fastapi import FastAPI, Request
from pydantic import Field
from starlette.responses import PlainTextResponse, Response

from hotshoe._types.errors import ModelLoadError
from hotshoe.server.errors import HttpError
from hotshoe.server.http.body_reader import BodyReader, parse_body
from hotshoe.server.routes.schemas import Body, BodyT, Whole
from hotshoe.server.serving.registry import Models
from hotshoe.server.settings import ServerSettings

_logger = logging.getLogger("hotshoe")
_MOST_BODY_BYTES = 1 << 16

_Name = Annotated[str, Field(min_length=1, max_length=200)]


class LoadAdapterBody(Body):
    lora_name: _Name
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    base_model_name: str | None = None
    load_inplace: bool = False


class UnloadAdapterBody(Body):
    lora_name: _Name
    lora_int_id: Whole | None = None


def add_adapter_routes(api: FastAPI, settings: ServerSettings, models: Models) -> None:
    reader = BodyReader()
    one_at_a_time = asyncio.Lock()

    def read(request: Request, shape: type[BodyT]) -> BodyT:
        if not settings.allow_runtime_lora_updating:
            raise HttpError(403, "adapters cannot be changed; start the server with --allow-runtime-lora-updating")
        raw = request.scope["hotshoe"].body
        if len(raw) > _MOST_BODY_BYTES:
            raise HttpError(413, f"this route takes a body of at most {_MOST_BODY_BYTES} bytes")
        return reader.validate(parse_body(raw, [shape]), shape)

    @api.post("/v1/load_lora_adapter")
    async def load_lora_adapter(request: Request) -> Response:
        """Serve the adapter in `lora_path` as the model `lora_name`. With `load_inplace` it may replace one."""
        body = read(request, LoadAdapterBody)
        name = body.lora_name
        async with one_at_a_time:
            model = models.base_for(name, body.base_model_name or body.model, replaces=body.load_inplace)
            try:
                adapter = await asyncio.to_thread(model.serving().read_adapter, body.lora_path)
            except ModelLoadError as error:
                raise HttpError(400, str(error), "lora_path") from None
            model.add_adapter(name, body.lora_path, adapter)
        _logger.info("loaded the adapter %a from %a", name, body.lora_path)
        return PlainTextResponse(f"Success: the adapter {name!r} is loaded.")

    @api.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(request: Request) -> Response:
        """Stop serving the adapter `lora_name`. Calls that are under way finish with it."""
        name = read(request, UnloadAdapterBody).lora_name
        async with one_at_a_time:
            model = models.by_adapter.get(name)
            if model is None:
                raise HttpError(404, f"no adapter is named {name!r}", "lora_name")
            model.serving()
            model.remove_adapter(name)
        _logger.info("unloaded the adapter %a", name)
        return PlainTextResponse(f"Success: the adapter {name!r} is unloaded.")
