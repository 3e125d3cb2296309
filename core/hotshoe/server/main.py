"""The server's life: open the port, load, watch, drain and leave."""

import asyncio
import gc
import logging
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType

import uvicorn

from hotshoe._types.errors import HotshoeError
from hotshoe.server.app import build_app
from hotshoe.server.http.middleware import OPEN_ROUTES, Traffic
from hotshoe.server.http.protocol import BoundedHttpProtocol
from hotshoe.server.http.sockets import BACKLOG, address_of, listen
from hotshoe.server.serving.registry import Models
from hotshoe.server.settings import ModelSettings, ServerSettings

_logger = logging.getLogger("hotshoe")
_TICK_SECONDS = 1
# Beside a busy thread, the event loop and the engines wait this long whenever they need the GIL. Python's own is 5 ms.
_GIL_SECONDS = 0.0002
_DRAIN_TICK_SECONDS = 0.05
_LAST_WORDS_SECONDS = 2
_STATISTICS_SECONDS = 10
# Longer than clients and load balancers keep an idle connection, so that it is never closed just as they reuse it.
_KEEP_ALIVE_SECONDS = 75
_POLLED_ROUTES = OPEN_ROUTES | {"/load"}


def serve(settings: ServerSettings, model_settings: Sequence[ModelSettings]) -> None:
    """Serve until a signal comes. Raises what stopped the load if no model could be loaded."""
    models = Models(model_settings, settings)
    _route_uvicorns_logs(settings)
    sys.setswitchinterval(_GIL_SECONDS)
    with suppress(ValueError, OSError):  # each client takes a file, and the usual soft limit is 1024
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with listen(settings) as listener:
        server = _Server(settings, models, address_of(listener, settings))
        try:
            server.run([listener])
        finally:
            if settings.uds:
                Path(settings.uds).unlink(missing_ok=True)
    if not models.close():
        # A thread is loading, or stuck in a step. Finalising the interpreter under it could hang or crash.
        sys.stderr.flush()
        os._exit(130 if server.interrupted else 0)
    errors = [model.load_error for model in models.all if model.load_error]
    if len(errors) == len(models.all):
        raise errors[0] if len(set(errors)) == 1 else HotshoeError("none of the models could be loaded")
    if server.interrupted:
        raise KeyboardInterrupt


class _Server(uvicorn.Server):
    def __init__(self, settings: ServerSettings, models: Models, address: str) -> None:
        self._traffic = Traffic()
        config = uvicorn.Config(
            build_app(settings, models, self._traffic),
            http=BoundedHttpProtocol,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=not settings.disable_uvicorn_access_log,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_LAST_WORDS_SECONDS,
        )
        super().__init__(config)
        self.interrupted = False
        self._settings = settings
        self._models = models
        self._address = address
        self._deadline = float("inf")
        self._settle_at = float("inf")
        self._loop: asyncio.AbstractEventLoop | None = None
        self._wake = asyncio.Event()
        self._counted = dict.fromkeys(models.all, (0, 0))
        self._counted_at = time.monotonic()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal drains, with the port still open so that probes learn of it. A second does not wait."""
        self.interrupted = sig == signal.SIGINT
        self._deadline = 0 if self._traffic.draining else time.monotonic() + self._settings.shutdown_timeout
        self._traffic.draining = True
        self._wake_up()

    async def main_loop(self) -> None:
        """Replaces uvicorn's, which wakes ten times a second."""
        self._loop = asyncio.get_running_loop()
        threading.Thread(target=self._load, name="hotshoe-loader", daemon=True).start()
        while not self._traffic.draining and not all(model.load_error for model in self._models.all):
            await self._tick(_TICK_SECONDS)
        if self._traffic.calls:
            _logger.info("draining for up to %g s", self._settings.shutdown_timeout)
        while self._traffic.calls and self._traffic.draining and time.monotonic() < self._deadline:
            await self._tick(_DRAIN_TICK_SECONDS)
        self._models.end("the server has shut down")

    async def _tick(self, seconds: float) -> None:
        await self.on_tick(0)  # renews the Date header
        for model in self._models.all:
            model.check_for_stall()
        if time.monotonic() >= self._settle_at and not self._traffic.calls:
            # Set aside what loading made, in the first quiet moment, so that no later collection holds up a step.
            self._settle_at = float("inf")
            gc.collect()
            gc.freeze()
        if not self._settings.disable_log_stats and time.monotonic() - self._counted_at >= _STATISTICS_SECONDS:
            self._log_statistics()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._wake.wait(), seconds)
        self._wake.clear()

    def _wake_up(self) -> None:
        if self._loop:
            with suppress(RuntimeError):  # it is closed
                self._loop.call_soon_threadsafe(self._wake.set)

    def _load(self) -> None:
        self._models.load()
        if names := [model.name for model in self._models.all if model.service]:
            _logger.info("ready: %s at %s", ", ".join(names), self._address)
            self._settle_at = time.monotonic() + _TICK_SECONDS
        self._wake_up()

    def _log_statistics(self) -> None:
        seconds = time.monotonic() - self._counted_at
        self._counted_at += seconds
        for model, before in self._counted.items():
            now = self._counted[model] = (model.statistics.prompt_tokens, model.statistics.generation_tokens)
            if now != before:
                rates = [(new - old) / seconds for new, old in zip(now, before, strict=True)]
                _logger.info("%s: %.1f prompt and %.1f generated tokens/s", model.name, *rates)


def _route_uvicorns_logs(settings: ServerSettings) -> None:
    level = logging.getLevelName(settings.uvicorn_log_level.replace("trace", "debug").upper())
    uvicorns = logging.getLogger("uvicorn")
    uvicorns.handlers = _logger.handlers
    uvicorns.propagate = False
    logging.getLogger("uvicorn.access").setLevel(level)
    logging.getLogger("uvicorn.access").addFilter(_is_no_probe)
    # What it says at the info level, we say ourselves.
    logging.getLogger("uvicorn.error").setLevel(logging.WARNING if level == logging.INFO else level)


def _is_no_probe(record: logging.LogRecord) -> bool:
    return not (isinstance(record.args, tuple) and _POLLED_ROUTES.intersection(record.args))
