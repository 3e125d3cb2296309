"""Reads `--input`: prompts as lines of text, as JSON or as a table, however the file was saved."""

import codecs
import json
import logging
import re
import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hotshoe._types.errors import HotshoeError
from hotshoe.cli.input_table import Row, read_table

_logger = logging.getLogger("hotshoe")

_LINE_BREAK = re.compile(r"\r\n|\n|\r")
_NEVER_IN_TEXT = re.compile(r"[\x00-\x06]")
_CONTROL = re.compile(r"[\x01-\x08\x0b\x0e-\x1a\x1c-\x1f]")
_LATIN_WORDS = re.compile(r"[a-z ]{5}")
_PLAIN_WORD = re.compile(rb"([A-Z]?[a-z]+|[A-Z]+|\d+)[.,;:!?]?")
# Each has the characters that one language commonly uses.
_EAST_ASIAN_CHARSETS: tuple[str, ...] = ("gb2312", "big5", "shift_jis", "iso2022_kr")
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TEXT_KEYS = ("prompt", "text", "input")
_TEXT_PARAMS = ("stop", "prompt_name")
_START_OF_A_DOCUMENT = re.compile(r'\s*([\[{]\s*\n\s*["{]|\[\s*\{\s*"(prompt|text|input|messages|id)"\s*:)')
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


def read_lines(path: str, errors: str = "strict") -> list[str]:
    """Read a file, or stdin for "-". `errors` is as for `bytes.decode`."""
    name = _name_of(path)
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise HotshoeError(f"cannot read {name}: {error.strerror}") from None
    # Files joined with `cat` have a mark at the start of each.
    return [line.lstrip("\ufeff") for line in _LINE_BREAK.split(_decode(data, name, errors))]


def read_items(path: str, param_names: Collection[str], *, takes_messages: bool) -> list[Item]:
    name = _name_of(path)
    all_lines = read_lines(path)
    lines = [(f"{name}, line {number}", line) for number, line in enumerate(all_lines, 1) if line.strip()]
    if not lines:
        raise HotshoeError(f"{name} holds no prompts")
    if binary := next((where for where, line in lines if _NEVER_IN_TEXT.search(line)), None):
        raise HotshoeError(f"{binary}: this is not text (it holds NUL or another control byte); save the file as UTF-8")

    suffix = Path(path).suffix.lower()
    records: list[tuple[str, Any]]
    if suffix == ".txt":
        records = lines
    elif document := _json_document(name, "\n".join(all_lines), is_named_json=suffix in _JSON_SUFFIXES):
        records = document
    elif suffix in _JSON_SUFFIXES or _starts_like_json_lines([line for _, line in lines]):
        records = [(where, _json_line(where, line)) for where, line in lines]
    else:
        rows = read_table(name, all_lines, _TEXT_KEYS, is_named_table=suffix in _TABLE_SUFFIXES)
        records = [(row.where, _record_of(row, param_names)) for row in rows] or lines

    ignored: dict[str, None] = {}
    content_keys = [*_TEXT_KEYS, "prompt_token_ids"]
    if takes_messages:
        content_keys.append("messages")
    items = [_item(where, record, content_keys, param_names, ignored) for where, record in records]
    if ignored:
        _logger.warning("%s has fields that are not used: %s", name, ", ".join(ignored))
    return items


def _name_of(path: str) -> str:
    return "stdin" if path == "-" else path


def _decode(data: bytes, name: str, errors: str) -> str:
    marked = (encoding for mark, encoding in _MARKS if data.startswith(mark))
    encoding = next(marked, None) or _unmarked_encoding(data, name)
    try:
        return data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = len(_LINE_BREAK.split(data[: error.start].decode(encoding)))
        reason = f"byte 0x{data[error.start]:02x} is not valid {encoding.upper()}; save the file as UTF-8"
        raise HotshoeError(f"{name}, line {line}: {reason}") from None


