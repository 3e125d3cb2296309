"""How each family of models marks what it thinks, and the readers that tell that from the answer."""

import enum
import re
from collections.abc import Iterable
from dataclasses import dataclass

from hotshoe._types import vllm_compat
from hotshoe.text import declared_formats
from hotshoe.text.reply import Event, Reasoning, ReplyReader, Text, find_marker
from hotshoe.text.tokenizer import Tokenizer


class Phase(enum.Enum):
    """Where a reply stands."""

    START = enum.auto()
    """It may yet begin with reasoning."""
    REASONING = enum.auto()
    ANSWER = enum.auto()


@dataclass(frozen=True)
class ReasoningFormat:
    """Reasoning stands between two markers, at the start of a reply."""

    opening: str
    closing: str
    gaps: tuple[str, ...] = ("", "\n", "\n\n")
    """What may come after `closing`."""
    answer_opening: str = ""
    inner_markers: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opening, self.closing, *self.gaps, self.answer_opening, *self.inner_markers)

    def phase_after(self, prompt_end: str, prefill: str = "") -> Phase:
        """Say where a reply starts. `prefill` is the part of it that the client wrote, with which the prompt ends."""
        if prefill.strip():
            return Phase.REASONING if prefill.rfind(self.opening) > prefill.rfind(self.closing) else Phase.ANSWER
        if prompt_end.rstrip().endswith(self.opening):
            return Phase.REASONING
        if prompt_end.rstrip().endswith(self.answer_opening or self.closing):
            return Phase.ANSWER
        return Phase.START


HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    gaps=("<|start|>assistant",),
    answer_opening="<|channel|>final<|message|>",
    inner_markers=("<|constrain|>", "<|call|>", "<|return|>"),
)
_FAMILIES = {
    "harmony": HARMONY,
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "think": ReasoningFormat("<think>", "</think>"),
}


def reasoning_format(parser: str | None, template: str, tokenizer: Tokenizer) -> ReasoningFormat | None:
    """Return the format that vLLM's parser of this name reads, or else the one that the checkpoint shows."""
    if parser in vllm_compat.REASONING_PARSERS:
        return _FAMILIES[vllm_compat.REASONING_PARSERS[parser]]
    for candidate in _FAMILIES.values():
        if candidate.answer_opening:  # other families end their turns with the same token
            shown = candidate.answer_opening in template
        else:
            shown = any(
                each in template or each in tokenizer.added_texts for each in (candidate.opening, candidate.closing)
            )
        if shown:
            return candidate
    declared = declared_formats.reasoning_markers(tokenizer)
    return ReasoningFormat(*declared) if declared else None


class ReasoningReader(ReplyReader):
    """Takes the reasoning off the start of a reply, and has another reader read the answer.

    If it `splits`, the markers and the line breaks beside them are dropped. If not, all of that is `Text`.
    """

    def __init__(self, markers: ReasoningFormat, phase: Phase, answer: ReplyReader, *, splits: bool) -> None:
        self._markers = markers
        self._phase = phase
        self._answer = answer
        self._splits = splits
        self._unread = ""
        self._after_marker = phase is Phase.REASONING

    def read(self, text: str, *, last: bool) -> list[Event]:
        self._unread += text
        events: list[Event] = []
        if self._phase is Phase.START:
            events += self._read_start(last)
        if self._phase is Phase.REASONING:
            events += self._read_reasoning(last)
        if self._phase is Phase.ANSWER:
            self._skip_line_breaks()
            if self._unread or last:
                events += self._answer.read(self._take(len(self._unread)), last=last)
            self.chosen_calls = self._answer.chosen_calls
        return events

    def _read_start(self, last: bool) -> list[Event]:
        opening = self._markers.opening
        start = self._unread.lstrip()
        if start.startswith(opening):
            return self._enter(Phase.REASONING, len(self._unread) - len(start) + len(opening))
        if last or not opening.startswith(start):
            self._phase = Phase.ANSWER
        return []

    def _read_reasoning(self, last: bool) -> list[Event]:
        self._skip_line_breaks()
        end, closing = find_marker(self._unread, (self._markers.closing,), last=last)
        thought = self._take(len(self._unread[:end].rstrip("\n")) if self._splits else end)
        events: list[Event] = []
        if thought:
            events.append(Reasoning(thought) if self._splits else Text(thought))
        if closing:
            events += self._enter(Phase.ANSWER, end - len(thought) + len(closing))
        return events

    def _enter(self, phase: Phase, marker_length: int) -> list[Event]:
        self._phase = phase
        self._after_marker = True
        marker = self._take(marker_length)
        return [] if self._splits else [Text(marker)]

    def _skip_line_breaks(self) -> None:
        if self._after_marker and self._splits:
            self._unread = self._unread.lstrip("\n")
            self._after_marker = not self._unread

    def _take(self, length: int) -> str:
        taken = self._unread[:length]
        self._unread = self._unread[length:]
        return taken


