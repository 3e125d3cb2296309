"""Tool calls: the schemas that force one, and readers that find them in a model's text as it arrives.

Whatever only looked like a call, or was cut short, is given back as content.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from hotshoe.text.reply import Event, ReplyReader, Text, ToolCall

Schema = Mapping[str, Any]

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


def arguments_schema(parameters: Schema | None) -> dict[str, Any]:
    return {**_ANY_OBJECT, **parameters} if parameters else dict(_NO_ARGUMENTS)


def calls_schema(tools: Mapping[str, Schema | None], *, several: bool) -> dict[str, Any]:
    """Describe a list of at least one call, as `ListReader` reads it."""
    definitions = {
        f"tool{index}": _moved(arguments_schema(parameters), f"#/$defs/tool{index}")
        for index, parameters in enumerate(tools.values())
    }
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/{key}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for name, key in zip(tools, definitions, strict=True)
    ]
    most = {} if several else {"maxItems": 1}
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1, **most, "$defs": definitions}


def _moved(schema: Any, root: str) -> Any:
    """Keep a schema's references to its own parts true once it is a part of another."""
    if isinstance(schema, list):
        return [_moved(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items() if not (key == "$id" and isinstance(value, str))}
    if isinstance(target := schema.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = root + target[1:]
    return moved


class NamedReader(ReplyReader):
    """The caller chose the tool, so all the text is its arguments."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._unsaid_name: str | None = name

    def read(self, text: str, *, last: bool) -> list[Event]:
        name = self._unsaid_name
        self._unsaid_name = None
        if not name and not text:
            return []
        return [ToolCall(0, name, text)]


class _ObjectEnd:
    """Finds where a JSON object ends in a growing text, reading each character once."""

    def __init__(self, start: int) -> None:
        self.start = self._position = start
        self._depth = 0
        self._in_string = False

    def find(self, text: str) -> int | None:
        for mark in _STRUCTURE.finditer(text, self._position):
            if mark[0] == "\\":  # the character that it escapes is still to come
                self._position = mark.start()
                return None
            if mark[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += (mark[0] == "{") - (mark[0] == "}")
                if self._depth == 0:
                    return mark.end()
        self._position = len(text)
        return None


class _JsonReader(ReplyReader):
    """Reads calls that are JSON objects with a name. `_held` may yet turn out to be a call, or content."""

    def __init__(self) -> None:
        super().__init__()
        self._held = ""
        self._object: _ObjectEnd | None = None
        self._events: list[Event] = []

    def read(self, text: str, *, last: bool) -> list[Event]:
        self._held += text
        while self._finish_object(self._object) if self._object else self._find_object():
            pass
        if last and (self._object or not self._is_punctuation(self._held)):
            self._release(len(self._held))
        events = self._events
        self._events = []
        return events

    def _find_object(self) -> bool:
        """Release what is certainly content, and set `_object` if a call may start. Return whether to go on."""
        raise NotImplementedError

    def _is_punctuation(self, rest: str) -> bool:
        """Say whether what is left at the end belongs to the calls."""
        raise NotImplementedError

    def _finish_object(self, candidate: _ObjectEnd) -> bool:
        end = candidate.find(self._held)
        if end is None:
            return False
        self._object = None
        if call := _parse_call(self._held[candidate.start : end]):
            self._events.append(ToolCall(self.chosen_calls, *call))
            self.chosen_calls += 1
            self._held = self._held[end:]
            self._found_call()
        else:
            self._release(end)
        return True

    def _found_call(self) -> None:
        return

    def _release(self, end: int) -> None:
        if end:
            self._events.append(Text(self._held[:end]))
        self._held = self._held[end:]


class HermesReader(_JsonReader):
    """Hermes and Qwen: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, anywhere in the text."""

    OPENING, _CLOSING = "<tool_call>", "</tool_call>"
    _START = re.compile(r"<tool_call>\s*(?=\{)")

    def __init__(self) -> None:
        super().__init__()
        self._unclosed = False

    def _find_object(self) -> bool:
        if self._unclosed:
            rest = self._held.lstrip()
            if rest.startswith(self._CLOSING):
                self._held = rest.removeprefix(self._CLOSING)
            elif self._CLOSING.startswith(rest):
                return False
            self._unclosed = False
        # The spaces before a call belong to it, so they wait with whatever may be the start of its tag.
        if start := self._START.search(self._held):
            content = len(self._held[: start.start()].rstrip())
            self._release(content)
            self._object = _ObjectEnd(start.end() - content)
            return True
        tag = self._held.rfind("<")
        may_open = tag >= 0 and (self.OPENING.startswith(self._held[tag:]) or self._held[tag:].rstrip() == self.OPENING)
        self._release(len((self._held[:tag] if may_open else self._held).rstrip()))
        return False

    def _found_call(self) -> None:
        self._unclosed = True

    def _is_punctuation(self, rest: str) -> bool:
        return self._unclosed or (self.chosen_calls > 0 and not rest.strip())


class Llama3Reader(_JsonReader):
    """Llama 3: a reply that starts with `{"name": ..., "parameters": {...}}`, or several of them."""

    _TAG = "<|python_tag|>"
    _LEAD_IN = re.compile(r"\s*(?:<\|python_tag\|>\s*)?")
    _BETWEEN = re.compile(r"[\s;,]*")

    def __init__(self) -> None:
        super().__init__()
        self._is_prose = False

    def _find_object(self) -> bool:
        if not self._is_prose:
            skipped = (self._BETWEEN if self.chosen_calls else self._LEAD_IN).match(self._held)
            start = skipped.end() if skipped else 0
            if self._held.startswith("{", start):
                self._object = _ObjectEnd(start)
                return True
            if self._TAG.startswith(self._held[start:]):
                return False
        self._release(len(self._held))
        return False

    def _release(self, end: int) -> None:
        self._is_prose |= end > 0
        super()._release(end)

    def _is_punctuation(self, rest: str) -> bool:
        return self.chosen_calls > 0 and self._BETWEEN.fullmatch(rest) is not None


class ListReader(Llama3Reader):
    """What `calls_schema` forces: a JSON list of calls."""

    _LEAD_IN = re.compile(r"[\s\[]*")
    _BETWEEN = re.compile(r"[\s,\]]*")


STYLES: dict[str, Callable[[], ReplyReader]] = {"hermes": HermesReader, "llama3_json": Llama3Reader}


def style_of_template(template: str) -> str | None:
    """A chat template writes earlier calls the way that its model does."""
    if "<tool_call>" in template:
        # Some newer models put XML between the same tags.
        return None if "<function=" in template or "<arg_key>" in template else "hermes"
    return "llama3_json" if "ipython" in template and '"parameters"' in template else None


def _parse_call(text: str) -> tuple[str, str] | None:
    """Return a call's name, and its arguments as JSON."""
    try:
        call = json.loads(text, strict=False)
        arguments = call.get("arguments", call.get("parameters", {} if call.keys() == {"name"} else None))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not isinstance(call.get("name"), str) or not call["name"] or not isinstance(arguments, dict):
            return None
        written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        (call["name"] + written).encode()  # an escape can spell half a character
    except (ValueError, RecursionError):
        return None
    return call["name"], written
