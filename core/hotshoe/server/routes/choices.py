"""The reply that Completions and Chat Completions share: a list of choices, whole or in chunks, and their usage."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from starlette.responses import Response

from hotshoe._types.outputs import Logprob
from hotshoe.server import limits
from hotshoe.server.http.json_pieces import Repeated
from hotshoe.server.http.responses import EventStream, reply_of_size
from hotshoe.server.routes.context import Context
from hotshoe.server.routes.schemas import GenerationBody, Object, StreamOptions
from hotshoe.server.serving.generation import ChoiceUpdate, Generation, Usage

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class ChoicesReply(ABC):
    """Writes a generation's updates in OpenAI's shape."""

    def __init__(self, context: Context[Any], generation: Generation, heading: Object) -> None:
        self._body: GenerationBody = context.body
        self._model = context.model
        self._generation = generation
        self._heading = heading
        self._stream_options = self._body.stream_options or StreamOptions()
        self._has_begun = False
        self._latest_prompt_logprobs: tuple[int, Repeated] | None = None

    @abstractmethod
    def choice(self, update: ChoiceUpdate) -> Object:
        """Describe an update, as a choice of the whole reply or of a chunk."""

    def openings(self) -> list[Object]:
        """Return the choices that a stream sends ahead of its first update."""
        return []

    def about_the_prompt(self, update: ChoiceUpdate) -> Object:
        """Return fields that go beside the choices, once."""
        return {}

    async def send(self) -> Response:
        if self._body.stream:
            return EventStream(self._stream())
        updates = await self._generation.whole()
        return reply_of_size(self._numbers_in(updates), self._whole(updates))

    def spell(self, token_id: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return self._model.tokenizer.token_text(token_id)

    def prompt_token_ids(self, update: ChoiceUpdate) -> list[int] | None:
        if not self._body.return_token_ids or not update.first:
            return None
        return self._generation.requests[update.prompt_index].prompt_token_ids

    def prompt_logprobs(self, update: ChoiceUpdate) -> Repeated | None:
        """A prompt's choices come one after another, and all have the same."""
        if self._body.prompt_logprobs is None or update.prompt_logprobs is None:
            return None
        if not self._latest_prompt_logprobs or self._latest_prompt_logprobs[0] != update.prompt_index:
            self._latest_prompt_logprobs = (update.prompt_index, Repeated(update.prompt_logprobs, _described))
        return self._latest_prompt_logprobs[1]

    def _whole(self, updates: Sequence[ChoiceUpdate]) -> Object:
        return {
            **self._heading,
            "choices": (self.choice(update) for update in updates),
            "usage": self._usage(self._generation.usage),
            "service_tier": None,
            "system_fingerprint": None,
            "kv_transfer_params": None,
            **self.about_the_prompt(updates[0]),
        }

    async def _stream(self) -> AsyncGenerator[Iterable[object], None]:
        async for updates in self._generation.updates():
            chunks = self._chunks(updates)
            yield chunks if self._numbers_in(updates) > limits.NUMBERS_INLINE else list(chunks)
        if self._stream_options.include_usage:
            yield [{**self._heading, "choices": [], "usage": self._usage(self._generation.usage)}]

    def _numbers_in(self, updates: Sequence[ChoiceUpdate]) -> int:
        count = 0
        for update in updates:
            count += 1 + len(update.output.token_ids)
            if update.first and (self._body.echo or self._body.return_token_ids):
                count += len(self._generation.requests[update.prompt_index].prompt_token_ids)
            for table in (update.prompt_logprobs, update.output.logprobs):
                if table:
                    count += len(table) * len(table[-1] or ())
        return count

    def _chunks(self, updates: Sequence[ChoiceUpdate]) -> Iterator[Object]:
        for update in updates:
            if not self._has_begun:
                before_any_token = replace(update, usage=replace(update.usage, generated_tokens=0))
                yield from (self._chunk(opening, before_any_token) for opening in self.openings())
            yield self._chunk(self.choice(update), update)

    def _chunk(self, choice: Object, update: ChoiceUpdate) -> Object:
        chunk = {**self._heading, "choices": iter([choice])}
        if not self._has_begun:
            self._has_begun = True
            chunk |= self.about_the_prompt(update)
        if self._stream_options.include_usage:
            chunk["usage"] = self._usage(update.usage) if self._stream_options.continuous_usage_stats else None
        return chunk

    def _usage(self, usage: Usage) -> Object:
        written: Object = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.generated_tokens,
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        }
        if self._model.settings.enable_prompt_tokens_details:
            written["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
        if self._model.settings.engine.reasoning_parser:
            written["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
        return written


def finite(entry: Logprob) -> float:
    return max(entry.logprob, _LEAST_LOGPROB)


def _described(row: dict[int, Logprob] | None) -> Object | None:
    if not row:
        return None
    return {str(token_id): {**vars(entry), "logprob": finite(entry)} for token_id, entry in row.items()}
