"""Readers that find tool calls in a model's answer as it arrives.

Whatever only looked like a call, or was cut short, is given back as content.
"""

import json
import re
from collections.abc import Collection

from hotshoe.text.call_arguments import Tools
from hotshoe.text.call_formats import CallFormat
from hotshoe.text.reply import Event, ReplyReader, Text, ToolCall, find_marker

_LONGEST_HEAD = 400  # a tool's name has up to 256 characters
_STRUCTURE = re.compile(r"""\\.?|["'{}\[\]]""", re.DOTALL)


class NamedReader(ReplyReader):
    """The caller chose the tool, so all the text is its arguments."""

    def __init__(self, name: str) -> None:
        self._unsaid_name: str | None = name

    def read(self, text: str, *, last: bool) -> list[Event]:
        name = self._unsaid_name
        self._unsaid_name = None
        if not name and not text:
            return []
        return [ToolCall(0, name, text)]


class _Body:
    """Finds where a call's body ends in a growing text, reading each character once."""

    def __init__(self, call_format: CallFormat, head: re.Match[str]) -> None:
        self.name = head.groupdict().get("name")
        self.start = self._position = head.end()
        self._format = call_format
        self._depth = 0
        self._quote: str | None = None

    def find_end(self, text: str) -> int | None:
        if self._format.end is None:
            return self._closing_bracket(text)
        return self._marker(text, self._format.end)

    def _marker(self, text: str, marker: str) -> int | None:
        while (end := text.find(marker, self._position)) >= 0:
            body = text[self.start : end].rstrip()
            if not body or body.endswith(self._format.body_end):
                return end
            self._position = end + 1
        self._position = max(self._position, len(text) - len(marker))
        return None

    def _closing_bracket(self, text: str) -> int | None:
        for match in _STRUCTURE.finditer(text, self._position):
            mark = match[0]
            if mark == "\\":  # the character that it escapes is still to come
                self._position = match.start()
                return None
            if self._quote:
                if mark == self._quote:
                    self._quote = None
            elif mark in self._format.quotes:
                self._quote = mark
            elif mark in "{[":
                self._depth += 1
            elif mark in "]}":
                self._depth -= 1
                if self._depth == 0:
                    return match.end()
        self._position = len(text)
        return None


class CallReader(ReplyReader):
    """Reads the calls of one `CallFormat`, each as one event. With `allowed`, a call of any other tool is content."""

    def __init__(self, call_format: CallFormat, tools: Tools, allowed: Collection[str] | None = None) -> None:
        self._format = call_format
        self._tools = tools
        self._allowed = allowed
        self._head = re.compile(call_format.head)
        self._markers = (call_format.opening, *call_format.closings, *call_format.separators)
        self._unread = ""
        self._gap = ""
        """The spaces and separators since the last content or call. They belong to a call, if one follows."""
        self._body: _Body | None = None
        self._after_call = False
        self._is_prose = False
        self._events: list[Event] = []

    def read(self, text: str, *, last: bool) -> list[Event]:
        self._unread += text
        while self._advance(last):
            pass
        if last and (self._unread or not self._after_call):
            self._release(len(self._unread))
        events = self._events
        self._events = []
        return events

    def _advance(self, last: bool) -> bool:
        """Read one piece of content, one marker or one call. Return whether there may be another."""
        if self._is_prose:
            self._release(len(self._unread))
            return False
        if self._body:
            return self._finish_call(self._body)
        start, marker = find_marker(self._unread, self._markers, last=last)
        if content := self._unread[:start].rstrip():
            self._release(len(content))
            return True
        self._gap += self._take(start)
        if marker is None:
            return False
        if marker == self._format.opening:
            return self._start_call(last)
        if marker in self._format.separators:
            self._gap += self._take(len(marker))
        elif self._after_call:
            self._take(len(marker))
            self._gap = ""
        else:
            self._release(len(marker))
        return True

    def _start_call(self, last: bool) -> bool:
        if head := self._head.match(self._unread, 0, _LONGEST_HEAD):
            self._body = _Body(self._format, head)
        elif last or len(self._unread) >= _LONGEST_HEAD:
            self._release(len(self._format.opening))
        else:
            return False
        return True

    def _finish_call(self, body: _Body) -> bool:
        end = body.find_end(self._unread)
        if end is None:
            return False
        self._body = None
        calls = self._parse(body.name, self._unread[body.start : end])
        end += len(self._format.end or "")
        if not calls:
            self._release(end)
            return True
        for name, arguments in calls:
            self._events.append(ToolCall(self.chosen_calls, name, arguments))
            self.chosen_calls += 1
        self._take(end)
        self._gap = ""
        self._after_call = True
        return True

    def _parse(self, name_in_head: str | None, body: str) -> list[tuple[str, str]]:
        """Return each call's name and its arguments as JSON, or nothing if any is not a proper call."""
        calls = []
        try:
            for name, arguments in self._format.parse(name_in_head, body, self._tools):
                if not (name and isinstance(name, str) and isinstance(arguments, dict)):
                    return []
                if self._allowed is not None and name not in self._allowed:
                    return []
                written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                (name + written).encode()  # an escape can spell half a character
                calls.append((name, written))
        except (ValueError, TypeError, RecursionError):
            return []
        return calls

    def _take(self, length: int) -> str:
        taken = self._unread[:length]
        self._unread = self._unread[length:]
        return taken

    def _release(self, length: int) -> None:
        """Give the gap and this much of the unread text back as content."""
        if content := self._gap + self._take(length):
            self._events.append(Text(content))
            self._gap = ""
            self._after_call = False
            self._is_prose = self._format.only_at_start
