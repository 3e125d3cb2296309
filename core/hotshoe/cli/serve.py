"""`hotshoe serve`: its flags, its config file and its environment."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from hotshoe._types.errors import ConfigurationError
from hotshoe.cli import config_file, options, vllm_flags
from hotshoe.cli.flags import Flag, flags_of, with_flags
from hotshoe.server.settings import ModelSettings, ServerSettings

_logger = logging.getLogger("hotshoe")

_SERVER_FLAGS = {
    **flags_of(ServerSettings),
    "disable_log_requests": Flag(bool, "The default, in its older spelling."),
}
_SERVING_FLAGS = flags_of(ModelSettings)
_ENGINE_FLAGS = {
    "model": Flag(str, "MODEL, as a flag."),
    **options.TASK_FLAGS,
    **options.ENGINE_FLAGS,
    **options.GENERATION_FLAGS,
    **options.POOLING_FLAGS,
    "seed": Flag(int, "Seeds the requests that bring no seed. Default: a new one at each start."),
}
MODEL_FLAGS = _SERVING_FLAGS | _ENGINE_FLAGS
_FLAGS = _SERVER_FLAGS | MODEL_FLAGS
_KEY_VARIABLES = ("HOTSHOE_API_KEY", "VLLM_API_KEY")


class ServeCommand(typer.core.TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, vllm_flags.translate(args, _FLAGS))


@with_flags(given=_FLAGS)
def serve(
    name: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="A model on the hub, or a folder.")] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="YAML with flags as keys; `models:` lists several.")
    ] = None,
    *,
    given: dict[str, Any],
) -> None:
    """Serve one or more models over OpenAI's HTTP API."""
    _logger.setLevel(logging.INFO)
    if name is not None and given.setdefault("model", name) != name:
        raise ConfigurationError(f"both {name!r} and --model {given['model']!r} were given; use --config for several")
    server, models = _read_settings(given, config)
    vllm_flags.warn_of_variables()
    from hotshoe.server.main import serve

    serve(server, models)


def _read_settings(given: Mapping[str, Any], config: Path | None) -> tuple[ServerSettings, list[ModelSettings]]:
    """A model's own entry wins over the command line, and that over the top of the file."""
    shared, entries = config_file.read(config, _FLAGS, _SERVER_FLAGS) if config else ({}, [])
    shared |= given
    if entries and (single := [name for name in ("model", "served_model_name", "lora_modules") if shared.get(name)]):
        raise ConfigurationError(f"{config} has a list of models, so {single[0]} belongs in each of its entries")
    if not entries and "model" not in shared:
        raise ConfigurationError("give a MODEL, or a --config file that names one")

    server = _subset(shared, _SERVER_FLAGS)
    if server.pop("disable_log_requests", False):
        server["enable_log_requests"] = False
    if keys := [os.environ[name] for name in _KEY_VARIABLES if name in os.environ]:
        server.setdefault("api_key", keys[:1])
    if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true"):
        server.setdefault("allow_runtime_lora_updating", True)
    models = [shared | entry for entry in entries] or [shared]
    return ServerSettings(**server), [model_settings(values) for values in models]


def model_settings(values: Mapping[str, Any]) -> ModelSettings:
    engine = _subset(values, _ENGINE_FLAGS)
    model = engine.pop("model")
    return ModelSettings(engine=options.engine_args(model, engine), **_subset(values, _SERVING_FLAGS))


def _subset(values: Mapping[str, Any], flags: Mapping[str, Flag]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in flags}
