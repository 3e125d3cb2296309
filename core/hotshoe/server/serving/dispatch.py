"""Between the event loop and one engine's thread: admission, accounting, and handing results over.

The kernels use every core, so waking the event loop slows the step that is running. A call that does not stream wakes
it once, at its end. Streams are woken together, and at most 50 times a second between first and last tokens.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from hotshoe._types.errors import EngineError
from hotshoe._types.outputs import RequestOutput
from hotshoe.engine.background import BackgroundEngine
from hotshoe.engine.generation.request import GenerationRequest
from hotshoe.engine.loop import Engine
from hotshoe.engine.pooling.task import PoolingRequest
from hotshoe.server import limits
from hotshoe.server.errors import HttpError
from hotshoe.server.metrics.statistics import Statistics
from hotshoe.server.serving.job import AnyRequest, Job
from hotshoe.server.settings import ModelSettings

_SECONDS_PER_STREAM = 0.002
_LEAST_INTERVAL, _MOST_INTERVAL = 0.02, 0.05
_GRAMMAR_FIELD = "structured_outputs"


class Dispatcher:
    def __init__(
        self, engine: Engine, settings: ModelSettings, statistics: Statistics, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.settings = settings
        self.statistics = statistics
        self._loop = loop
        self._preparing = 0
        # A total in and a total out, because each may then have a single writer: the event loop, and the engine.
        self._sequences_in = self._sequences_out = self._tokens_in = self._tokens_out = 0
        self._unscheduled: deque[_Follower] = deque()
        self._with_news: dict[_Follower, None] = {}
        self._next_delivery = 0.0
        self._step_tokens = 0
        self.engine = BackgroundEngine(engine, self._after_step)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Hold a place in the queue for a call that is being tokenised, so that overload is refused before that."""
        self._make_room(1, 1)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    @contextmanager
    def running(self, requests: Sequence[AnyRequest], arrival: float, *, streams: bool = False) -> Iterator[Job]:
        job = Job(self.engine, requests, arrival, streams=streams, most_unread=self.settings.max_buffered_tokens)
        followers = [_Follower(self, job, index, request) for index, request in enumerate(requests)]
        sequences, tokens = sum(each.sequences for each in followers), sum(each.prompt_tokens for each in followers)
        self._make_room(sequences, tokens)
        self._unscheduled.extend(each for each in followers if isinstance(each.request, GenerationRequest))
        try:
            self.engine.add_all((each.request, each.listen) for each in followers)
        except EngineError as error:
            raise HttpError(503, str(error)) from None
        self._sequences_in += sequences
        self._tokens_in += tokens
        try:
            yield job
        finally:
            job.end()

    def _make_room(self, sequences: int, tokens: int) -> None:
        """An empty queue takes any call, or one that is larger than the bound could never run."""
        held = self._sequences_in - self._sequences_out
        if held + self._preparing >= self.settings.max_num_queued_reqs or (
            held and held + sequences > self.settings.max_num_queued_reqs
        ):
            full = f"{held + self._preparing} requests are under way (--max-num-queued-reqs)"
        elif 0 < (held := self._tokens_in - self._tokens_out) > self.settings.max_num_queued_tokens - tokens:
            full = f"{held} prompt tokens are waiting (--max-num-queued-tokens)"
        else:
            return
        self.statistics.admission_rejections += 1
        raise HttpError(503, f"the server is overloaded: {full}; try again")

    # The rest runs on the engine's thread.

    def count_prompt(self, follower: "_Follower", *, computed: bool) -> None:
        self._tokens_out += follower.prompt_tokens
        if computed:
            self.statistics.prompt_tokens += follower.prompt_tokens
            self._step_tokens += follower.prompt_tokens

    def count_generated(self, follower: "_Follower", tokens: int) -> None:
        self.statistics.generation_tokens += tokens
        self._step_tokens += tokens
        job = follower.job
        job.numbers += tokens * follower.numbers_per_token
        if job.numbers > limits.UNSTREAMED_NUMBERS and not job.streams:
            reason = f"the reply grew past {limits.UNSTREAMED_NUMBERS} tokens and logprobs; ask for a stream"
            self.end_job(job, HttpError(400, reason, "stream"))

    def note_news(self, follower: "_Follower", *, urgent: bool) -> None:
        self._with_news[follower] = None
        if urgent:
            self._next_delivery = 0

    def note_finished(self, follower: "_Follower") -> None:
        self._sequences_out += follower.sequences
        self._forget_scheduled()
        job = follower.job
        job.unfinished -= 1
        if self._with_news.pop(follower, False) is None:
            self._deliver([follower])
        if error := follower.request.error:
            # A grammar that leads nowhere is the request's own fault, and clients retry a 500.
            own_fault = error.startswith(_GRAMMAR_FIELD)
            self.end_job(job, HttpError(400, error, _GRAMMAR_FIELD) if own_fault else HttpError(500, error))
        elif not job.unfinished:
            self.end_job(job, None)

    def end_job(self, job: Job, failure: HttpError | None) -> None:
        with suppress(RuntimeError):  # the loop is closed, so nobody is listening
            self._loop.call_soon_threadsafe(job.end, failure)

    def _after_step(self) -> None:
        self._forget_scheduled()
        if self._step_tokens:
            self.statistics.iteration_tokens_total.observe(self._step_tokens)
            self._step_tokens = 0
        if self._with_news and (now := time.monotonic()) >= self._next_delivery:
            interval = _SECONDS_PER_STREAM * len(self._with_news)
            self._next_delivery = now + min(max(interval, _LEAST_INTERVAL), _MOST_INTERVAL)
            self._deliver(list(self._with_news))
            self._with_news.clear()

    def _forget_scheduled(self) -> None:
        """The scheduler admits in order of arrival, so only the head of the queue needs a look."""
        while self._unscheduled and self._unscheduled[0].has_left_the_queue():
            self._unscheduled.popleft()

    def _deliver(self, followers: Sequence["_Follower"]) -> None:
        batch = [
            (each.job, each.index, each.request.take_delta())
            for each in followers
            if isinstance(each.request, GenerationRequest)
        ]
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(_put_all, batch)


