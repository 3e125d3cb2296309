"""The two forms of a reply: one JSON document, or a stream of them."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hotshoe.server import limits
from hotshoe.server.http.json_pieces import next_write, pieces_of, serialised

LAST_EVENT = b"data: [DONE]\n\n"


def json_reply(document: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(serialised(document), status, headers, "application/json")


def reply_of_size(numbers: int, document: object) -> Response:
    """Reply with a document of about that many numbers or words. Give its long lists as generators."""
    return json_reply(document) if numbers <= limits.NUMBERS_INLINE else _LargeReply(document)


def event(document: object) -> bytes:
    return b"data: %b\n\n" % serialised(document)


class _LargeReply(Response):
    media_type = "application/json"

    def __init__(self, document: object) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers()
        self._document = document

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await _send_pieces(pieces_of(self._document), send)
        await send({"type": "http.response.body"})


class EventStream(Response):
    """Server-sent events. A batch that is a list is one write. A large one comes as an iterator, and goes in pieces."""

    media_type = "text/event-stream"
    _ending = LAST_EVENT

    def __init__(self, batches: AsyncGenerator[Iterable[object], None]) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._batches = batches

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        async with aclosing(self._batches) as batches:
            async for batch in batches:
                if isinstance(batch, Iterator):
                    await _send_pieces(self._pieces(batch), send)
                elif batch:
                    body = b"".join(self._name(document) + event(document) for document in batch)
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body", "body": self._ending})

    def _pieces(self, documents: Iterator[object]) -> Iterator[bytes]:
        for document in documents:
            yield self._name(document) + b"data: "
            yield from pieces_of(document)
            yield b"\n\n"

    def _name(self, document: Any) -> bytes:
        return b""


class NamedEventStream(EventStream):
    """Events that are each named after their `type`, as in Responses and Messages. Its last event is its own."""

    _ending = b""

    def _name(self, document: Any) -> bytes:
        return b"event: %b\n" % document["type"].encode()


async def _send_pieces(pieces: Iterator[bytes], send: Send) -> None:
    """Make each write off the event loop, and only once the client's socket has room for it."""
    while body := await asyncio.to_thread(next_write, pieces):
        await send({"type": "http.response.body", "body": body, "more_body": True})
