"""Data parallelism: one engine in front of several replicas of a model.

Each replica has its own scheduler and KV cache, and only its model runs in other processes. Requests stay in this one,
on the thread that calls `step`. So a request needs nothing of its own to run on a replica, and outlives one that dies.
"""

import contextlib
import copy
import queue
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from hotshoe._types.errors import EngineDeadError, EngineError
from hotshoe.engine.loop import BaseEngine, Engine, Request, TaskHandler
from hotshoe.engine.memory.plan import MemoryPlan
from hotshoe.engine.parallel.executor import RankExecutor
from hotshoe.engine.parallel.replica import PendingStep, Replica

# Computing a cached prefix again wastes the work, where a busier replica only delays it.
_PREFILL_WEIGHT = 4
# Each replica times its own steps, and the caller must not take one that hangs for a stall of all.
_LONGEST_WAIT_SECONDS = 0.1


class Route:
    """The requests that were sent to one replica, and its step under way."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.engine: Engine | None = replica.engine
        """None while the replica is down."""
        self.requests: dict[Request, int] = {}
        """Each one's estimated tokens of work, oldest first."""
        self.load = 0
        self.finished_requests = 0
        self.step: PendingStep | None = None

    def remove(self, request: Request) -> None:
        self.load -= self.requests.pop(request)

    def clear(self) -> None:
        self.requests = {}
        self.load = 0
        self.step = None


class ReplicatedEngine(BaseEngine):
    """Sends each request to the replica that should finish it first, and runs the replicas' steps side by side.

    `handler` is an empty one, which each replica gets a copy of. The workers end when this is closed or collected.
    """

    def __init__(
        self,
        handler: TaskHandler,
        executors: Sequence[RankExecutor],
        plan: MemoryPlan,
        after_closing: Callable[[], None],
        *,
        overlaps_steps: bool,
    ) -> None:
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()
        super().__init__(wake=partial(self._news.put, None))
        self._empty_handler = handler
        new_handler = partial(copy.deepcopy, handler)
        replicas = [
            Replica(index, executor, plan, new_handler, self.wake, overlaps_steps=overlaps_steps)
            for index, executor in enumerate(executors)
        ]
        self._close = weakref.finalize(self, _close_all, replicas, after_closing)
        self.routes = [Route(replica) for replica in replicas]
        self._unrouted: deque[Request] = deque()
        """These wait for any replica to be up."""
        self._survivors: weakref.WeakSet[Request] = weakref.WeakSet()
        """These were running on a replica when it died."""

    @property
    def busy(self) -> bool:
        return bool(self._unrouted) or any(route.step or (route.engine and route.engine.busy) for route in self.routes)

    def add(self, request: Request) -> None:
        self._unrouted.append(request)

    def abort(self, request: Request) -> None:
        for route in self.routes:
            if route.engine and request in route.requests:
                route.engine.abort(request)
                route.remove(request)
                return
        self._empty_handler.abort(request)

    def step(self) -> Sequence[Request]:
        """Start a step on each idle replica, and return the requests that have something new from any replica."""
        if failure := self.failure():
            raise EngineDeadError(failure)
        changed = [request for route in self.routes for request in self._follow_replica(route)]
        self._route_new_requests()
        for route in self.routes:
            if self._start_step(route):
                self._share_waiting_requests(route)
        if self.busy:
            self._wait_for_news()
        for route in self.routes:
            changed += self._finish_step(route)
        return changed

    def reset(self) -> None:
        self._unrouted.clear()
        for route in self.routes:
            route.clear()
            if route.engine:
                route.engine.reset()

    def failure(self) -> str | None:
        if not self._close.alive:
            return "the engine is closed"
        errors = [route.replica.restart_error for route in self.routes]
        return f"every replica has died, and none could be restarted: {errors[0]}" if all(errors) else None

    def close(self) -> None:
        self._close()
        self.wake()

    def _follow_replica(self, route: Route) -> list[Request]:
        """Take note of a replica's death or restart. Returns the requests that fail for it."""
        failed = []
        if route.engine and (death := route.engine.failure()):
            failed = self._take_back_requests(route, route.engine.handler, death)
            route.engine = None
        latest = route.replica.engine
        if route.engine is None and not latest.failure():
            route.engine = latest
        return failed

    def _take_back_requests(self, route: Route, handler: TaskHandler, death: str) -> list[Request]:
        """A dead replica's requests go on elsewhere from their last token, as they would after preemption.

        One of them may be the cause, so none is given the chance to bring down a third replica.
        """
        requests = list(route.requests)
        running = [request for request in requests if handler.has_started(request)]
        for request in requests:
            handler.withdraw(request)
        failed = [request for request in running if request in self._survivors]
        for request in failed:
            handler.abort(request, EngineError(f"two replicas have died while running this request: {death}"))
        self._survivors.update(running)
        self._unrouted.extendleft(reversed(requests))
        route.clear()
        return failed

    def _route_new_requests(self) -> None:
        while self._unrouted and any(route.engine for route in self.routes):
            request = self._unrouted.popleft()
            if not request.finished:
                _send(request, self._best_route(request))

    def _best_route(self, request: Request) -> Route:
        """Of equal ones, the request stays where it is."""
        estimates = {}
        for route in sorted(self.routes, key=lambda route: request not in route.requests):
            if route.engine:
                others = route.load - route.requests.get(request, 0)
                estimates[route] = others + _PREFILL_WEIGHT * route.engine.handler.cost(request).prefill
        return min(estimates, key=estimates.__getitem__)

    def _share_waiting_requests(self, route: Route) -> None:
        """Route again what a replica's step had no room for, since others may have emptied or come back meanwhile."""
        while route.engine and route.requests:
            newest = next(reversed(route.requests))
            if route.engine.handler.has_started(newest):
                return
            best = self._best_route(newest)
            if best is route:
                return
            route.engine.handler.withdraw(newest)
            route.remove(newest)
            _send(newest, best)
            self.wake()

    def _start_step(self, route: Route) -> bool:
        engine = route.engine
        if engine is None or route.step or not engine.busy:
            return False
        try:
            step = engine.start_step()
        except EngineDeadError:
            if not engine.failure():
                raise
            self.wake()
            return False
        route.step = route.replica.wait_for(step) if step else None
        return step is not None

    def _wait_for_news(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._news.get(timeout=_LONGEST_WAIT_SECONDS)
            while True:
                self._news.get_nowait()

    def _finish_step(self, route: Route) -> Sequence[Request]:
        if not (route.engine and route.step and route.step.outcome):
            return ()
        changed = route.engine.finish_step(route.step.outcome)
        route.step = None
        for request in changed:
            if request.finished:
                route.remove(request)
                route.finished_requests += 1
        return changed


def _send(request: Request, route: Route) -> None:
    assert route.engine
    tokens = sum(route.engine.handler.cost(request))
    route.engine.add(request)
    route.requests[request] = tokens
    route.load += tokens


def _close_all(replicas: Sequence[Replica], after_closing: Callable[[], None]) -> None:
    for replica in replicas:
        replica.close()
    after_closing()
