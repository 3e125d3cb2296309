"""Reads `--input`: one prompt a line, as plain text or as JSON, however the file was saved."""

import codecs
import json
import logging
import re
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hotshoe._types.errors import HotshoeError

_logger = logging.getLogger("hotshoe")

_LINE_BREAK = re.compile(r"\r\n|\n|\r")
_NEVER_IN_TEXT = re.compile(r"[\x00-\x06]")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TEXT_KEYS = ("prompt", "text", "input")
# UTF-32 first, since its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


@dataclass(frozen=True)
class Item:
    """One prompt or conversation to run."""

    where: str
    """Its file and line, for messages; empty for a command-line argument."""
    prompt: Any = None
    messages: Any = None
    params: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, Any] = field(default_factory=dict)
    """Copied to the output."""

    def error(self, reason: str) -> HotshoeError:
        return HotshoeError(f"{self.where}: {reason}" if self.where else reason)


def read_items(path: str, param_names: Collection[str], *, takes_messages: bool) -> list[Item]:
    name = "stdin" if path == "-" else path
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise HotshoeError(f"cannot read {name}: {error.strerror}") from None
    # Files joined with `cat` have a mark at the start of each.
    numbered = enumerate((line.lstrip("\ufeff") for line in _LINE_BREAK.split(_decode(data, name))), 1)
    lines = [(f"{name}, line {number}", line) for number, line in numbered if line.strip()]
    if not lines:
        raise HotshoeError(f"{name} holds no prompts")
    if binary := next((where for where, line in lines if _NEVER_IN_TEXT.search(line)), None):
        raise HotshoeError(f"{binary}: this is not text (it holds NUL or another control byte); save the file as UTF-8")
    if not _is_json(Path(path).suffix.lower(), [line for _, line in lines]):
        return [Item(where, line) for where, line in lines]

    ignored: dict[str, None] = {}
    content_keys = [*_TEXT_KEYS, "prompt_token_ids"]
    if takes_messages:
        content_keys.append("messages")
    items = [_parse(where, line, content_keys, param_names, ignored) for where, line in lines]
    if ignored:
        _logger.warning("%s has fields that are not used: %s", name, ", ".join(ignored))
    return items


def _decode(data: bytes, name: str) -> str:
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    if encoding is None:
        # UTF-8 text has no zero bytes. UTF-16 without a mark has one in each space, line break and Latin letter.
        even = data[::2].count(0)
        odd = data[1::2].count(0)
        is_wide = len(data) % 2 == 0 and (max(even, odd) > len(data) // 8 or b"\n\0" in data or b"\0\n" in data)
        encoding = "utf-8"
        if is_wide:
            encoding = "utf-16-le" if odd > even else "utf-16-be"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(_LINE_BREAK.split(data[: error.start].decode(encoding)))
        reason = f"byte 0x{data[error.start]:02x} is not valid {encoding.upper()}; save the file as UTF-8"
        raise HotshoeError(f"{name}, line {line}: {reason}") from None


def _is_json(suffix: str, lines: list[str]) -> bool:
    first_unquoted = next((line for line in lines if not line.lstrip().startswith('"')), "")
    return suffix in _JSON_SUFFIXES or (suffix != ".txt" and re.match(r'\s*\{\s*"', first_unquoted) is not None)


def _refuse_constant(name: str) -> None:
    raise ValueError(name)


def _parse(
    where: str, line: str, content_keys: Collection[str], param_names: Collection[str], ignored: dict[str, None]
) -> Item:
    try:
        record = json.loads(line, parse_constant=_refuse_constant)
    except json.JSONDecodeError as error:
        reason = f"not valid JSON ({error.msg}, column {error.colno}); JSON Lines has one whole object a line"
        raise Item(where).error(reason) from None
    except (ValueError, RecursionError):
        raise Item(where).error("the JSON is too deeply nested, or holds NaN, infinity or too long a number") from None
    if isinstance(record, str):
        return Item(where, record)
    keys = [key for key in content_keys if record.get(key) is not None] if isinstance(record, dict) else []
    if len(keys) != 1:
        raise Item(where).error(f"expected a string, or an object with exactly one of: {', '.join(content_keys)}")

    key = keys[0]
    content = record[key]
    if key in _TEXT_KEYS and not isinstance(content, str):
        raise Item(where).error(f"{key!r} must be a string")
    ignored.update(dict.fromkeys(name for name in record if name not in (*content_keys, *param_names, "id")))
    params = {name: value for name, value in record.items() if name in param_names and value is not None}
    labels = {"id": record["id"]} if "id" in record else {}
    if key == "messages":
        return Item(where, messages=content, params=params, labels=labels)
    prompt = content if key in _TEXT_KEYS else {key: content}
    return Item(where, prompt, params=params, labels=labels)
