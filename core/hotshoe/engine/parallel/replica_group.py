"""Starts a model's replicas side by side, all on one memory plan."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from typing import TypeVar

from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import DeviceError
from hotshoe.checkpoint.lora import LoraTargets
from hotshoe.engine.executor import WorkerReport
from hotshoe.engine.loop import TaskHandler
from hotshoe.engine.memory.plan import MemoryPlan, agree
from hotshoe.engine.parallel.executor import RankExecutor, assemble
from hotshoe.engine.parallel.replicated_engine import ReplicatedEngine
from hotshoe.engine.parallel.worker_group import Processes, ReplicaHosts, WorkerGroup

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")


class ReplicaGroup:
    """The start-up of several executors as one. All follow the tightest plan, so any request fits any replica."""

    def __init__(self, hosts: ReplicaHosts, args: EngineArgs) -> None:
        self._hosts = hosts
        self._args = args
        self._owner = os.getpid()
        self._processes: list[Processes] = []
        self._executors: list[RankExecutor] = []
        self._assembled: set[int] = set()
        try:
            # All are placed before any opens its device, which depends on how many share its host.
            for index in range(args.data_parallel_size):
                self._processes.append(hosts.start(index))
            self._executors = _side_by_side(self._new_executor, range(args.data_parallel_size))
        except BaseException:
            self.close()
            raise

    def report(self) -> WorkerReport:
        reports = _side_by_side(RankExecutor.report, self._executors)
        for index, report in enumerate(reports):
            if differing := [name for name, value in vars(report).items() if value != getattr(reports[0], name)]:
                raise DeviceError(f"replicas 0 and {index} differ in their {differing[0].replace('_', ' ')}")
        self._overlaps_steps = reports[0].limits.overlaps_steps
        return reports[0]

    def plan(self, requested_max_model_len: int) -> MemoryPlan:
        return agree(_side_by_side(lambda executor: executor.plan(requested_max_model_len), self._executors))

    def load(self, plan: MemoryPlan) -> MemoryPlan:
        return agree(_side_by_side(lambda executor: executor.load(plan), self._executors))

    def start(self, plan: MemoryPlan) -> None:
        self._plan = plan
        _side_by_side(lambda executor: executor.start(plan), self._executors)

    def lora_targets(self) -> LoraTargets:
        return self._executors[0].lora_targets()

    def engine(self, handler: TaskHandler) -> ReplicatedEngine:
        """Hand the replicas over to an engine."""
        executors = self._executors
        self._executors = []
        return ReplicatedEngine(handler, executors, self._plan, self.close, overlaps_steps=self._overlaps_steps)

    def close(self) -> None:
        if os.getpid() != self._owner:  # a fork's copy is being collected
            return
        for executor in self._executors:
            executor.close()
        for processes in self._processes:
            processes.end()
        self._hosts.end()

    def _new_executor(self, index: int) -> RankExecutor:
        args = replace(self._args, use_tqdm_on_load=self._args.use_tqdm_on_load and index == 0)
        return RankExecutor(partial(self._assemble, index), args)

    def _assemble(self, index: int) -> WorkerGroup:
        if index in self._assembled:
            self._processes[index] = self._hosts.start(index)
        self._assembled.add(index)
        own = self._processes[index]
        others = [placement.node for each in self._processes if each is not own for placement in each.placements]
        return assemble(lambda: own, self._args, others)


def _side_by_side(work: Callable[[ItemT], ResultT], items: Sequence[ItemT]) -> list[ResultT]:
    """The first error is raised at once. Ending the workers then ends the other threads."""
    threads = ThreadPoolExecutor(len(items), "hotshoe-replicas")
    try:
        futures = [threads.submit(work, item) for item in items]
        for future in as_completed(futures):
            future.result()
        return [future.result() for future in futures]
    finally:
        threads.shutdown(wait=False)
