"""The step loop: schedule, run, update."""

import logging
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from hotshoe._types.errors import EngineDeadError, EngineError, one_line
from hotshoe.engine.executor import Executor
from hotshoe.engine.scheduling.sequence import Swap
from hotshoe.plugin import Step, StepHandle

_logger = logging.getLogger("hotshoe")
_NAP_SECONDS = 0.001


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


class StepOutcome(NamedTuple):
    """What came of a step: its result, or why it failed. It has no work if every request was waiting for the host."""

    work: Work | None
    result: Any = None
    error: str | None = None


class Cost(NamedTuple):
    """An estimate of the tokens that a request has yet to compute."""

    prefill: int
    decode: int = 0


class TaskHandler(Protocol):
    """The bookkeeping of one task, generation or pooling. Methods that return requests return those that changed."""

    @property
    def busy(self) -> bool: ...

    def add(self, request: Any) -> None: ...

    def abort(self, request: Any, failure: EngineError | None = None) -> None: ...

    def cost(self, request: Any) -> Cost:
        """Say what the request would take here, given what is cached."""
        ...

    def has_started(self, request: Any) -> bool: ...

    def withdraw(self, request: Any) -> None:
        """Give up an unfinished request, for another handler to add. No result of a step that it is in may follow."""
        ...

    def next_work(self, *, in_flight: bool) -> Work | None: ...

    def update(self, work: Work, result: Any) -> Sequence[Request]: ...

    def resume(self) -> Sequence[Request]:
        """Go on with the requests that were waiting for another thread's work, as `update` also does."""
        ...

    def recover(self, work: Work, reason: str) -> Sequence[Request]:
        """Forget the steps in flight. Fail the request that was alone in `work`, or have each retried alone."""
        ...

    def reset(self) -> None:
        """Forget every request, even if another method was interrupted half-way."""
        ...


class BaseEngine(ABC):
    """What runs requests: one `Engine`, or several replicas as one.

    It is not thread-safe: one thread at a time drives it. Only `wake`, `failure` and `close` are for any thread.
    """

    def __init__(self, wake: Callable[[], None] = lambda: None) -> None:
        self.wake = wake
        """Has a `step` that is only waiting return, if it can. It does not keep the engine alive."""

    @property
    @abstractmethod
    def busy(self) -> bool: ...

    @abstractmethod
    def add(self, request: Request) -> None: ...

    @abstractmethod
    def abort(self, request: Request) -> None: ...

    @abstractmethod
    def step(self) -> Sequence[Request]:
        """Advance by one step, and return the requests that have something new.

        A step that throws fails only its guilty request. `EngineDeadError` means that no step can ever run again.
        """

    @abstractmethod
    def reset(self) -> None:
        """Forget every request and every cached prefix."""

    @abstractmethod
    def failure(self) -> str | None:
        """Say why the engine can no longer run, such as a worker that died while there was no work."""

    @abstractmethod
    def close(self) -> None:
        """End the workers, if they are other processes. A step that is waiting for them raises."""

    def run(self, requests: Sequence[Request]) -> Generator[Sequence[Request], None, None]:
        """Run these requests, which must be the only ones, and yield after each step. Close it to abandon them."""
        try:
            for request in requests:
                self.add(request)
            while self.busy:
                yield self.step()
        except BaseException:
            # Ctrl-C can land between any two lines, so nothing that was being changed can be trusted.
            self.reset()
            raise


class Engine(BaseEngine):
    """Runs the steps that a task handler schedules on an executor."""

    def __init__(self, handler: TaskHandler, executor: Executor, *, overlaps_steps: bool) -> None:
        super().__init__()
        self.handler = handler
        self.last_step_error: str | None = None
        """Why a step last failed, even if its requests then succeeded alone."""
        self._executor = executor
        self._depth = 2 if overlaps_steps else 1
        self._in_flight: deque[tuple[Work, StepHandle[Any]]] = deque()

    @property
    def busy(self) -> bool:
        return self.handler.busy or bool(self._in_flight)

    def add(self, request: Request) -> None:
        self.handler.add(request)

    def abort(self, request: Request) -> None:
        self.handler.abort(request)

    def step(self) -> Sequence[Request]:
        wait = self.start_step()
        return self.finish_step(wait()) if wait else ()

    def start_step(self) -> Callable[[], StepOutcome] | None:
        """Submit work, and return what waits for the oldest step. That touches no request, so any thread may run it."""
        while len(self._in_flight) < self._depth and (work := self.handler.next_work(in_flight=bool(self._in_flight))):
            try:
                self._in_flight.append((work, self._executor.submit(work.step, work.swaps)))
            except Exception as error:
                return partial(StepOutcome, work, error=self._recover_executor(error))
        if self._in_flight:
            return partial(self._wait, *self._in_flight.popleft())
        return _nap if self.handler.busy else None

    def finish_step(self, outcome: StepOutcome) -> Sequence[Request]:
        if outcome.work is None:
            return self.handler.resume()
        if outcome.error is None:
            return self.handler.update(outcome.work, outcome.result)
        self.last_step_error = outcome.error
        self._in_flight.clear()
        failed = self.handler.recover(outcome.work, f"the device failed to run this request: {outcome.error}")
        if not failed:
            _logger.warning("a step failed (%s); its requests will each be retried alone", outcome.error)
        return failed

    def reset(self) -> None:
        self._in_flight.clear()
        self.handler.reset()

    def failure(self) -> str | None:
        return self._executor.failure()

    def close(self) -> None:
        self._executor.close()

    def _wait(self, work: Work, handle: StepHandle[Any]) -> StepOutcome:
        try:
            return StepOutcome(work, handle.result())
        except Exception as error:
            return StepOutcome(work, error=self._recover_executor(error))

    def _recover_executor(self, error: Exception) -> str:
        """Get ready for more steps, and return the error's description."""
        if isinstance(error, EngineDeadError):
            raise error
        _logger.debug("a step failed", exc_info=error)
        try:
            self._executor.recover()
        except EngineDeadError as death:
            raise death from error
        return one_line(error)


def _nap() -> StepOutcome:
    """Stand in for a step, briefly, so that a new request finds the engine free."""
    time.sleep(_NAP_SECONDS)
    return StepOutcome(None)