def _put_all(batch: Sequence[tuple[Job, int, RequestOutput]]) -> None:
    for job, index, news in batch:
        job.put(index, news)


class _Follower:
    """Follows one request on the engine's thread."""

    def __init__(self, dispatcher: Dispatcher, job: Job, index: int, request: AnyRequest) -> None:
        self.job = job
        self.index = index
        self.request = request
        self.numbers_per_token = 1
        if isinstance(request, GenerationRequest):
            self._samples, self.prompt_tokens = request.samples, len(request.prompt_token_ids)
            self.numbers_per_token += 0 if request.params.logprobs is None else 1 + request.params.logprobs
        else:
            self._samples, self.prompt_tokens = [], len(request.token_ids)
        self.sequences = len(self._samples) or 1
        self._dispatcher = dispatcher
        self._generated = 0
        self._queued = time.monotonic()
        self._scheduled = self._first = self._latest = 0.0

    def has_left_the_queue(self) -> bool:
        if not self._scheduled and self._samples[0].cached_tokens is not None:
            self._scheduled = self._dispatcher.engine.step_started
        return bool(self._scheduled) or self.request.finished

    def listen(self, error: EngineError | None) -> None:
        dispatcher = self._dispatcher
        if error:
            dispatcher.end_job(self.job, HttpError(503, str(error)))
            return
        now, first = time.monotonic(), not self._first
        if first:
            self._count_prompt(now)
        generated = sum([len(sample.tokens) - sample.prompt_length for sample in self._samples])
        if generated > self._generated:
            if not first:
                dispatcher.statistics.inter_token_latency_seconds.observe(now - self._latest)
            dispatcher.count_generated(self, generated - self._generated)
        self._generated, self._latest = generated, now
        if self.job.streams and self._may_be_told():
            dispatcher.note_news(self, urgent=first)
        if self.request.finished:
            self._count_finished()
            dispatcher.note_finished(self)

    def _may_be_told(self) -> bool:
        """A stream starts with the prompt's logprobs, and another sample can overtake the one that computes them."""
        request = self.request
        if not isinstance(request, GenerationRequest) or request.error:
            return False
        return request.prompt_logprobs is None or len(request.prompt_logprobs) == self.prompt_tokens

    def _finish_reasons(self) -> list[str | None]:
        request = self.request
        return (
            [request.finish_reason] if isinstance(request, PoolingRequest) else [s.finish_reason for s in self._samples]
        )

    def _count_prompt(self, now: float) -> None:
        statistics, computed = self._dispatcher.statistics, self._finish_reasons()[0] not in ("abort", "error")
        self._first = now
        self._scheduled = self._scheduled or self._dispatcher.engine.step_started
        self._dispatcher.count_prompt(self, computed=computed)
        if computed and self._samples:
            statistics.time_to_first_token_seconds.observe(now - self.job.arrival)
            statistics.prefix_cache_queries += (
                self.prompt_tokens * self._dispatcher.settings.engine.enable_prefix_caching
            )
            statistics.prompt_tokens_cached += self._samples[0].cached_tokens or 0

    def _count_finished(self) -> None:
        statistics, reasons = self._dispatcher.statistics, self._finish_reasons()
        statistics.finished.update(filter(None, reasons))
        if "abort" in reasons or "error" in reasons:
            return
        statistics.e2e_request_latency_seconds.observe(self._latest - self.job.arrival)
        statistics.request_queue_time_seconds.observe(max(0, self._scheduled - self._queued))
        statistics.request_prefill_time_seconds.observe(self._first - self._scheduled)
        statistics.request_inference_time_seconds.observe(self._latest - self._scheduled)
        statistics.request_prompt_tokens.observe(self.prompt_tokens)
        if self._samples:
            decoding, longest = self._latest - self._first, max(len(sample.tokens) for sample in self._samples)
            statistics.request_decode_time_seconds.observe(decoding)
            statistics.request_generation_tokens.observe(self._generated)
            statistics.request_params_n.observe(self.sequences)
            statistics.request_params_max_tokens.observe(self._samples[0].max_length - self.prompt_tokens)
            if (later_tokens := longest - self.prompt_tokens - 1) > 0:
                statistics.request_time_per_output_token_seconds.observe(decoding / later_tokens)
