"""The `Executor` whose model is in other processes."""

import logging
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import DeviceError, EngineDeadError, HotshoeError, InsufficientMemoryError, one_line
from hotshoe.engine.executor import WorkerReport
from hotshoe.engine.memory.plan import MemoryPlan, agree
from hotshoe.engine.parallel.messages import Rendezvous
from hotshoe.engine.parallel.worker_group import Processes, SilenceError, WorkerGroup
from hotshoe.engine.scheduling.sequence import Swap
from hotshoe.plugin import GenerationResult, Step, StepHandle

if TYPE_CHECKING:
    from hotshoe.checkpoint.lora import LoraTargets

_logger = logging.getLogger("hotshoe")

# Collectives keep ranks within a layer of each other, so one that is this far behind another's fault is stuck.
_SETTLING_SECONDS = 5


def assemble(
    start_processes: Callable[[], Processes], args: EngineArgs, other_replicas: Sequence[str] = ()
) -> WorkerGroup:
    """Start the ranks, and have them open their devices and form a process group."""
    processes = start_processes()
    workers = WorkerGroup(processes)
    try:
        hosts = [placement.host for placement in processes.placements]
        store = processes.store_file or workers.call("reserve_port", hosts)[0]
        rendezvous = Rendezvous(
            placements=processes.placements,
            options=dict(args.additional_config or {}),
            store=store,
            log_level=_logger.getEffectiveLevel(),
            other_replicas=tuple(other_replicas),
        )
        workers.call("open", rendezvous)
        workers.call("join")
    except BaseException:
        workers.close()
        raise
    return workers


class RankExecutor:
    """Runs each step on every rank of a `WorkerGroup`.

    Its ranks end when it is closed or collected.
    """

    def __init__(self, start_workers: Callable[[], WorkerGroup], args: EngineArgs) -> None:
        self._start_workers = start_workers
        self._args = args
        self._steps = 0
        self._closed: str | None = None
        self._disturbed = False
        """Whether a step has failed, and the ranks are not yet known to be in step again."""
        self._workers = start_workers()
        self._stop_workers = weakref.finalize(self, self._workers.close)

    def report(self) -> WorkerReport:
        reports: list[WorkerReport] = self._workers.call("build", self._args)
        for rank, report in enumerate(reports):
            for name, value in vars(report).items():
                first = getattr(reports[0], name)
                if value != first:
                    raise DeviceError(f"ranks 0 and {rank} differ in their {name.replace('_', ' ')}: {first}; {value}")
        return reports[0]

    def plan(self, requested_max_model_len: int) -> MemoryPlan:
        return agree(self._workers.call("plan", requested_max_model_len))

    def load(self, plan: MemoryPlan) -> MemoryPlan:
        return agree(self._workers.call("load", plan))

    def start(self, plan: MemoryPlan) -> None:
        self._plan = plan
        self._workers.call("start", plan)

    def lora_targets(self) -> "LoraTargets":
        targets: LoraTargets = self._workers.call("lora_targets")[0]
        return targets

    def successor(self) -> "RankExecutor":
        """Start new workers in the place of these."""
        return RankExecutor(self._start_workers, self._args)

    def resume(self, plan: MemoryPlan) -> None:
        """Take new workers through start-up, on the plan that those before them had."""
        self.report()
        # An even share of what is free would count the memory of the host's other replicas a second time.
        with suppress(InsufficientMemoryError):
            self.plan(plan.max_model_len)
        self.load(plan)
        self.start(plan)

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
        if not self._stop_workers.alive or not self._in_step():
            self._restart()
        self._disturbed = False

    def failure(self) -> str | None:
        # Workers that were stopped for a restart have not failed.
        workers = self._workers
        stop_workers = self._stop_workers
        if self._closed:
            return self._closed
        if stop_workers.alive and workers is self._workers:
            return workers.failure
        return None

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
        """Say whether the ranks' collectives still pair up after a failed step.

        No collective may start until every rank has left the failed step's. Then one shows that they pair up.
        """
        try:
            self._workers.call("settle", seconds=_SETTLING_SECONDS)
            self._workers.call("recover", seconds=_SETTLING_SECONDS)
        except (SilenceError, DeviceError):
            return False
        return True

    def _restart(self) -> None:
        """Replace the workers with new ones.

        Not every backend can abandon a collective, and graphs hold on to their group. New processes always work.
        """
        _logger.warning("a failed step has left the ranks out of step, so they are being restarted")
        self._stop_workers()
        try:
            self._workers = self._start_workers()
            self._stop_workers = weakref.finalize(self, self._workers.close)
            if self._closed:
                raise EngineDeadError(self._closed)
            self.resume(self._plan)
        except (HotshoeError, OSError) as error:
            self.close(f"the workers could not be restarted after a failed step: {one_line(error)}")
            raise EngineDeadError(self._closed) from error
        except BaseException:
            self._stop_workers()
            raise


@dataclass(frozen=True)
class _Pending:
    """The handle of a step that the ranks are running."""

    read: Callable[[int], Any]
    number: int

    def result(self) -> Any:
        return self.read(self.number)
