"""The server's settings. Each option is the `serve` flag of the same name; docs/serving.md describes them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotshoe._types import vllm_compat
from hotshoe._types.engine_args import EngineArgs, configuration_error
from hotshoe._types.errors import ConfigurationError, InvalidRequestError
from hotshoe._types.options import (
    Choice,
    Integer,
    JsonObject,
    Real,
    Size,
    Strings,
    Switch,
    Text,
    TextOrPath,
    check_options,
    option,
    options_of,
)
from hotshoe._types.params import SamplingParams
from hotshoe._util.validation import Fields
from hotshoe.text.call_formats import FORMATS

_LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")


def _check_certificate(certificate: str, key: str | None) -> None:
    import ssl

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise ConfigurationError(f"ssl_certfile and ssl_keyfile are not a certificate and its key: {error}") from None


@dataclass(kw_only=True)
class ServerSettings:
    """The settings of the whole server."""

    host: str | None = option(
        None, Text(), "The address to listen on. Default: 127.0.0.1, or every interface in Kubernetes."
    )
    port: int = option(8000, Integer(0, 65535), "The port to listen on.")
    uds: str | None = option(None, TextOrPath(), "Listen on this Unix socket instead.")
    api_key: Sequence[str] = option((), Strings(), "Require one of these bearer tokens. Default: HOTSHOE_API_KEY.")
    root_path: str = option("", Text(), "The prefix under which a proxy mounts the server.")
    allowed_origins: Sequence[str] = option(
        (), Strings(), "Let web pages from these origins call the server. Default: none."
    )
    ssl_certfile: str | None = option(None, TextOrPath(), "Serve HTTPS with this certificate.")
    ssl_keyfile: str | None = option(None, TextOrPath(), "The certificate's key.")
    shutdown_timeout: float = option(25, Real(0, 1e6), "Seconds that running requests get after SIGTERM.")
    max_body_bytes: int = option(32 << 20, Size(1), "The largest request.")
    max_request_memory: int | None = option(
        None, Size(1), "What all requests together may take of the host's memory. Default: an eighth of it."
    )
    allowed_media_domains: Sequence[str] = option((), Strings(), "Fetch images from these hosts. Default: none.")
    allow_runtime_lora_updating: bool = option(
        False, Switch(), "Let clients load LoRA adapters from this host's folders and the hub, and unload them."
    )
    enable_request_id_headers: bool = option(False, Switch(), "Put X-Request-Id on every reply.")
    enable_log_requests: bool = option(False, Switch(), "Log each request's body, prompts included.")
    disable_log_stats: bool = option(False, Switch(), "Do not log the throughput every 10 s.")
    disable_uvicorn_access_log: bool = option(False, Switch(), "Do not log a line for each request.")
    uvicorn_log_level: str = option("info", Choice(*_LOG_LEVELS), "How much the HTTP server logs.")

    def __post_init__(self) -> None:
        fields = Fields(self, configuration_error)
        check_options(ServerSettings, fields)
        if not all(key.strip() for key in self.api_key):
            raise ConfigurationError("an API key is empty; is the variable or secret behind it set?")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ConfigurationError("ssl_keyfile needs ssl_certfile")
        for name in ("ssl_certfile", "ssl_keyfile"):
            if (path := getattr(self, name)) and not Path(path).is_file():
                raise fields.refuse(name, "a file", path)
        if self.ssl_certfile:
            _check_certificate(self.ssl_certfile, self.ssl_keyfile)
        for domain in self.allowed_media_domains:
            if not domain or "/" in domain or "*" in domain:
                raise fields.refuse("allowed_media_domains", "host names, with no scheme or wildcard", domain)


@dataclass(kw_only=True)
class ModelSettings:
    """The settings of one served model."""

    engine: EngineArgs
    served_model_name: Sequence[str] = option((), Strings(), "The names that the model answers to. Default: MODEL.")
    max_num_queued_reqs: int = option(4096, Size(1), "Answer 503 past this many sequences under way.")
    max_num_queued_tokens: int = option(1 << 22, Size(1), "Answer 503 past this many prompt tokens waiting.")
    max_buffered_tokens: int = option(1 << 16, Size(1), "End a stream that falls this far behind.")
    override_generation_config: Mapping[str, Any] = option(
        {}, JsonObject(), "Sampling defaults that replace the model's."
    )
    default_chat_template_kwargs: Mapping[str, Any] = option({}, JsonObject(), "Variables for the chat template.")
    trust_request_chat_template: bool = option(False, Switch(), "Let a request bring its own chat template.")
    enable_auto_tool_choice: bool | None = option(
        None, Switch(), "Let the model choose to call tools. Default: if its style is known."
    )
    tool_call_parser: str | None = option(
        None, Choice(*FORMATS), "How the model writes tool calls, if its chat template does not show that."
    )
    enable_prompt_tokens_details: bool = option(False, Switch(), "Report cached tokens in usage.")
    lora_modules: Sequence[str] = option((), Strings(), "Serve these LoRA adapters as models, each given as NAME=PATH.")

    def __post_init__(self) -> None:
        fields = Fields(self, configuration_error)
        check_options(ModelSettings, fields)
        self.served_model_name = self.served_model_name or [self.engine.model]
        self.override_generation_config = _sampling_defaults(fields, self.override_generation_config)
        if self.adapter_paths and not self.engine.enable_lora:
            raise ConfigurationError("--lora-modules needs --enable-lora")

    @property
    def adapter_paths(self) -> list[tuple[str, str]]:
        """The name and the path of each of `lora_modules`."""
        return [_name_and_path(module) for module in self.lora_modules]


def _name_and_path(module: str) -> tuple[str, str]:
    name: object
    path: object
    name, _, path = module.partition("=")
    if module.lstrip().startswith("{"):
        try:
            fields = json.loads(module)
        except (ValueError, RecursionError):
            fields = {}
        is_known = fields.keys() <= {"name", "path", "base_model_name"}
        name = fields.get("name") if is_known else None
        path = fields.get("path")
    if not (isinstance(name, str) and isinstance(path, str) and name and path):
        raise ConfigurationError(f'lora_modules takes NAME=PATH or {{"name": ..., "path": ...}}, not {module!r}')
    return name, path


def _sampling_defaults(fields: Fields, given: Mapping[str, Any]) -> dict[str, Any]:
    """Check `override_generation_config`, and return it under the names that `SamplingParams` has."""
    defaults = {vllm_compat.GENERATION_CONFIG_NAMES.get(name, name): value for name, value in given.items()}
    allowed = [name for name, declared in options_of(SamplingParams).items() if declared.server_default]
    if unknown := defaults.keys() - allowed:
        raise fields.refuse("override_generation_config", f"some of {', '.join(allowed)}", min(unknown))
    try:
        SamplingParams(**defaults)
    except InvalidRequestError as error:
        raise ConfigurationError(f"override_generation_config: {error}") from None
    return defaults
