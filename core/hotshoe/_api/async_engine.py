"""The bridge between event loops and an engine's thread, which `AsyncLLM` and the server share.

The kernels use every core, so waking an event loop slows the step that is running. A job that does not stream wakes
its loop once, at its end. Streams are woken together, after a step.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from hotshoe._api.job import AnyRequest, Job, OutputLimits, call_soon
from hotshoe._api.request_factory import RequestFactory
from hotshoe._types.errors import EngineDeadError
from hotshoe._types.outputs import RequestOutput
from hotshoe.engine.background import BackgroundEngine
from hotshoe.engine.generation.request import GenerationRequest
from hotshoe.engine.load import EngineLoad, loads_of

_SECONDS_PER_STREAM = 0.002
_SHORTEST_INTERVAL = 0.02
_LONGEST_INTERVAL = 0.05


class Observer:
    """Watches an engine's work, on the engine's thread. A subclass overrides what it needs."""

    def advanced(self, request: AnyRequest, new_tokens: int, step_started: float) -> None:
        """A request has new tokens, or has finished."""

    def stepped(self, step_started: float) -> None:
        """A step has ended, and `advanced` has been called for its requests."""


@dataclass(eq=False, slots=True)
class _Member:
    """One request of a job."""

    job: Job
    index: int
    request: AnyRequest
    generated_tokens: int = 0
    has_streamed: bool = False


class AsyncEngine:
    """A loaded model that runs on a thread of its own. `factory` makes its requests, and `submit` runs them.

    With `paces_streams`, a stream is woken at most 50 times a second between its first and last tokens.
    """

    def __init__(
        self, factory: RequestFactory, observers: Sequence[Observer] = (), *, paces_streams: bool = False
    ) -> None:
        self.factory = factory
        self._engine = factory.runtime.engine
        self._observers = observers
        self._paces_streams = paces_streams
        self._undelivered: dict[_Member, None] = {}
        self._next_delivery = 0.0
        self.background = BackgroundEngine(self._engine, self._after_step)

    def submit(
        self,
        requests: Sequence[AnyRequest],
        *,
        streams: bool = False,
        fails_together: bool = True,
        limits: OutputLimits | None = None,
    ) -> Job:
        """Start requests between the same two steps. With `fails_together`, one that fails ends the job."""
        job = Job(self.background, requests, streams=streams, fails_together=fails_together, limits=limits)
        members = [_Member(job, index, request) for index, request in enumerate(requests)]
        self.background.add((member.request, partial(self._listen, member)) for member in members)
        return job

    def loads(self) -> list[EngineLoad]:
        return loads_of(self._engine)

    def close_workers(self) -> None:
        """End the worker processes, if there are any, even while a step waits for them."""
        self._engine.close()

    # The rest runs on the engine's thread.

    def _listen(self, member: _Member, death: EngineDeadError | None) -> None:
        job = member.job
        request = member.request
        if death:
            job.end_soon(death)
            return
        new_tokens = 0
        if isinstance(request, GenerationRequest):
            new_tokens = request.generated_tokens - member.generated_tokens
            member.generated_tokens += new_tokens
            job.count_generated(new_tokens, request.params.logprobs)
        for observer in self._observers:
            observer.advanced(request, new_tokens, self.background.step_started)
        if request.finished:
            self._finish(member)
        elif job.streams and _has_scored_prompt(request):
            self._undelivered[member] = None
            if not member.has_streamed:
                self._next_delivery = 0

    def _finish(self, member: _Member) -> None:
        job = member.job
        job.unfinished -= 1
        self._undelivered.pop(member, None)
        if member.request.failure and job.fails_together:
            job.end_soon(member.request.failure)
            return
        if job.streams:
            _deliver([member])
        if not job.unfinished:
            job.end_soon()

    def _after_step(self) -> None:
        for observer in self._observers:
            observer.stepped(self.background.step_started)
        now = time.monotonic()
        if not self._undelivered or now < self._next_delivery:
            return
        if self._paces_streams:
            interval = _SECONDS_PER_STREAM * len(self._undelivered)
            self._next_delivery = now + min(max(interval, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        _deliver(self._undelivered)
        self._undelivered.clear()


def _has_scored_prompt(request: AnyRequest) -> bool:
    """A stream starts with the prompt's logprobs, and another sample can overtake the one that computes them."""
    if not isinstance(request, GenerationRequest):
        return False
    return request.prompt_logprobs is None or len(request.prompt_logprobs) == len(request.prompt_token_ids)


def _deliver(members: Iterable[_Member]) -> None:
    """Hand over the requests' deltas, waking each event loop once."""
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[tuple[_Member, RequestOutput]]] = defaultdict(list)
    for member in members:
        if isinstance(member.request, GenerationRequest):
            member.has_streamed = True
            by_loop[member.job.loop].append((member, member.request.take_delta()))
    for loop, deltas in by_loop.items():
        call_soon(loop, _put_all, deltas)


def _put_all(deltas: Iterable[tuple[_Member, RequestOutput]]) -> None:
    for member, delta in deltas:
        member.job.put(member.index, delta)
