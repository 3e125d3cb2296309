"""Fetching from listed hosts. Every URL here is on a loopback server that the test starts."""

import asyncio
import base64
import io
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from hotshoe import LLM, InvalidRequestError
from hotshoe.server import limits
from hotshoe.server.serving.images import fetch
from tests.server.process import refusal
from tests.support.minicpmv import picture
from tests.support.reference import greedy


@contextmanager
def image_host(picture=b"picture"):
    asked, closing = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            page, _, target = self.path[1:].partition("?")
            self.send_response({"to": 302, "loop": 302, "missing": 404}.get(page, 200))
            self.send_header("Location", target or self.path)
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(picture)
                while page in ("endless", "drip") and not closing.wait(0.01):
                    self.wfile.write(b"x" * (1000 if page == "endless" else 1))

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{host.server_port}", asked
        finally:
            closing.set()
            host.shutdown()


def get(url, *listed):
    return asyncio.run(fetch(url, listed, 5000))


def test_only_listed_hosts_are_asked_even_after_a_redirect():
    with image_host() as (listed, _), image_host() as (other, asked):
        assert get(f"http://{listed}/a", listed) == get(f"http://{listed}/to?/a", "127.0.0.1") == b"picture"
        for url in (f"http://{other}/a", f"http://{listed}/to?http://{other}/a", f"http://{listed}@{other}/a"):
            with pytest.raises(InvalidRequestError, match="--allowed-media-domains"):
                get(url, listed)
        with pytest.raises(InvalidRequestError, match="--allowed-media-domains"):
            get(f"http://{other}/a")
        assert not asked


def test_local_files_never(tmp_path):
    (tmp_path / "a.png").write_bytes(b"picture")
    with image_host() as (listed, _):
        for url in (f"file://{tmp_path}/a.png", f"{tmp_path}/a.png", f"http://{listed}/to?file://{tmp_path}/a.png"):
            with pytest.raises(InvalidRequestError, match="must be a data: URL"):
                get(url, listed)


@pytest.mark.parametrize(("page", "reason"), [("endless", "larger than"), ("loop", "3 redirects"), ("missing", "404")])
def test_limits(page, reason):
    with image_host() as (listed, asked), pytest.raises(InvalidRequestError, match=reason):
        get(f"http://{listed}/{page}", listed)
    assert len(asked) == (4 if page == "loop" else 1)


def test_a_host_that_drips_runs_out_of_time(monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_SECONDS", 0.3)
    with image_host() as (listed, _), pytest.raises(InvalidRequestError, match="did not arrive"):
        get(f"http://{listed}/drip", listed)


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def inline(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def showing(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "what is it"}]}]


@pytest.mark.slow
def test_an_image_inline_or_fetched_gets_the_python_apis_answer(server, folders):
    data = png(picture(50, 30))
    (expected,) = LLM(folders["seeing"], device="cpu", dtype="float32").chat(showing(inline(data)), greedy())
    ask = {"model": "seeing", "temperature": 0, "max_tokens": 12, "extra_body": {"ignore_eos": True}}
    with image_host(data) as (host, asked):
        for url in (inline(data), f"http://{host}/a.png"):
            reply = server.client.chat.completions.create(messages=showing(url), **ask)
            assert reply.choices[0].message.content == expected.outputs[0].text
            assert server.ask("/tokenize", model="seeing", messages=showing(url))["tokens"] == expected.prompt_token_ids
        assert (
            "only text" in refusal(server.post("/v1/chat/completions", model="llama", messages=showing(url)))["message"]
        )
        assert len(asked) == 2


@pytest.mark.slow
def test_images_past_the_limits(server, tmp_path):
    (tmp_path / "a.png").write_bytes(small := png(picture(9, 9)))
    for urls, reason in [
        ([inline(small)] * 65, "the limit is 64"),
        ([inline(png(Image.new("1", (8000, 8000))))] * 5, "pixels together"),
        ([inline(small[:60])], "damaged"),
        ([f"file://{tmp_path}/a.png"], "data: URL"),
    ]:
        error = refusal(server.post("/v1/chat/completions", model="seeing", messages=showing(*urls)))
        assert (error["param"], reason in error["message"]) == ("messages", True), error
