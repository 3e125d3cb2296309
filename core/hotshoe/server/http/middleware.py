"""What every request passes on its way in and out: the key, the body's bounds, hanging up, and errors."""

import asyncio
import hashlib
import hmac
import re
import uuid
from contextlib import ExitStack
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotshoe._util.units import format_bytes
from hotshoe.server import limits
from hotshoe.server.errors import ANTHROPIC_PATH, HttpError
from hotshoe.server.http.responses import LAST_EVENT, event, json_reply
from hotshoe.server.settings import ServerSettings

OPEN_ROUTES = frozenset({"/", "/health", "/ping", "/ready", "/readyz", "/metrics"})

_PLAIN_ID = re.compile(f"[!-~]{{1,{limits.REQUEST_ID_CHARACTERS}}}")


@dataclass
class Exchange:
    """One request, as a route finds it in the ASGI scope."""

    request_id: str
    body: bytearray = field(default_factory=bytearray)
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Unwound when the reply has been sent, or the client has gone."""
    reply_started: bool = False


class Traffic:
    """The calls under way, which a shutdown waits for."""

    def __init__(self) -> None:
        self.draining = False
        self.calls = 0
        self.body_bytes = 0


class RequestMiddleware:
    """Checks the API key, reads the body within its bounds, and turns errors into replies."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, traffic: Traffic) -> None:
        self._app = app
        self._settings = settings
        self._traffic = traffic
        self._keys = [_digest(key.strip().encode()) for key in settings.api_key]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        given_id = headers.get("x-request-id", "")
        exchange = scope["hotshoe"] = Exchange(given_id if _PLAIN_ID.fullmatch(given_id) else uuid.uuid4().hex)

        async def reply(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.reply_started = True
                if self._settings.enable_request_id_headers:
                    message["headers"] = [*message["headers"], (b"x-request-id", exchange.request_id.encode())]
                if self._traffic.draining:  # so that a client's next request finds another server
                    message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        path = route_path(scope)
        try:
            if path in OPEN_ROUTES:
                await self._app(scope, receive, reply)
            elif not self._authorised(headers):
                await _unauthorised(path)(scope, receive, reply)
            elif self._traffic.draining:
                raise HttpError(503, "the server is shutting down")
            else:
                await self._admit(exchange, headers, scope, receive, reply)
        except Exception as error:
            failure = HttpError.of(error)
            if exchange.reply_started:  # only a stream can fail after its headers
                await send({"type": "http.response.body", "body": event(failure.body()) + LAST_EVENT})
            else:
                await failure.reply(path)(scope, receive, reply)

    def _authorised(self, headers: Headers) -> bool:
        tokens = [headers.get("x-api-key", "")]
        scheme, _, bearer_token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            tokens.append(bearer_token)
        # Digests have one length, and every key is compared, so the time taken says nothing about any of them.
        digests = [_digest(token.strip().encode("latin-1")) for token in tokens]
        matches = sum(hmac.compare_digest(given, key) for given in digests for key in self._keys)
        return not self._keys or matches > 0

    async def _admit(self, exchange: Exchange, headers: Headers, scope: Scope, receive: Receive, send: Send) -> None:
        self._traffic.calls += 1
        try:
            with exchange.cleanup:
                if await self._read_body(exchange.body, headers, receive):
                    await self._until_hang_up(scope, receive, send)
        finally:
            self._traffic.calls -= 1
            self._traffic.body_bytes -= len(exchange.body)

    async def _read_body(self, body: bytearray, headers: Headers, receive: Receive) -> bool:
        """Return whether the client stayed to send all of it."""
        most = self._settings.max_body_bytes

        def too_large() -> HttpError:
            return HttpError(413, f"the body is larger than {format_bytes(most)} (--max-body-bytes)")

        async def read() -> bool:
            while (message := await receive())["type"] == "http.request":
                piece = message.get("body", b"")
                body.extend(piece)
                self._traffic.body_bytes += len(piece)
                if len(body) > most:
                    raise too_large()
                if len(body) > limits.SMALL_BODY_BYTES and self._traffic.body_bytes > limits.BODIES_IN_MEMORY * most:
                    raise HttpError(503, "the server holds too many large requests; try again")
                if not message.get("more_body"):
                    return True
            return False

        if int(headers.get("content-length", 0)) > most:
            raise too_large()
        try:
            return await asyncio.wait_for(read(), limits.BODY_SECONDS)
        except asyncio.TimeoutError:
            raise HttpError(408, f"the body did not arrive within {limits.BODY_SECONDS} s") from None

    async def _until_hang_up(self, scope: Scope, receive: Receive, send: Send) -> None:
        """With the body read, all that `receive` has left to say is that the client has gone."""
        work = asyncio.ensure_future(self._app(scope, receive, send))
        hang_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            work.cancel()
        await asyncio.wait([work])
        if not work.cancelled():
            work.result()


def route_path(scope: Scope) -> str:
    """Return a request's path, less the prefix under which a proxy mounts the server."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def _unauthorised(path: str) -> Response:
    body: object = {"error": "Unauthorized"}
    if path.startswith(ANTHROPIC_PATH):
        body = HttpError(401, "the API key is missing or wrong").anthropic_body()
    return json_reply(body, 401, {"WWW-Authenticate": "Bearer"})


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
