"""What `hotshoe bench` can time. On both, a client sends its next request as soon as its last is answered."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from hotshoe._api.request_factory import RequestFactory
from hotshoe._types.errors import HotshoeError, one_line
from hotshoe._types.params import SamplingParams
from hotshoe.cli.remote import RefusedError, RemoteModel
from hotshoe.engine.generation.request import GenerationRequest

if TYPE_CHECKING:
    from hotshoe.engine.loop import Request

ENDPOINTS = {"completions": "completions", "chat": "chat/completions", "embeddings": "embeddings"}

_logger = logging.getLogger("hotshoe")


@dataclass
class Timing:
    """The times and token counts of one request."""

    start: float = field(default_factory=time.perf_counter)
    end: float = 0
    arrivals: list[tuple[float, int]] = field(default_factory=list)
    """When tokens came, and how many had come by then."""
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None

    def note(self, tokens_so_far: int) -> None:
        if tokens_so_far > self.output_tokens:
            self.arrivals.append((time.perf_counter(), tokens_so_far))
            self.output_tokens = tokens_so_far

    def gaps(self) -> Iterator[float]:
        """Yield the wait for each token after the first. Tokens that came together share theirs."""
        for (before, had), (after, has) in pairwise(self.arrivals):
            yield from [(after - before) / (has - had)] * (has - had)


class InProcess:
    """A model loaded in this process."""

    def __init__(self, factory: RequestFactory) -> None:
        self.model = factory.runtime.name
        self._factory = factory

    def warm_up(self, prompt: str, new_tokens: int) -> None:
        if error := self.run([prompt], new_tokens, 1)[0].error:
            raise HotshoeError(error)

    def run(self, prompts: Sequence[str], new_tokens: int, clients: int) -> list[Timing]:
        engine = self._factory.runtime.engine
        unsent = deque(prompts)
        running: dict[Request, Timing] = {}
        finished = []
        while unsent or running:
            while unsent and len(running) < clients:
                timing = Timing()
                new, timing.prompt_tokens = self._request(unsent.popleft(), new_tokens)
                running[new] = timing
                engine.add(new)
            for request in engine.step():
                timing = running[request]
                if isinstance(request, GenerationRequest):
                    timing.note(len(request.samples[0].tokens) - timing.prompt_tokens)
                if request.finished:
                    timing.end = time.perf_counter()
                    timing.error = request.error
                    finished.append(running.pop(request))
        return finished

    def _request(self, prompt: str, new_tokens: int) -> tuple[Request, int]:
        if (task := self._factory.runtime.task) != "generate":
            (pooled,) = self._factory.pool(task, [prompt], None, None)
            return pooled, len(pooled.token_ids)
        params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        (request,) = self._factory.generate([prompt], params, None)
        return request, len(request.prompt_token_ids)


class OverHttp:
    """An OpenAI-compatible server."""

    def __init__(self, url: str, endpoint: str, model: str | None, api_key: str | None) -> None:
        self._endpoint = endpoint
        self._remote = RemoteModel(url, model, api_key)
        self._beyond_openai = True
        self.model = self._remote.name

    def warm_up(self, prompt: str, new_tokens: int) -> None:
        try:
            try:
                self._send(Timing(), prompt, new_tokens)
            except RefusedError:
                self._beyond_openai = False
                self._send(Timing(), prompt, new_tokens)
                _logger.warning("the server takes only OpenAI's fields: replies may end early, and a chunk is a token")
        except self._remote.faults as error:
            raise HotshoeError(f"a request to {self._remote.base} failed: {one_line(error)}") from error

    def run(self, prompts: Sequence[str], new_tokens: int, clients: int) -> list[Timing]:
        def timed(prompt: str) -> Timing:
            timing = Timing()
            try:
                self._send(timing, prompt, new_tokens)
            except (HotshoeError, *self._remote.faults) as error:
                timing.error = one_line(error)
            timing.end = time.perf_counter()
            return timing

        pool = ThreadPoolExecutor(clients)
        try:
            return list(pool.map(timed, prompts))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            self._remote.close()

    def _send(self, timing: Timing, prompt: str, new_tokens: int) -> None:
        route = ENDPOINTS[self._endpoint]
        if self._endpoint == "embeddings":
            reply = self._remote.post(route, {"input": prompt, "encoding_format": "base64"})
            timing.prompt_tokens = (reply.get("usage") or {}).get("prompt_tokens", 0)
            return
        body: dict[str, Any] = {"max_tokens": new_tokens, "temperature": 0}
        if self._endpoint == "chat":
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            body["prompt"] = prompt
        body["stream_options"] = {"include_usage": True}
        if self._beyond_openai:
            body["ignore_eos"] = body["stream_options"]["continuous_usage_stats"] = True
        for chunk in self._remote.stream(route, body):
            _read_chunk(chunk, timing)


def _read_chunk(chunk: dict[str, Any], timing: Timing) -> None:
    """Note a streamed chunk's tokens in `timing`."""
    usage = chunk.get("usage") or {}
    choice = (chunk.get("choices") or [{}])[0]
    delta = choice.get("delta") or {}
    has_text = any([choice.get("text"), *(delta.get(key) for key in ("content", "reasoning", "reasoning_content"))])
    if choice and (has_text or usage):
        timing.note(usage.get("completion_tokens", timing.output_tokens + has_text))
    if usage:
        timing.prompt_tokens = usage.get("prompt_tokens", 0)
        timing.output_tokens = usage.get("completion_tokens", timing.output_tokens)
