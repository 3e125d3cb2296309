"""`hotshoe serve`: its flags, its config file and its environment."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from hotshoe._types.errors import ConfigurationError
from hotshoe.cli import config_file, options, vllm_flags
from hotshoe.cli.options import Flag
from hotshoe.server.settings import ModelSettings, ServerSettings

_logger = logging.getLogger("hotshoe")

_SERVER_FLAGS = {
    "host": Flag(str, "The address to listen on. Default: 127.0.0.1, or every interface in Kubernetes."),
    "port": Flag(int, "Default: 8000."),
    "uds": Flag(str, "Listen on this Unix socket instead."),
    "api_key": Flag(list[str], "Require one of these bearer tokens. Default: HOTSHOE_API_KEY."),
    "root_path": Flag(str, "The prefix under which a proxy mounts the server."),
    "allowed_origins": Flag(list[str], "Let web pages from these origins call the server. Default: none."),
    "ssl_certfile": Flag(str, "Serve HTTPS with this certificate."),
    "ssl_keyfile": Flag(str, "The certificate's key."),
    "shutdown_timeout": Flag(float, "Seconds that running requests get after SIGTERM. Default: 25."),
    "max_body_bytes": options.size_flag("The largest request. Default: 32MiB."),
    "allowed_media_domains": Flag(list[str], "Fetch images from these hosts. Default: none."),
    "enable_request_id_headers": Flag(bool, "Put X-Request-Id on every reply."),
    "enable_log_requests": Flag(bool, "Log each request's body, prompts included."),
    "disable_log_requests": Flag(bool, "The default, in its older spelling."),
    "disable_log_stats": Flag(bool, "Do not log the throughput every 10 s."),
    "disable_uvicorn_access_log": Flag(bool, "Do not log a line for each request."),
    "uvicorn_log_level": Flag(str, "Default: info."),
}
_MODEL_FLAGS = {
    "served_model_name": Flag(list[str], "The names that the model answers to. Default: MODEL."),
    "max_num_queued_reqs": options.size_flag("Answer 503 past this many sequences under way. Default: 4096."),
    "max_num_queued_tokens": options.size_flag("Answer 503 past this many prompt tokens waiting. Default: 4M."),
    "max_buffered_tokens": options.size_flag("End a stream that falls this far behind. Default: 64K."),
    "override_generation_config": options.object_flag("Sampling defaults that replace the model's."),
    "default_chat_template_kwargs": options.object_flag("Variables for the chat template."),
    "trust_request_chat_template": Flag(bool, "Let a request bring its own chat template."),
    "enable_auto_tool_choice": Flag(bool, "Let the model choose to call tools. Default: if its style is known."),
    "tool_call_parser": Flag(str, "hermes or llama3_json. Default: as the chat template shows."),
    "enable_prompt_tokens_details": Flag(bool, "Report cached tokens in usage."),
}
_ENGINE_FLAGS = {
    "model": Flag(str, "MODEL, as a flag."),
    **options.TASK_FLAGS,
    **options.ENGINE_FLAGS,
    **options.GENERATION_FLAGS,
    **options.POOLING_FLAGS,
    "seed": Flag(int, "Seeds the requests that bring no seed. Default: a new one at each start."),
}
_FLAGS = _SERVER_FLAGS | _MODEL_FLAGS | _ENGINE_FLAGS
_KEY_VARIABLES = ("HOTSHOE_API_KEY", "VLLM_API_KEY")


class ServeCommand(typer.core.TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, vllm_flags.translate(args, _FLAGS))


@options.with_flags(given=_FLAGS)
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
    if entries and (single := [name for name in ("model", "served_model_name") if name in shared]):
        raise ConfigurationError(f"{config} has a list of models, so {single[0]} belongs in each of its entries")
    if not entries and "model" not in shared:
        raise ConfigurationError("give a MODEL, or a --config file that names one")

    server = _subset(shared, _SERVER_FLAGS)
    if server.pop("disable_log_requests", False):
        server["enable_log_requests"] = False
    if keys := [os.environ[name] for name in _KEY_VARIABLES if name in os.environ]:
        server.setdefault("api_key", keys[:1])
    return ServerSettings(**server), [_model_settings(shared | entry) for entry in entries or [{}]]


def _model_settings(values: Mapping[str, Any]) -> ModelSettings:
    engine = _subset(values, _ENGINE_FLAGS)
    return ModelSettings(engine=options.engine_args(engine.pop("model"), engine), **_subset(values, _MODEL_FLAGS))


def _subset(values: Mapping[str, Any], flags: Mapping[str, Flag]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in flags}
