"""Follows each request through the engine, and adds what it did to the model's statistics."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from hotshoe._api.async_engine import Observer
from hotshoe._api.job import AnyRequest, prompt_length
from hotshoe.engine.generation.request import GenerationRequest
from hotshoe.server.metrics.statistics import Statistics

_FAILED = ("abort", "error")


@dataclass(slots=True)
class _Times:
    """When a request reached each stage, by `time.monotonic`, or 0."""

    arrival: float
    queued: float
    scheduled: float = 0.0
    first_token: float = 0.0
    latest_token: float = 0.0


class Recorder(Observer):
    """Writes one model's `Statistics`. Only `follow` runs on the event loop."""

    def __init__(self, statistics: Statistics, *, prefix_caching: bool) -> None:
        self._statistics = statistics
        self._prefix_caching = prefix_caching
        self._times: dict[AnyRequest, _Times] = {}
        self._arrivals: deque[deque[tuple[GenerationRequest, _Times]]] = deque()
        self._unscheduled: list[deque[tuple[GenerationRequest, _Times]]] = []
        """For each call, its requests that have not been admitted."""
        self._step_tokens = 0

    def follow(self, requests: Sequence[AnyRequest], arrival: float) -> None:
        """Expect requests that are about to be submitted."""
        call: deque[tuple[GenerationRequest, _Times]] = deque()
        for request in requests:
            times = _Times(arrival, queued=time.monotonic())
            self._times[request] = times
            if isinstance(request, GenerationRequest):
                call.append((request, times))
        if call:
            self._arrivals.append(call)

    def advanced(self, request: AnyRequest, new_tokens: int, step_started: float) -> None:
        times = self._times[request]
        now = time.monotonic()
        if not times.first_token:
            times.first_token = now
            times.scheduled = times.scheduled or step_started
            self._record_prompt(request, times)
        elif new_tokens:
            self._statistics.inter_token_latency_seconds.observe(now - times.latest_token)
        times.latest_token = now
        self._statistics.generation_tokens += new_tokens
        self._step_tokens += new_tokens
        if request.finished:
            del self._times[request]
            self._record_end(request, times)
            if not self._times:  # no step may follow
                self._note_scheduled(step_started)

    def stepped(self, step_started: float) -> None:
        self._note_scheduled(step_started)
        if self._step_tokens:
            self._statistics.iteration_tokens_total.observe(self._step_tokens)
            self._step_tokens = 0

    def _note_scheduled(self, step_started: float) -> None:
        """The scheduler admits a call's requests in order, so only the first of each call needs a look."""
        while self._arrivals:
            self._unscheduled.append(self._arrivals.popleft())
        for call in self._unscheduled:
            while call and (call[0][0].samples[0].cached_tokens is not None or call[0][0].finished):
                _, times = call.popleft()
                times.scheduled = times.scheduled or step_started
        self._unscheduled = [call for call in self._unscheduled if call]

    def _record_prompt(self, request: AnyRequest, times: _Times) -> None:
        if _finish_reasons(request)[0] in _FAILED:
            return
        statistics = self._statistics
        tokens = prompt_length(request)
        statistics.prompt_tokens += tokens
        self._step_tokens += tokens
        if isinstance(request, GenerationRequest):
            statistics.time_to_first_token_seconds.observe(times.first_token - times.arrival)
            statistics.prompt_tokens_cached += request.samples[0].cached_tokens or 0
            if self._prefix_caching:
                statistics.prefix_cache_queries += tokens

    def _record_end(self, request: AnyRequest, times: _Times) -> None:
        statistics = self._statistics
        reasons = _finish_reasons(request)
        statistics.finished.update(filter(None, reasons))
        if any(reason in _FAILED for reason in reasons):
            return
        prompt_tokens = prompt_length(request)
        statistics.e2e_request_latency_seconds.observe(times.latest_token - times.arrival)
        statistics.request_queue_time_seconds.observe(max(0, times.scheduled - times.queued))
        statistics.request_prefill_time_seconds.observe(times.first_token - times.scheduled)
        statistics.request_inference_time_seconds.observe(times.latest_token - times.scheduled)
        statistics.request_prompt_tokens.observe(prompt_tokens)
        if not isinstance(request, GenerationRequest):
            return
        decode_seconds = times.latest_token - times.first_token
        statistics.request_decode_time_seconds.observe(decode_seconds)
        statistics.request_generation_tokens.observe(request.generated_tokens)
        statistics.request_params_n.observe(request.params.n)
        statistics.request_params_max_tokens.observe(request.samples[0].max_length - prompt_tokens)
        later_tokens = max(len(sequence.tokens) for sequence in request.samples) - prompt_tokens - 1
        if later_tokens > 0:
            statistics.request_time_per_output_token_seconds.observe(decode_seconds / later_tokens)


def _finish_reasons(request: AnyRequest) -> list[str | None]:
    if isinstance(request, GenerationRequest):
        return [sequence.finish_reason for sequence in request.samples]
    return [request.finish_reason]
