"""One replica of a model: its engine, and the thread that waits for its steps and restarts it when it dies."""

import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass

from hotshoe._types.errors import EngineDeadError, one_line
from hotshoe.engine.loop import Engine, StepOutcome, TaskHandler
from hotshoe.engine.memory.plan import MemoryPlan
from hotshoe.engine.parallel.executor import RankExecutor

_logger = logging.getLogger("hotshoe")
_IDLE_CHECK_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 60


@dataclass
class PendingStep:
    """A step that a replica's thread waits for. Unlike a `Future`, it has no lock for Ctrl-C to leave held."""

    wait: Callable[[], StepOutcome]
    outcome: StepOutcome | None = None


class Replica:
    """Keeps one replica running. Its thread touches no request, and calls `wake` whenever it has news."""

    def __init__(
        self,
        index: int,
        executor: RankExecutor,
        plan: MemoryPlan,
        new_handler: Callable[[], TaskHandler],
        wake: Callable[[], None],
        *,
        overlaps_steps: bool,
    ) -> None:
        self.index = index
        self.restarts = 0
        self.restart_error: str | None = None
        """Why the latest restart failed, until one succeeds."""
        self._executor = executor
        self._plan = plan
        self._new_handler = new_handler
        self._overlaps_steps = overlaps_steps
        self._wake = wake
        self._closed = threading.Event()
        self._waits: queue.SimpleQueue[PendingStep] = queue.SimpleQueue()
        self.engine = self._new_engine()
        """Replaced after each restart. Until then, its `failure` says why it died."""
        threading.Thread(target=self._serve, name=f"hotshoe-replica-{index}", daemon=True).start()

    def wait_for(self, step: Callable[[], StepOutcome]) -> PendingStep:
        """Wait for a step on this replica's thread. If the replica dies first, the outcome never comes."""
        pending = PendingStep(step)
        self._waits.put(pending)
        return pending

    def close(self) -> None:
        self._closed.set()
        self._executor.close()

    def _new_engine(self) -> Engine:
        return Engine(self._new_handler(), self._executor, overlaps_steps=self._overlaps_steps)

    def _serve(self) -> None:
        while not self._closed.is_set():
            if failure := self._executor.failure():
                self._wake()
                self._restart(failure)
            else:
                self._wait_for_a_step()

    def _wait_for_a_step(self) -> None:
        try:
            pending = self._waits.get(timeout=_IDLE_CHECK_SECONDS)
        except queue.Empty:
            return
        try:
            pending.outcome = pending.wait()
        except EngineDeadError:
            pass  # the executor that the step was for says why
        except Exception as error:
            self._executor.close(one_line(error))
        self._wake()

    def _restart(self, failure: str) -> None:
        if self._closed.is_set():
            return
        _logger.warning("replica %d is being restarted: %s", self.index, failure)
        pause = 1
        while not self._closed.is_set():
            try:
                self._replace_workers()
            except Exception as error:
                self._executor.close()
                if self._closed.is_set():
                    return
                self.restart_error = one_line(error)
                _logger.error("replica %d did not restart (%s); next try in %d s", self.index, one_line(error), pause)
                self._wake()
                self._closed.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                _logger.warning("replica %d serves again", self.index)
                self._wake()
                return

    def _replace_workers(self) -> None:
        self._executor.close()
        self._executor = self._executor.successor()
        if self._closed.is_set():
            raise EngineDeadError("the engine is closed")
        self._executor.resume(self._plan)
        self.restart_error = None
        self.restarts += 1
        self.engine = self._new_engine()
