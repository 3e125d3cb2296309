"""What a connection may hold before, and after, a route sees its request."""

import asyncio
import json
import socket
import threading

import pytest
import uvicorn

from hotshoe.server import limits
from hotshoe.server.http.protocol import BoundedHttpProtocol
from tests.server.process import PATIENCE, eventually

LARGE_REPLY = 32 << 20


async def echo(scope, receive, send):
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body")
    if scope["path"] == "/late":
        await asyncio.sleep(3 * limits.HEAD_SECONDS)
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": bytes(LARGE_REPLY) if scope["path"] == "/large" else body})


@pytest.fixture(scope="module")
def echoing():
    """The server, and a function that connects to it and sends some bytes."""
    server = uvicorn.Server(uvicorn.Config(echo, http=BoundedHttpProtocol, ws="none", lifespan="off", log_config=None))

    def send(data):
        client = socket.create_connection(address, PATIENCE)
        client.sendall(data)
        return client

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, thread = listener.getsockname(), threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield server, send
        server.should_exit = server.force_exit = True
        thread.join()


def everything_from(client):
    with client, client.makefile("rb") as reply:
        return reply.read()


def post(path="/", headers="", body=b"the body"):
    return f"POST {path} HTTP/1.1\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


def test_an_offer_of_http2_does_not_lose_the_body(echoing):
    offer = post(headers="Connection: Upgrade, HTTP2-Settings, close\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n")
    assert b"the body" in everything_from(echoing[1](offer))


def test_a_large_body_is_no_large_head(echoing):
    body = b"a" * (1 << 20) + b"\r\nUpgrade: kept"
    assert body in everything_from(echoing[1](post(headers="Connection: close\r\n", body=body)))


@pytest.mark.parametrize("start", [b"GET /", b"GET / HTTP/1.1\r\nX: "])
def test_an_endless_head_is_refused(echoing, start):
    head, _, body = everything_from(echoing[1](start.ljust(limits.HEAD_BYTES + 1, b"a"))).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 431")
    assert "headers are larger than 64" in json.loads(body)["error"]["message"]


def test_a_head_runs_out_of_time_but_a_reply_does_not(echoing, monkeypatch):
    monkeypatch.setattr(limits, "HEAD_SECONDS", 0.5)
    silent, unfinished, answered = map(echoing[1], (b"", b"GET / HTTP/1.1\r\n", post("/late", "Connection: close\r\n")))
    assert everything_from(silent) == b""
    assert everything_from(unfinished).startswith(b"HTTP/1.1 408")
    assert b"the body" in everything_from(answered)


def test_a_client_that_never_reads_is_dropped(echoing, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_SECONDS", 0.1)
    server, send = echoing
    with send(post("/large", "Connection: close\r\n")) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: not server.server_state.connections)
