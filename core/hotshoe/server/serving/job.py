"""A call's side of its requests: waiting for them, and holding what its client has not yet read."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from hotshoe._types.outputs import RequestOutput
from hotshoe.engine.background import BackgroundEngine
from hotshoe.engine.generation.request import GenerationRequest, merge_deltas
from hotshoe.engine.pooling.task import PoolingRequest
from hotshoe.server.errors import HttpError

AnyRequest = GenerationRequest | PoolingRequest


class Job:
    """One call's requests. It lives on the event loop, but for `unfinished` and `numbers`, which are the engine's."""

    def __init__(
        self,
        engine: BackgroundEngine,
        requests: Sequence[AnyRequest],
        arrival: float,
        *,
        streams: bool,
        most_unread: int,
    ) -> None:
        self.arrival = arrival
        self.streams = streams
        self.unfinished = len(requests)
        self.numbers = 0
        self._engine = engine
        self._most_unread = most_unread
        self._requests = requests
        self._woken = asyncio.Event()
        self._unread: dict[int, RequestOutput] = {}
        self._unread_tokens = 0
        self._done = False
        self._failure: HttpError | None = None

    async def wait(self) -> None:
        """Return once every request has finished, and so may be read from this thread."""
        async for _ in self.news():
            pass

    async def news(self) -> AsyncIterator[dict[int, RequestOutput]]:
        """Yield what is new, by the request's index. What a slow reader has not taken is merged."""
        while True:
            await self._woken.wait()
            self._woken.clear()
            if self._unread:
                unread, self._unread, self._unread_tokens = self._unread, {}, 0
                self._woken.set()
                yield unread
            elif self._failure:
                raise self._failure
            elif self._done:
                return

    def put(self, index: int, news: RequestOutput) -> None:
        if self._failure:
            return
        if self._unread_tokens > self._most_unread:
            self._unread = {}
            self.end(HttpError(408, f"the client left {self._unread_tokens} tokens unread (--max-buffered-tokens)"))
            return
        self._unread[index] = merge_deltas([self._unread[index], news]) if index in self._unread else news
        self._unread_tokens += sum(len(sample.token_ids) for sample in news.outputs)
        self._woken.set()

    def end(self, failure: HttpError | None = None) -> None:
        """Wake the reader for the last time, and free whatever is still running."""
        if self._done:
            return
        self._done, self._failure = True, failure
        self._woken.set()
        for request in self._requests:
            if not request.finished:
                self._engine.abort(request)