class HarmonyReader(ReplyReader):
    """Reads gpt-oss's replies, which are a run of messages, each with a header that names its channel."""

    _HEADER_STARTS = ("<|start|>", "<|channel|>", "to=")
    _HEADER_END = "<|message|>"
    _MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
    _RECIPIENT = re.compile(r"\bto=([^\s<]+)")

    def __init__(self, phase: Phase, answer: ReplyReader, *, splits: bool) -> None:
        self._phase = phase
        """`START` is before each message's header."""
        self._answer = answer
        self._thought: type[Reasoning | Text] = Reasoning if splits else Text
        self._unread = ""
        self._events: list[Event] = []

    def read(self, text: str, *, last: bool) -> list[Event]:
        self._unread += text
        while self._read_header(last) if self._phase is Phase.START else self._read_body(last):
            pass
        if last:
            self._events += self._answer.read("", last=True)
        self.chosen_calls = self._answer.chosen_calls
        events = self._events
        self._events = []
        return events

    def _read_header(self, last: bool) -> bool:
        start = self._unread.lstrip()
        if not start.startswith(self._HEADER_STARTS):
            if not last and any(each.startswith(start) for each in self._HEADER_STARTS):
                return False
            self._phase = Phase.ANSWER  # as when a grammar has left no room for a header
            return True
        header, found, body = start.partition(self._HEADER_END)
        if not found:
            return False
        self._unread = body
        self._phase = Phase.ANSWER
        if recipient := self._RECIPIENT.search(header):
            self._events += self._answer.read(f"<|channel|>commentary to={recipient[1]}<|message|>", last=False)
        elif "<|channel|>analysis" in header:
            self._phase = Phase.REASONING
        return True

    def _read_body(self, last: bool) -> bool:
        end, marker = find_marker(self._unread, self._MESSAGE_ENDS, last=last)
        if end and self._phase is Phase.REASONING:
            self._events.append(self._thought(self._unread[:end]))
        elif end:
            self._events += self._answer.read(self._unread[:end], last=False)
        self._unread = self._unread[end + len(marker or "") :]
        if marker:
            self._phase = Phase.START
        return marker is not None


class ReasoningCounter:
    """Counts the tokens of one reply's reasoning, with its markers."""

    def __init__(self, markers: ReasoningFormat, phase: Phase) -> None:
        self._markers = markers
        self._phase = phase
        self._recent = ""
        self._uncounted = 0

    def count(self, token_texts: Iterable[str]) -> int:
        """Take the next tokens, and return how many more are now known to be reasoning."""
        opening = self._markers.opening
        closing = self._markers.closing
        counted = 0
        for text in token_texts:
            if self._phase is Phase.ANSWER:
                break
            self._uncounted += 1
            self._recent += text
            if self._phase is Phase.START:
                self._recent = self._recent.lstrip()
                if self._recent.startswith(opening):
                    self._phase = Phase.REASONING
                elif not opening.startswith(self._recent):
                    self._phase = Phase.ANSWER
            if self._phase is Phase.REASONING:
                counted += self._uncounted
                self._uncounted = 0
                if closing in self._recent:
                    self._phase = Phase.ANSWER
                self._recent = self._recent[-len(closing) :]
        return counted
