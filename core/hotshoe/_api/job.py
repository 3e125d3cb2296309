"""The caller's side of requests that run on an `AsyncEngine`."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from hotshoe._types.errors import HotshoeError, InvalidRequestError, SlowReaderError
from hotshoe._types.outputs import RequestOutput
from hotshoe.engine.background import BackgroundEngine
from hotshoe.engine.generation.request import GenerationRequest, merge_deltas
from hotshoe.engine.pooling.task import PoolingRequest

AnyRequest = GenerationRequest | PoolingRequest


def prompt_length(request: AnyRequest) -> int:
    return len(request.prompt_token_ids if isinstance(request, GenerationRequest) else request.token_ids)


def sequence_count(request: AnyRequest) -> int:
    return request.params.n if isinstance(request, GenerationRequest) else 1


@dataclass(frozen=True)
class OutputLimits:
    """How much output a job may hold for its reader."""

    unread_tokens: int
    """Of a stream."""
    unstreamed_numbers: int
    """Tokens and their logprobs, of a job that does not stream and so is held whole."""


class Job:
    """Requests that were submitted together, and the output that their caller has not yet read.

    It lives on the caller's event loop. Leaving it as a context manager aborts whatever still runs.
    """

    def __init__(
        self,
        background: BackgroundEngine,
        requests: Sequence[AnyRequest],
        *,
        streams: bool,
        fails_together: bool,
        limits: OutputLimits | None,
    ) -> None:
        self.requests = requests
        self.streams = streams
        self.fails_together = fails_together
        self.loop = asyncio.get_running_loop()
        self.unfinished = len(requests)
        """Only the engine's thread changes this."""
        self._background = background
        self._limits = limits
        self._generated_numbers = 0
        self._woken = asyncio.Event()
        self._unread: dict[int, RequestOutput] = {}
        self._unread_tokens = 0
        self._ended = False
        self._failure: HotshoeError | None = None
        if not requests:
            self.end()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()

    async def wait(self) -> None:
        """Return once every request has finished, and so may be read from this thread."""
        async for _ in self._streamed():
            pass

    async def deltas(self) -> AsyncIterator[dict[int, RequestOutput]]:
        """Yield what generation requests have produced, by their index.

        What a slow reader has not taken is merged. A job that does not stream yields once, at its end.
        """
        async for deltas in self._streamed():
            yield deltas
        if not self.streams:
            yield {i: each.take_delta() for i, each in enumerate(self.requests) if isinstance(each, GenerationRequest)}

    def abort(self) -> None:
        """Have the unfinished requests finish with the reason "abort"."""
        for request in self.requests:
            if not request.finished:
                self._background.abort(request)

    def count_generated(self, tokens: int, logprobs: int | None) -> None:
        """End a job that holds too much. Called on the engine's thread."""
        if self.streams or not self._limits:
            return
        numbers_per_token = 1 if logprobs is None else 2 + logprobs
        self._generated_numbers += tokens * numbers_per_token
        if self._generated_numbers > self._limits.unstreamed_numbers:
            reason = f"the reply grew past {self._limits.unstreamed_numbers} tokens and logprobs; ask for a stream"
            self.end_soon(InvalidRequestError(reason, "stream"))

    def put(self, index: int, delta: RequestOutput) -> None:
        if self._failure:
            return
        if self._limits and self._unread_tokens > self._limits.unread_tokens:
            self._unread = {}
            self.end(SlowReaderError(f"the client left {self._unread_tokens} tokens unread"))
            return
        self._unread_tokens += sum(len(output.token_ids) for output in delta.outputs)
        if index in self._unread:
            delta = merge_deltas([self._unread[index], delta])
        self._unread[index] = delta
        self._woken.set()

    def end(self, failure: HotshoeError | None = None) -> None:
        """Wake the reader for the last time, and abort whatever still runs."""
        if self._ended:
            return
        self._ended = True
        self._failure = failure
        self._woken.set()
        self.abort()

    def end_soon(self, failure: HotshoeError | None = None) -> None:
        """`end`, for other threads."""
        call_soon(self.loop, self.end, failure)

    async def _streamed(self) -> AsyncIterator[dict[int, RequestOutput]]:
        while True:
            await self._woken.wait()
            if self._unread:
                deltas = self._unread
                self._unread = {}
                self._unread_tokens = 0
                yield deltas
            elif self._failure:
                raise self._failure
            elif self._ended:
                return
            else:
                self._woken.clear()


def call_soon(loop: asyncio.AbstractEventLoop, function: Callable[..., None], *arguments: object) -> None:
    with suppress(RuntimeError):  # the loop is closed, so nobody is listening
        loop.call_soon_threadsafe(function, *arguments)
