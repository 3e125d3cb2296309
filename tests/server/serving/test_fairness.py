"""Calls that are slow to prepare hold up only their own kind. They are held at a gate, so no test depends on speed."""

import asyncio
import base64
import io
import threading

import httpx

from hotshoe import EngineArgs
from hotshoe.engine.generation.images import ImageInputProcessor
from hotshoe.server.app import build_app
from hotshoe.server.http.middleware import Traffic
from hotshoe.server.serving.registry import Models
from hotshoe.server.settings import ModelSettings, ServerSettings
from hotshoe.text.grammar import GrammarCompiler
from tests.server.process import PATIENCE
from tests.support import minicpmv


def saying(content, **fields):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}


def with_an_image():
    minicpmv.picture(8, 8).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return saying([{"type": "image_url", "image_url": {"url": url}}])


def test_slow_grammars_long_texts_and_images_hold_up_no_plain_call(tmp_path, monkeypatch):
    models = Models(
        [ModelSettings(engine=EngineArgs(str(minicpmv.save_minicpmv(tmp_path)), device="cpu"))], ServerSettings()
    )
    transport = httpx.ASGITransport(build_app(ServerSettings(), models, Traffic()))
    gate, held = threading.Event(), []

    def hold(owner, name, when=lambda *arguments: True):
        original = getattr(owner, name)

        def waiting(self, *arguments, **options):
            if when(*arguments):
                held.append(name)
                gate.wait()
            return original(self, *arguments, **options)

        monkeypatch.setattr(owner, name, waiting)

    async def beside(client, slow_bodies):
        gate.clear()
        held.clear()
        slow = [asyncio.ensure_future(client.post("/v1/chat/completions", json=body)) for body in slow_bodies]
        try:
            while len(held) < 4:
                await asyncio.sleep(0.01)
            assert (await client.post("/v1/chat/completions", json=saying("the"))).status_code == 200
            assert not any(each.done() for each in slow)
        finally:
            gate.set()
        return {reply.status_code for reply in await asyncio.gather(*slow)}

    async def run():
        models.load()
        tokenizer = models.all[0].serving().tokenizer.transformers
        hold(type(tokenizer), "__call__", lambda texts, *_: len(texts[0]) > 100_000)
        hold(GrammarCompiler, "compile")
        hold(ImageInputProcessor, "encode")
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            assert await beside(client, [saying("the", guided_regex=f"a{{{n}}}") for n in range(1, 7)]) == {200}
            assert await beside(client, [saying("the " * 33_000)] * 5) == {400}
            assert await beside(client, [with_an_image()] * 5) == {200}

    try:
        asyncio.run(asyncio.wait_for(run(), PATIENCE))
    finally:
        models.close()
