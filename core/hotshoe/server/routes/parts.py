"""The reply that Responses and Messages share: parts that open, grow and close, one after another."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from starlette.responses import Response

from hotshoe.server import limits
from hotshoe.server.errors import HttpError
from hotshoe.server.http.responses import NamedEventStream, reply_of_size
from hotshoe.server.routes.schemas import Object
from hotshoe.server.serving.generation import ChoiceUpdate, Generation
from hotshoe.text.reply import Event, Reasoning, ToolCall

PartKind = Literal["text", "reasoning", "tool_call"]


@dataclass
class Part:
    """A run of text, a run of reasoning, or one tool call, whose text is its arguments."""

    index: int
    kind: PartKind
    tool_name: str = ""
    pieces: list[str] = field(default_factory=list)
    state: Literal["open", "complete", "cut"] = "open"

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class PartsReply(ABC):
    """Groups a generation's events into parts. A subclass says what its protocol streams at each turn of them."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.parts: list[Part] = []
        self.last_update: ChoiceUpdate | None = None

    @abstractmethod
    def began(self) -> Iterator[Object]: ...

    @abstractmethod
    def opened(self, part: Part) -> Iterator[Object]: ...

    @abstractmethod
    def grew(self, part: Part, piece: str) -> Iterator[Object]: ...

    @abstractmethod
    def closed(self, part: Part) -> Iterator[Object]: ...

    @abstractmethod
    def ended(self, whole: Object) -> Iterator[Object]: ...

    @abstractmethod
    def failed(self, error: HttpError) -> Iterator[Object]: ...

    @abstractmethod
    async def whole(self) -> Object:
        """Describe the finished reply. It is called once, whether or not the reply is streamed."""

    @property
    def was_cut(self) -> bool:
        return self.last_update is not None and self.last_update.output.finish_reason == "length"

    async def send(self, *, stream: bool) -> Response:
        if stream:
            return NamedEventStream(self._stream())
        self._take(await self.generation.whole())
        return reply_of_size(self._tokens(), await self.whole())

    async def _stream(self) -> AsyncGenerator[Iterable[Object], None]:
        yield self._batch(self.began())
        try:
            async for updates in self.generation.updates():
                yield self._take(updates)
        except Exception as error:
            yield list(self.failed(HttpError.of(error)))
        else:
            yield self._batch(self.ended(await self.whole()))

    def _tokens(self) -> int:
        """Say how large a description of the whole reply may be. It may repeat the instructions and the tools."""
        usage = self.generation.usage
        return usage.prompt_tokens + usage.generated_tokens

    def _batch(self, events: Iterator[Object]) -> Iterable[Object]:
        return events if self._tokens() > limits.NUMBERS_INLINE else list(events)

    def _take(self, updates: Sequence[ChoiceUpdate]) -> list[Object]:
        """Add to the parts, and return what a stream says of that."""
        written: list[Object] = []
        for update in updates:
            self.last_update = update
            for event in update.events:
                written += self._add(event)
            if update.output.finished():
                if not self.parts:  # clients expect something to read
                    written += self._open("text")
                self.parts[-1].state = "cut" if self.was_cut else "complete"
                written += self.closed(self.parts[-1])
        return written

    def _add(self, event: Event) -> Iterator[Object]:
        if isinstance(event, ToolCall):
            piece = event.arguments
            if event.name is not None:
                yield from self._open("tool_call", event.name)
        else:
            piece = event.text
            kind: PartKind = "reasoning" if isinstance(event, Reasoning) else "text"
            if piece and (not self.parts or self.parts[-1].kind != kind):
                yield from self._open(kind)
        if piece:
            self.parts[-1].pieces.append(piece)
            yield from self.grew(self.parts[-1], piece)

    def _open(self, kind: PartKind, tool_name: str = "") -> Iterator[Object]:
        if self.parts:
            self.parts[-1].state = "complete"
            yield from self.closed(self.parts[-1])
        self.parts.append(Part(len(self.parts), kind, tool_name))
        yield from self.opened(self.parts[-1])
