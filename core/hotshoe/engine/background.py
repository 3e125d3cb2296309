"""Drives an engine from a thread of its own, for callers that must not block."""

import logging
import queue
import threading
from collections.abc import Callable
from functools import partial

from hotshoe._errors import EngineError, one_line
from hotshoe.engine.loop import Engine, Request

_logger = logging.getLogger("hotshoe")

Listener = Callable[[EngineError | None], None]


class BackgroundEngine:
    """A request's listener is called on the engine's thread: with None when it has news, or once with an error."""

    def __init__(self, engine: Engine) -> None:
        self._commands: queue.SimpleQueue[Callable[[Engine], None] | None] = queue.SimpleQueue()
        self._listeners: dict[Request, Listener] = {}
        self._ended: str | None = None
        self._ending = threading.Lock()
        self._thread = threading.Thread(target=self._serve, args=(engine,), name="hotshoe-engine", daemon=True)
        self._thread.start()

    def add(self, request: Request, listener: Listener) -> None:
        with self._ending:
            if self._ended:
                raise EngineError(self._ended)
            self._listeners[request] = listener
        self._commands.put(lambda engine: engine.flow.add(request))

    def abort(self, request: Request) -> None:
        self._commands.put(partial(self._abort, request))

    def stop(self) -> None:
        """End the thread after its current step. Requests that are still running get an error."""
        self._commands.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self, engine: Engine) -> None:
        reason = "the engine is closed"
        try:
            while self._obey(engine):
                for request in engine.step():
                    self._tell(request)
        except BaseException as error:
            reason = f"the engine has stopped: {one_line(error)}"
            _logger.exception("the engine has stopped")
        with self._ending:
            self._ended = reason
        while self._listeners:
            self._listeners.popitem()[1](EngineError(reason))

    def _obey(self, engine: Engine) -> bool:
        """Carry out the waiting commands, sleeping for one if there is no work. Returns whether to go on."""
        while not (engine.busy and self._commands.empty()):
            command = self._commands.get()
            if command is None:
                return False
            command(engine)
        return True

    def _abort(self, request: Request, engine: Engine) -> None:
        if request in self._listeners:
            engine.flow.abort(request)
            self._tell(request)

    def _tell(self, request: Request) -> None:
        (self._listeners.pop(request) if request.finished else self._listeners[request])(None)