def _unmarked_encoding(data: bytes, name: str) -> str:
    """UTF-8 text has no zero bytes. UTF-16 has one in each space, line break and Latin letter."""
    even = data[::2].count(0)
    odd = data[1::2].count(0)
    if len(data) % 2 or not (max(even, odd) > len(data) // 8 or b"\n\0" in data or b"\0\n" in data):
        return "utf-8"
    encoding = "utf-16-le" if odd > even else "utf-16-be"
    # It may yet be 8-bit text with stray NULs, whose pairs of letters would make ideographs.
    wide = data.decode(encoding, errors="replace")
    alphabetic = sum(letter < "\u2000" or "\u3000" <= letter < "\u3100" for letter in wide)
    narrow = data.decode(errors="replace")
    reads_as_narrow = not _CONTROL.search(narrow) and narrow.count("\ufffd") <= len(narrow) // 16
    if "\0" in wide or _is_words_with_stray_nuls(data):
        return "utf-8"
    if not reads_as_narrow or 2 * alphabetic > len(wide):
        return encoding
    # A few ideographs can be the very bytes of such text.
    charsets = _EAST_ASIAN_CHARSETS
    if encoding == "utf-16-le" and wide.count("\n") == narrow.count("\n") > 0:
        charsets += ("gbk",)  # a NUL after every newline is sign enough, even with rare ones
    is_east_asian = any(wide.encode(charset, "ignore").decode(charset) == wide for charset in charsets)
    if _LATIN_WORDS.search(narrow) or not is_east_asian:
        return "utf-8"
    _logger.warning("%s is read as %s; if it is 8-bit text, remove the NUL from it", name, encoding.upper())
    return encoding


def _is_words_with_stray_nuls(data: bytes) -> bool:
    """Say whether these are plain ASCII words, but for NULs at the ends of lines."""
    words = re.split(rb" |\0?\r?\n", data)
    return any(words) and all(_PLAIN_WORD.fullmatch(word) for word in words if word)


def _json_document(name: str, text: str, *, is_named_json: bool) -> list[tuple[str, Any]]:
    """Return the records of a file that is one JSON array, or one object over several lines. Else return none."""
    stripped = text.strip()
    is_one_line = "\n" not in stripped
    could_be_a_prompt = is_one_line and not is_named_json and '"' not in stripped and stripped != "[]"
    if not stripped.startswith("[" if is_one_line else ("[", "{")) or could_be_a_prompt:
        return []
    try:
        document = json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        if _START_OF_A_DOCUMENT.match(text):
            raise HotshoeError(f"{name} is not valid JSON: {error}") from None
        return []
    if not document:
        raise HotshoeError(f"{name} holds no prompts")
    if isinstance(document, dict):
        return [(name, document)]
    return [(f"{name}, item {number}", record) for number, record in enumerate(document, 1)]


def _starts_like_json_lines(lines: list[str]) -> bool:
    first_unquoted = next((line for line in lines if not line.lstrip().startswith('"')), "")
    return re.match(r'\s*\{\s*"', first_unquoted) is not None


def _record_of(row: Row, param_names: Collection[str]) -> dict[str, Any]:
    """Cells are text, except those of options that take a number, a switch or a list."""
    if not any(key in row.cells for key in _TEXT_KEYS):
        raise Item(row.where).error("the prompt's cell is empty")
    record: dict[str, Any] = dict(row.cells)
    for key, cell in row.cells.items():
        if key in param_names and (key not in _TEXT_PARAMS or cell.startswith('["')):
            with suppress(ValueError, RecursionError):  # the option's own check says what it takes
                record[key] = json.loads(cell.lower() if cell.isalpha() else cell, parse_constant=_refuse_constant)
    return record


def _refuse_constant(name: str) -> None:
    raise ValueError(name)


def _json_line(where: str, line: str) -> Any:
    try:
        return json.loads(line, parse_constant=_refuse_constant)
    except json.JSONDecodeError as error:
        reason = f"not valid JSON ({error.msg}, column {error.colno}); JSON Lines has one whole object a line"
        raise Item(where).error(reason) from None
    except (ValueError, RecursionError):
        raise Item(where).error("the JSON is too deeply nested, or holds NaN, infinity or too long a number") from None


def _item(
    where: str, record: Any, content_keys: Collection[str], param_names: Collection[str], ignored: dict[str, None]
) -> Item:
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
