"""Failures as clients see them, in vLLM's shape or in Anthropic's."""

import logging
from http import HTTPStatus
from typing import Any

from starlette.responses import Response

from hotshoe._types.errors import (
    ContextLengthError,
    EngineDeadError,
    EngineError,
    GrammarDeadEndError,
    InvalidRequestError,
    SlowReaderError,
)
from hotshoe.server.http.responses import json_reply

_logger = logging.getLogger("hotshoe")
_LONGEST_MESSAGE = 2000
_RETRY_SECONDS = 1
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}

ANTHROPIC_PATH = "/v1/messages"


class HttpError(Exception):
    """A failure with its HTTP status, and the request's field that is at fault if one is."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    @classmethod
    def of(cls, error: Exception) -> "HttpError":
        match error:
            case HttpError():
                return error
            case ContextLengthError():
                # Agents look for OpenAI's words or Anthropic's, and then compact their conversation.
                opening = f"This model's maximum context length is {error.max_model_len} tokens"
                return cls(400, f"{opening}, so the prompt is too long: {error}", error.param)
            case InvalidRequestError():
                return cls(400, str(error), error.param)
            case GrammarDeadEndError():  # clients would retry a 500
                return cls(400, str(error), "structured_outputs")
            case SlowReaderError():
                return cls(408, f"{error} (--max-buffered-tokens)")
            case EngineDeadError():
                return cls(503, str(error))
            case EngineError():
                return cls(500, str(error))
        _logger.error("a request met an unexpected error", exc_info=error)
        return cls(500, f"unexpected {type(error).__name__}; the server's log says where")

    @property
    def message(self) -> str:
        return _sendable(str(self))

    def body(self) -> dict[str, Any]:
        kind = HTTPStatus(self.status).phrase.replace(" ", "").removesuffix("Error") + "Error"
        param = self.param and _sendable(self.param)
        return {"error": {"message": self.message, "type": kind, "param": param, "code": self.status}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def reply(self, path: str = "") -> Response:
        """Answer in the shape that the clients of this path read."""
        body = self.anthropic_body() if path.startswith(ANTHROPIC_PATH) else self.body()
        headers = {"Retry-After": str(_RETRY_SECONDS)} if self.status == 503 else {}
        return json_reply(body, self.status, headers)


def _sendable(text: str) -> str:
    """Messages quote what users sent, which may be of any length and need not be Unicode."""
    cut = text if len(text) <= _LONGEST_MESSAGE else text[:_LONGEST_MESSAGE] + "..."
    return cut.encode(errors="backslashreplace").decode()
