"""Failures as clients see them, in vLLM's shape."""

import logging
from http import HTTPStatus
from typing import Any

from starlette.responses import Response

from hotshoe._types.errors import (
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

    def body(self) -> dict[str, Any]:
        kind = HTTPStatus(self.status).phrase.replace(" ", "").removesuffix("Error") + "Error"
        return {
            "error": {
                "message": _sendable(str(self)),
                "type": kind,
                "param": self.param and _sendable(self.param),
                "code": self.status,
            }
        }

    def reply(self) -> Response:
        return json_reply(self.body(), self.status, {"Retry-After": str(_RETRY_SECONDS)} if self.status == 503 else {})


def _sendable(text: str) -> str:
    """Messages quote what users sent, which may be of any length and need not be Unicode."""
    cut = text if len(text) <= _LONGEST_MESSAGE else text[:_LONGEST_MESSAGE] + "..."
    return cut.encode(errors="backslashreplace").decode()
