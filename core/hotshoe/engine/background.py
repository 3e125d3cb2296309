"""Drives an engine from a thread of its own, for callers that must not block."""

import logging
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from functools import partial

from hotshoe._types.errors import EngineDeadError, EngineError, one_line
from hotshoe._util.forking import FORKED_FROM
from hotshoe.engine.loop import BaseEngine, Request

_logger = logging.getLogger("hotshoe")
_IDLE_CHECK_SECONDS = 1

Listener = Callable[[EngineDeadError | None], None]


class BackgroundEngine:
    """An engine on its own thread, which other threads give requests and aborts through a queue.

    A request's listener is called with None when it has advanced, on the engine's thread, or once with an error.
    `after_step` is called on that thread too, once a step's listeners have been.
    """

    def __init__(self, engine: BaseEngine, after_step: Callable[[], None] = lambda: None) -> None:
        self.ended: str | None = None
        """Why it takes no more requests."""
        self.step_started = 0.0
        """When the latest step began, by `time.monotonic`."""
        self._owner = os.getpid()
        self._wake = engine.wake
        self._stepping = False
        self._last_excused = 0.0
        self._commands: queue.SimpleQueue[Callable[[BaseEngine], None] | None] = queue.SimpleQueue()
        self._listeners: dict[Request, Listener] = {}
        self._ending = threading.Lock()
        # Only the thread holds these two, since either leads to the model, whose memory must go when the thread ends.
        arguments = (engine, after_step)
        self._thread = threading.Thread(target=self._serve, args=arguments, name="hotshoe-engine", daemon=True)
        self._thread.start()

    def add(self, entries: Iterable[tuple[Request, Listener]]) -> None:
        """Add requests between the same two steps, so that they can share the next."""
        if os.getpid() != self._owner:
            raise EngineDeadError(f"this engine's thread is in {FORKED_FROM}")
        listeners = dict(entries)
        with self._ending:
            if self.ended:
                raise EngineDeadError(self.ended)
            self._listeners.update(listeners)
        self._post(partial(self._add, listeners))

    def abort(self, request: Request) -> None:
        self._post(partial(self._abort, request))

    def stalled_for(self) -> float:
        """Say how many seconds the step has taken, since it was last seen to compile or to wait for another engine."""
        if not self._stepping:
            return 0
        if _is_excused(self._thread):
            self._last_excused = time.monotonic()
        return time.monotonic() - max(self.step_started, self._last_excused)

    def end(self, reason: str) -> None:
        """Give every request an error now, without waiting for the current step. Any thread may call it."""
        with self._ending:
            self.ended = self.ended or reason
            listeners = self._listeners
            self._listeners = {}
        self._post(None)
        for listener in listeners.copy().values():
            listener(EngineDeadError(self.ended))

    def stop(self, timeout: float | None = None) -> bool:
        """End the thread after its current step, and say whether it has ended. Running requests get an error."""
        self._post(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def _post(self, command: Callable[[BaseEngine], None] | None) -> None:
        self._commands.put(command)
        self._wake()

    def _serve(self, engine: BaseEngine, after_step: Callable[[], None]) -> None:
        reason = "the engine is closed"
        try:
            while self._run_commands(engine):
                self.step_started = time.monotonic()
                self._stepping = True
                changed = engine.step()
                self._stepping = False
                for request in changed:
                    self._notify(request)
                after_step()
        except BaseException as error:
            reason = f"the engine has stopped: {one_line(error)}"
            if not self.ended:
                _logger.error("%s", reason, exc_info=not isinstance(error, EngineError))
        self._stepping = False
        self.end(reason)
        engine.close()

    def _run_commands(self, engine: BaseEngine) -> bool:
        """Carry out the waiting commands, sleeping for one if there is no work. Returns whether to go on."""
        while not (engine.busy and self._commands.empty()):
            try:
                command = self._commands.get(timeout=_IDLE_CHECK_SECONDS)
            except queue.Empty:
                if failure := engine.failure():
                    raise EngineError(failure) from None
                continue
            if command is None:
                return False
            command(engine)
            del command  # or an idle engine would keep its last requests alive
        return True

    def _add(self, requests: Iterable[Request], engine: BaseEngine) -> None:
        for request in requests:
            engine.add(request)

    def _abort(self, request: Request, engine: BaseEngine) -> None:
        if request in self._listeners:
            engine.abort(request)
            self._notify(request)

    def _notify(self, request: Request) -> None:
        listener = self._listeners.pop(request, None) if request.finished else self._listeners.get(request)
        if listener:
            listener(None)


def _is_excused(thread: threading.Thread) -> bool:
    """No compiler announces itself, but torch's and the kernel languages' all work inside a function named `compile`.

    A runner that shares its device with other engines waits for them in one named `wait_for_turn`.
    """
    top = sys._current_frames().get(thread.ident or 0)
    return top is not None and any(
        frame.f_code.co_name.strip("_") in ("compile", "wait_for_turn") for frame, _ in traceback.walk_stack(top)
    )
