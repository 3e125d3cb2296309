"""Parsers for the body of a tool call, in each syntax that models write. A bad body raises `ValueError`."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hotshoe.text.schemas import Schema, argument_types

Call = tuple[Any, Any]
"""A name and arguments, as the model wrote them."""
Tools = Mapping[str, Schema | None]
"""The schema of each tool's parameters, by its name."""

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


def json_calls(name: str | None, body: str, tools: Tools) -> list[Call]:
    """Parse the arguments of the named tool. With no name, parse an object that holds one, or a list of those."""
    value = json.loads(body, strict=False)
    if name is not None:
        return [(name, value)]
    return [_named_call(each) for each in (value if isinstance(value, list) else [value])]


def _named_call(call: object) -> Call:
    if not isinstance(call, dict):
        raise ValueError("a call must be an object")
    arguments = call.get("arguments", call.get("parameters", {} if call.keys() == {"name"} else None))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    return call.get("name"), arguments


def quoted_json_calls(quote: str, name: str | None, body: str, tools: Tools) -> list[Call]:
    """Parse JSON whose keys are bare, and whose strings stand unescaped between two of `quote`."""
    pieces = body.split(quote)
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[::2] = [re.sub(r'"(?:\\.|[^"\\])*"|(?<=[{,])\s*([\w.$@-]+)\s*:', _quoted_key, each) for each in pieces[::2]]
    return json_calls(name, "".join(pieces), tools)


def _quoted_key(match: re.Match[str]) -> str:
    return match[0] if match[1] is None else f'"{match[1]}":'


def element_calls(element: str, name: str | None, body: str, tools: Tools) -> list[Call]:
    """Parse a run of elements, each of which gives a `key` and a `value`, and may say if that is a `string`."""
    pattern = re.compile(rf"\s*{element}", re.DOTALL)
    arguments = {}
    position = 0
    while match := pattern.match(body, position):
        is_string = match.groupdict().get("string")
        if is_string is None:
            types = argument_types(tools.get(name or ""), match["key"])
        else:
            types = {"string"} if is_string == "true" else set()
        arguments[match["key"]] = _typed(match["value"], types)
        position = match.end()
    if body[position:].strip():
        raise ValueError("there is text between the arguments")
    return [(name, arguments)]


def _typed(text: str, types: set[str]) -> Any:
    """Read bare text as one of the JSON types that a schema allows. With none, any will do."""
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    if text.strip() in _PYTHON_CONSTANTS:  # as Jinja prints them
        return _PYTHON_CONSTANTS[text.strip()]
    with suppress(ValueError):
        return json.loads(text, strict=False)
    if types & {"array", "object"}:  # some templates teach Python's spelling
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return ast.literal_eval(text.strip())
    return text


def python_calls(name: str | None, body: str, tools: Tools) -> list[Call]:
    """Parse a Python list of calls whose arguments are literals, given by keyword. Nothing is run."""
    try:
        listed = ast.parse(body, mode="eval").body
        if not isinstance(listed, ast.List):
            raise ValueError("the calls must be a list")
        return [_python_call(_JsonConstants().visit(each)) for each in listed.elts]
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(str(error)) from None


def _python_call(node: ast.expr) -> Call:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):  # a name with a hyphen
        name, arguments = _python_call(node.right)
        return f"{ast.unparse(node.left).replace(' ', '')}-{name}", arguments
    if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
        raise ValueError("a call takes its arguments by keyword")
    return ast.unparse(node.func), {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords}


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node
