"""The formats that a checkpoint declares in its tokenizer's `response_template`, for families that we do not know.

We find each call's markers, so that text which is no call is kept, and transformers parses what stands between them.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from hotshoe.text.call_arguments import Call, Tools
from hotshoe.text.call_formats import CallFormat
from hotshoe.text.tokenizer import Tokenizer

_LITERAL_START = re.compile(r"(?:\\s\*)?((?:(?:\\\W|[^\\.^$*+?{}\[\]|()])(?![*?{]))*)")


def reasoning_markers(tokenizer: Tokenizer) -> tuple[str, str] | None:
    for name in ("reasoning_content", "thinking", "reasoning"):
        if markers := _markers(tokenizer, name):
            return markers
    return None


def call_format(tokenizer: Tokenizer) -> CallFormat | None:
    markers = _markers(tokenizer, "tool_calls")
    if markers is None or not hasattr(tokenizer.transformers, "get_response_parser"):  # in newer transformers only
        return None
    opening, end = markers
    declared = tokenizer.transformers.response_template
    field = declared["fields"]["tool_calls"]
    only_calls = {**declared, "fields": {"tool_calls": field}}
    return CallFormat(
        opening=opening,
        head=f"(?={re.escape(opening)})",
        parse=partial(_parse, tokenizer, only_calls, end),
        end=end,
        inner_markers=(str(field).replace("\\", ""),),
        # Only a template that ignores tools needs this, and a response template cannot say it.
        spelling=f'{opening}{{"name": "$name", "arguments": $arguments}}{end}',
        starts=(opening.replace("$", "$$"),),
        signs=(),
    )


def _markers(tokenizer: Tokenizer, name: str) -> tuple[str, str] | None:
    """Return the fixed text that a field begins with, and the marker that ends it, if it has both."""
    declared = getattr(tokenizer.transformers, "response_template", None) or {}
    field = declared.get("fields", {}).get(name, {})
    opening = field.get("open")
    if start := _LITERAL_START.match(field.get("open_pattern", "")):
        opening = opening or re.sub(r"\\(.)", r"\1", start[1])
    closing = field.get("close")
    if isinstance(opening, str) and isinstance(closing, str) and opening.strip() and closing.strip():
        return opening.strip(), closing.strip()
    return None


def _parse(
    tokenizer: Tokenizer, declared: Mapping[str, Any], end: str, _: str | None, body: str, tools: Tools
) -> list[Call]:
    listed = [{"name": name, "parameters": parameters} for name, parameters in tools.items()]
    try:
        calls = tokenizer.transformers.parse_response(body + end, declared, prefix="", tools=listed)["tool_calls"]
        found = []
        for each in calls if isinstance(calls, list) else [calls]:
            found += each if isinstance(each, list) else [each]
        return [(call["function"]["name"], call["function"].get("arguments", {})) for call in found]
    except (KeyError, AttributeError) as error:
        raise ValueError(f"the call lacks {error}") from None
