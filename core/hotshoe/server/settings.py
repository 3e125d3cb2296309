"""What the operator decides. Each field is the flag of the same name; docs/serving.md describes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import ConfigurationError, InvalidRequestError
from hotshoe._types.params import SamplingParams
from hotshoe._util.validation import Fields
from hotshoe.text.tool_calls import STYLES

_GENERATION_DEFAULTS = (
    *("temperature", "top_p", "top_k", "min_p", "max_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")


def _fields(settings: object) -> Fields:
    return Fields(settings, lambda message, name: ConfigurationError(message))


def _check_certificate(certificate: str, key: str | None) -> None:
    import ssl

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise ConfigurationError(f"ssl_certfile and ssl_keyfile are not a certificate and its key: {error}") from None


@dataclass(kw_only=True)
class ServerSettings:
    host: str | None = None
    port: int = 8000
    uds: str | None = None
    api_key: Sequence[str] = ()
    root_path: str = ""
    allowed_origins: Sequence[str] = ()
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    shutdown_timeout: float = 25
    max_body_bytes: int = 32 << 20
    allowed_media_domains: Sequence[str] = ()
    enable_request_id_headers: bool = False
    enable_log_requests: bool = False
    disable_log_stats: bool = False
    disable_uvicorn_access_log: bool = False
    uvicorn_log_level: str = "info"

    def __post_init__(self) -> None:
        fields = _fields(self)
        fields.integer("port", 0, 65535)
        fields.integer("max_body_bytes", 1)
        fields.real("shutdown_timeout", 0, 1e6)
        fields.choice("uvicorn_log_level", _LOG_LEVELS)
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
    engine: EngineArgs
    served_model_name: Sequence[str] = ()
    max_num_queued_reqs: int = 4096
    max_num_queued_tokens: int = 1 << 22
    max_buffered_tokens: int = 1 << 16
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    trust_request_chat_template: bool = False
    enable_auto_tool_choice: bool | None = None
    tool_call_parser: str | None = None
    enable_prompt_tokens_details: bool = False

    def __post_init__(self) -> None:
        fields = _fields(self)
        self.served_model_name = self.served_model_name or [self.engine.model]
        for name in ("max_num_queued_reqs", "max_num_queued_tokens", "max_buffered_tokens"):
            fields.integer(name, 1)
        fields.choice("tool_call_parser", (None, *STYLES))
        overrides = self.override_generation_config.items()
        self.override_generation_config = {"max_tokens" if k == "max_new_tokens" else k: v for k, v in overrides}
        if unknown := self.override_generation_config.keys() - _GENERATION_DEFAULTS:
            raise fields.refuse(
                "override_generation_config", f"some of {', '.join(_GENERATION_DEFAULTS)}", min(unknown)
            )
        fields_to_try: dict[str, Any] = {"max_tokens": None, **self.override_generation_config}
        try:
            SamplingParams(**fields_to_try)
        except InvalidRequestError as error:
            raise ConfigurationError(f"override_generation_config: {error}") from None
