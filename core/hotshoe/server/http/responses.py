"""The two forms of a reply: one JSON document, or a stream of them."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

LAST_EVENT = b"data: [DONE]\n\n"


def json_reply(document: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(document, inf_nan_mode="null"), status, headers, "application/json")


def event(document: object) -> bytes:
    return b"data: %b\n\n" % to_json(document, inf_nan_mode="null")


class EventStream(Response):
    """Server-sent events. Each batch is one write, which waits while the client's socket is full."""

    media_type = "text/event-stream"
    _ending = LAST_EVENT

    def __init__(self, batches: AsyncGenerator[Sequence[object], None]) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._batches = batches

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        async with aclosing(self._batches) as batches:
            async for batch in batches:
                if batch:
                    body = b"".join(map(self._event, batch))
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body", "body": self._ending})

    def _event(self, document: Any) -> bytes:
        return event(document)


class NamedEventStream(EventStream):
    """Events that are each named after their `type`, as in Responses and Messages. Its last event is its own."""

    _ending = b""

    def _event(self, document: Any) -> bytes:
        return b"event: %b\n%b" % (document["type"].encode(), event(document))
