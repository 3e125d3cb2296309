"""Bounds on one connection, which uvicorn's fast parser lacks. They apply before any key is checked."""

import asyncio
import re
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from hotshoe._util.units import format_bytes
from hotshoe.server import limits
from hotshoe.server.errors import HttpError

_END_OF_HEAD = b"\r\n\r\n"
_UPGRADE = re.compile(rb"\r\nupgrade:", re.IGNORECASE)


class BoundedHttpProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with limits on the headers' size and time, and on a client that does not read."""

    _in_head = True
    _bytes_since_progress = 0
    _head_timer: asyncio.TimerHandle | None = None
    _reader_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._time_the_head()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._head_timer)
        _cancel(self._reader_timer)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._in_head:
            # Java's client offers an upgrade to HTTP/2, and the parser drops the body of a request that does.
            head, end, rest = data.partition(_END_OF_HEAD)
            data = _UPGRADE.sub(b"\r\nx-upgrade:", head) + end + rest
        self._bytes_since_progress += len(data)
        super().data_received(data)
        if self._bytes_since_progress > limits.HEAD_BYTES:
            self._refuse(431, f"the request's headers are larger than {format_bytes(limits.HEAD_BYTES)}")
        elif self._in_head and self._bytes_since_progress:
            self._time_the_head()

    def on_headers_complete(self) -> None:
        _cancel(self._head_timer)
        self._in_head = False
        self._bytes_since_progress = 0
        self._head_timer = None
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._bytes_since_progress = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_head = True
        self._bytes_since_progress = 0
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_the_reader(float("inf"))

    def resume_writing(self) -> None:
        _cancel(self._reader_timer)
        super().resume_writing()

    def _time_the_head(self) -> None:
        if self._head_timer is None:
            self._head_timer = self.loop.call_later(limits.HEAD_SECONDS, self._head_is_late)

    def _head_is_late(self) -> None:
        self._head_timer = None
        if self.cycle and not self.cycle.response_complete:  # the last request is still being answered
            self._time_the_head()
        elif self._bytes_since_progress:
            self._refuse(408, f"the request's headers did not arrive within {limits.HEAD_SECONDS} s")
        else:
            self.transport.close()

    def _watch_the_reader(self, unsent_before: float) -> None:
        """A client that never reads would otherwise keep its request and its reply in memory for good."""
        if (unsent := self.transport.get_write_buffer_size()) < unsent_before:
            self._reader_timer = self.loop.call_later(limits.UNREAD_SECONDS, self._watch_the_reader, unsent)
        else:
            self.transport.abort()

    def _refuse(self, status: int, reason: str) -> None:
        if not self.transport.is_closing() and not (self.cycle and not self.cycle.response_complete):
            reply = HttpError(status, reason).reply()
            lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode(), *map(b": ".join, reply.raw_headers)]
            self.transport.write(b"\r\n".join([*lines, b"connection: close"]) + _END_OF_HEAD + reply.body)
        self.transport.close()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
