"""The typed events that a model's reply is read into, which every protocol translates."""

import re
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Text:
    """A piece of the answer."""

    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A piece of what the model thinks before it answers."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """The start of a tool call, or more of its arguments, which are JSON text."""

    index: int
    name: str | None
    """None if this only continues the call's arguments."""
    arguments: str


Event = Text | Reasoning | ToolCall


class ReplyReader:
    """Reads one reply into events as it arrives. This one finds only text; subclasses find the rest.

    The events, joined, do not depend on how the text is cut into pieces, so a stream says what the whole reply would.
    """

    chosen_calls = 0
    """How many calls the model has made of its own accord."""

    def read(self, text: str, *, last: bool) -> list[Event]:
        """Take the next piece of text, and return the events that are now certain."""
        return [Text(text)] if text else []


def find_marker(text: str, markers: tuple[str, ...], *, last: bool) -> tuple[int, str | None]:
    """Return where the first marker is, and which. With none, return how much text is certain not to start one.

    No marker may hold another, except at its end.
    """
    if match := re.search("|".join(map(re.escape, markers)), text):
        return match.start(), match[0]
    if not last:
        for start in range(max(0, len(text) - max(map(len, markers))), len(text)):
            rest = text[start:]
            if any(marker.startswith(rest) for marker in markers):
                return start, None
    return len(text), None
