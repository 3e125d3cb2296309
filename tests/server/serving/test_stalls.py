"""CPU models take turns at the cores. One whose step hangs must not take the others with it."""

import asyncio
import ctypes
import mmap
import signal
import tempfile
import threading
import time
import types
from contextlib import contextmanager

import httpx
import pytest
import torch

from hotshoe import EngineArgs
from hotshoe.engine import background
from hotshoe.portable import Sampler
from hotshoe.server.app import build_app
from hotshoe.server.http.middleware import Traffic
from hotshoe.server.serving.registry import Models
from hotshoe.server.settings import ModelSettings, ServerSettings
from tests.server.process import PATIENCE


@contextmanager
def in_python(wait):
    yield lambda ops: wait()


@contextmanager
def in_a_kernel(wait):
    """A kernel reads a mapped file that has been cut short, and its threads wait in the handler of that fault."""
    libc, usual_action, size = ctypes.CDLL(None), ctypes.create_string_buffer(256), 1 << 20
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        rows = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.float32).view(16, -1)
        file.truncate(0)

        @ctypes.CFUNCTYPE(None, ctypes.c_int)
        def handler(_):
            wait()
            file.truncate(size)

        libc.sigaction(signal.SIGBUS, None, usual_action)
        libc.signal(signal.SIGBUS, handler)
        try:
            yield lambda ops: ops.argmax(rows)
        finally:
            libc.sigaction(signal.SIGBUS, usual_action, None)


@pytest.mark.parametrize("hanging_place", [in_python, in_a_kernel])
def test_other_models_outlive_a_step_that_hangs_and_resume_at_its_time_out(tiny_llama, monkeypatch, hanging_place):
    def model(name, timeout):
        engine = EngineArgs(
            tiny_llama, device="cpu", enforce_eager=True, step_timeout=timeout, additional_config={"threads": 2}
        )
        return ModelSettings(engine=engine, served_model_name=[name])

    models = Models([model("hanging", 2000), model("waiting", 500)], ServerSettings())
    models.load()
    hanging, waiting = models.all
    hung, gate, sample = threading.Event(), threading.Event(), Sampler.__call__

    def wait():
        hung.set()
        gate.wait(2 * PATIENCE)

    def hang_once(sampler, *arguments):
        if not hung.is_set():
            hang(sampler._ops)
        return sample(sampler, *arguments)

    def check_after(seconds):
        monkeypatch.setattr(background, "time", types.SimpleNamespace(monotonic=lambda: time.monotonic() + seconds))
        for each in models.all:
            each.check_for_stall()

    async def until(condition):
        while not condition():
            await asyncio.sleep(0.01)

    async def scenario():
        transport = httpx.ASGITransport(build_app(ServerSettings(), models, Traffic()))
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            first = asyncio.ensure_future(client.post("/v1/completions", json={"model": "hanging", "prompt": "a"}))
            await until(hung.is_set)
            second = asyncio.ensure_future(client.post("/v1/completions", json={"model": "waiting", "prompt": "a"}))
            await until(lambda: background._is_excused(waiting.service.engine.background._thread))
            check_after(1000)
            assert (hanging.failure, waiting.failure, second.done()) == (None, None, False)
            monkeypatch.setattr(waiting, "check_for_stall", lambda: None)  # its clock is about to jump
            check_after(3000)
            assert [(await first).status_code, (await second).status_code] == [503, 200]

    monkeypatch.setattr(Sampler, "__call__", hang_once)
    with hanging_place(wait) as hang:
        try:
            asyncio.run(asyncio.wait_for(scenario(), PATIENCE))
        finally:
            gate.set()
            models.close()
