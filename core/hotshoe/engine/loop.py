"""The step loop: schedule, run, update."""

import logging
from collections import deque
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, Protocol

from hotshoe._types.errors import EngineDeadError, EngineError, one_line
from hotshoe.engine.executor import Executor
from hotshoe.engine.scheduling.sequence import Swap
from hotshoe.plugin import Step, StepHandle

_logger = logging.getLogger("hotshoe")


class Request(Protocol):
    """What the loop needs of a request, whatever its task."""

    failure: EngineError | None

    @property
    def finished(self) -> bool: ...

    @property
    def error(self) -> str | None:
        """The message of `failure`."""


class Work(NamedTuple):
    """A step, and what its task needs in order to make sense of the result."""

    step: Step
    members: Sequence[Any]
    swaps: Sequence[Swap] = ()


class TaskHandler(Protocol):
    """The bookkeeping of one task, generation or pooling. Methods that return requests return those that changed."""

    @property
    def busy(self) -> bool: ...

    def add(self, request: Any) -> None: ...

    def abort(self, request: Any) -> None: ...

    def next_work(self, *, in_flight: bool) -> Work | None: ...

    def update(self, work: Work, result: Any) -> Sequence[Request]: ...

    def recover(self, work: Work, reason: str) -> Sequence[Request]:
        """Forget the steps in flight. Fail the request that was alone in `work`, or have each retried alone."""
        ...

    def reset(self) -> None:
        """Forget every request, even if another method was interrupted half-way."""
        ...


class Engine:
    """Runs the steps that a task handler schedules on an executor.

    It is not thread-safe: one thread at a time drives it. Only `failure` and `close` are for any thread.
    """

    def __init__(self, handler: TaskHandler, executor: Executor, *, overlaps_steps: bool) -> None:
        self.handler = handler
        self.last_step_error: str | None = None
        """Why a step last failed, even if its requests then succeeded alone."""
        self._executor = executor
        self._depth = 2 if overlaps_steps else 1
        self._in_flight: deque[tuple[Work, StepHandle[Any]]] = deque()

    @property
    def busy(self) -> bool:
        return self.handler.busy or bool(self._in_flight)

    def step(self) -> Sequence[Request]:
        """Advance by one step, and return the requests that have something new.

        A step that throws fails only its guilty request. `EngineDeadError` means that no step can ever run again.
        """
        while len(self._in_flight) < self._depth and (work := self.handler.next_work(in_flight=bool(self._in_flight))):
            try:
                self._in_flight.append((work, self._executor.submit(work.step, work.swaps)))
            except Exception as error:
                return self._recover(work, error)
        if not self._in_flight:
            return ()
        work, handle = self._in_flight.popleft()
        try:
            result = handle.result()
        except Exception as error:
            return self._recover(work, error)
        return self.handler.update(work, result)

    def run(self, requests: Sequence[Request]) -> Generator[Sequence[Request], None, None]:
        """Run these requests, which must be the only ones, and yield after each step. Close it to abandon them."""
        try:
            for request in requests:
                self.handler.add(request)
            while self.busy:
                yield self.step()
        except BaseException:
            # Ctrl-C can land between any two lines, so nothing that was being changed can be trusted.
            self.reset()
            raise

    def reset(self) -> None:
        self._in_flight.clear()
        self.handler.reset()

    def failure(self) -> str | None:
        """Say why the engine can no longer run, such as a worker that died while there was no work."""
        return self._executor.failure()

    def close(self) -> None:
        """End the workers, if they are other processes. A step that is waiting for them raises."""
        self._executor.close()

    def _recover(self, work: Work, error: Exception) -> Sequence[Request]:
        if isinstance(error, EngineDeadError):
            raise error
        _logger.debug("a step failed", exc_info=error)
        self.last_step_error = one_line(error)
        self._in_flight.clear()
        try:
            self._executor.recover()
        except EngineDeadError as death:
            raise death from error
        failed = self.handler.recover(work, f"the device failed to run this request: {one_line(error)}")
        if not failed:
            _logger.warning("a step failed (%s); its requests will each be retried alone", one_line(error))
        return failed
