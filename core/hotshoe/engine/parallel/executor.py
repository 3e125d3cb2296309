"""The `Executor` whose model is in other processes."""

import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import DeviceError, EngineDeadError, HotshoeError, one_line
from hotshoe.engine.executor import WorkerReport
from hotshoe.engine.memory.plan import MemoryPlan, agree
from hotshoe.engine.parallel.messages import Rendezvous
from hotshoe.engine.parallel.worker_group import Processes, SilenceError, WorkerGroup
from hotshoe.engine.scheduling.sequence import Swap
from hotshoe.plugin import GenerationResult, Step, StepHandle

_logger = logging.getLogger("hotshoe")

# Collectives keep ranks within a layer of each other, so one that is this far behind another's fault is stuck.
_SETTLING_SECONDS = 5


def assemble(start_processes: Callable[[], Processes], args: EngineArgs) -> WorkerGroup:
    """Start the ranks, and have them open their devices and form a process group."""
    processes = start_processes()
    workers = WorkerGroup(processes)
    try:
        store = (
            processes.store_file
            or workers.call("reserve_port", [placement.host for placement in processes.placements])[0]
        )
        options, level = dict(args.additional_config or {}), _logger.getEffectiveLevel()
        workers.call("open", Rendezvous(placements=processes.placements, options=options, store=store, log_level=level))
        workers.call("join")
    except BaseException:
        workers.close()
        raise
    return workers


class RankExecutor:
    """Its ranks end when it is closed or collected."""

    def __init__(self, hire: Callable[[], WorkerGroup], args: EngineArgs) -> None:
        self._hire = hire
        self._args = args
        self._steps = 0
        self._closed: str | None = None
        self._disturbed = False
        """Whether a step has failed, and the ranks are not yet known to be in step again."""
        self._workers = hire()
        self._dismiss = weakref.finalize(self, self._workers.close)

    def report(self) -> WorkerReport:
        reports: list[WorkerReport] = self._workers.call("build", self._args)
        for rank, report in enumerate(reports):
            for name, value in vars(report).items():
                if value != (first := getattr(reports[0], name)):
                    raise DeviceError(f"ranks 0 and {rank} differ in their {name.replace('_', ' ')}: {first}; {value}")
        return reports[0]

    def plan(self, requested_max_model_len: int) -> MemoryPlan:
        return agree(self._workers.call("plan", requested_max_model_len))

    def load(self, plan: MemoryPlan) -> MemoryPlan:
        return agree(self._workers.call("load", plan))

    def start(self, plan: MemoryPlan) -> None:
        self._plan = plan
        self._workers.call("start", plan)

    def submit(self, step: Step, swaps: Sequence[Swap]) -> StepHandle[Any]:
        if self._disturbed:  # Ctrl-C cut the recovery short
            self.recover()
        if self._closed:
            raise EngineDeadError(self._closed)
        self._steps += 1
        self._workers.send("submit", self._steps, step, swaps)
        return _Pending(self._result, self._steps)

    def recover(self) -> None:
        self._disturbed = True
        if failure := self.failure():
            raise EngineDeadError(failure)
        if not self._dismiss.alive or not self._in_step():
            self._restart()
        self._disturbed = False

    def failure(self) -> str | None:
        # A workers that was dismissed for a restart has not failed.
        workers, dismiss = self._workers, self._dismiss
        return self._closed or (workers.failure if dismiss.alive and workers is self._workers else None)

    def close(self, reason: str = "the engine is closed") -> None:
        self._closed = self.failure() or reason
        self._workers.close(self._closed)

    def _result(self, number: int) -> Any:
        seconds = self._args.step_timeout
        try:
            result, *others = self._workers.call("result", number, seconds=seconds)
        except SilenceError as silent:
            self.close(f"a worker has hung: {silent} did not finish a step within step_timeout={seconds:g} seconds")
            raise EngineDeadError(self._closed) from None
        if isinstance(result, GenerationResult):
            return replace(result, finite=np.logical_and.reduce([result.finite, *others]))
        return result

    def _in_step(self) -> bool:
        """No collective may start until every rank has left the failed step's. Then one shows that they pair up."""
        try:
            self._workers.call("settle", seconds=_SETTLING_SECONDS)
            self._workers.call("recover", seconds=_SETTLING_SECONDS)
        except (SilenceError, DeviceError):
            return False
        return True

    def _restart(self) -> None:
        """Not every backend can abandon a collective, and graphs hold on to their group. New processes always work."""
        _logger.warning("a failed step has left the ranks out of step, so they are being restarted")
        self._dismiss()
        try:
            self._workers = self._hire()
            self._dismiss = weakref.finalize(self, self._workers.close)
            if self._closed:
                raise EngineDeadError(self._closed)
            self.report()
            self.plan(self._plan.max_model_len)
            self.load(self._plan)
            self.start(self._plan)
        except (HotshoeError, OSError) as error:
            self.close(f"the workers could not be restarted after a failed step: {one_line(error)}")
            raise EngineDeadError(self._closed) from error
        except BaseException:
            self._dismiss()
            raise


@dataclass(frozen=True)
class _Pending:
    read: Callable[[int], Any]
    number: int

    def result(self) -> Any:
        return self.read(self.number)
