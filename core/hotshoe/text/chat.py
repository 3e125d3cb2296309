"""Checks a conversation and gives it the plain shape that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hotshoe._errors import InvalidRequestError


def plain_messages(conversation: object) -> list[dict[str, Any]]:
    if not isinstance(conversation, Sequence) or isinstance(conversation, str) or not conversation:
        raise InvalidRequestError("messages must be a non-empty list of {'role': ..., 'content': ...}", "messages")
    return [_plain_message(message, f"messages[{position}]") for position, message in enumerate(conversation)]


def read_template(template: object) -> str | None:
    """Accept a template, or the path of a file that holds one."""
    if template is None or (isinstance(template, str) and ("{{" in template or "{%" in template)):
        return template
    try:
        return Path(str(template)).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        reason = f"chat_template is neither a Jinja template nor a readable file: {error}"
        raise InvalidRequestError(reason, "chat_template") from None


def _plain_message(message: object, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequestError(f"{where} must be a dict with a string 'role'", "messages")
    plain, content = dict(message), message.get("content")
    if isinstance(content, list):
        plain["content"] = "\n".join(_text_of(part, where) for part in content)
    elif content is None and message["role"] == "assistant":
        plain["content"] = ""
    elif not isinstance(content, str):
        raise InvalidRequestError(f"{where} must have a 'content' that is text or a list of text parts", "messages")
    if isinstance(message.get("tool_calls"), list):
        plain["tool_calls"] = [_with_parsed_arguments(call, where) for call in message["tool_calls"]]
    return plain


def _text_of(part: object, where: str) -> str:
    text = part.get("text") if isinstance(part, Mapping) and part.get("type") == "text" else part
    if not isinstance(text, str):
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        raise InvalidRequestError(f"{where} has a part of type {kind!r}, and this model takes only text", "messages")
    return text


def _with_parsed_arguments(call: Any, where: str) -> Any:
    """OpenAI's clients send a call's arguments as a JSON string, which a template would quote a second time."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return call
    try:
        return {**call, "function": {**function, "arguments": json.loads(function["arguments"] or "{}")}}
    except (ValueError, RecursionError):
        raise InvalidRequestError(f"{where} has a tool call whose arguments are not JSON", "messages") from None
