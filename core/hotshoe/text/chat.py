"""Checks a conversation and gives it the plain shape that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hotshoe._types.errors import InvalidRequestError
from hotshoe.text.images import data_url_bytes


def plain_messages(conversation: object, image_marker: str | None = None) -> tuple[list[dict[str, Any]], list[object]]:
    """Also return the images, each of which leaves `image_marker` in the text. Without one they are refused."""
    if not isinstance(conversation, Sequence) or isinstance(conversation, str) or not conversation:
        raise InvalidRequestError("messages must be a non-empty list of {'role': ..., 'content': ...}", "messages")
    parts = _Parts(image_marker)
    messages = [_plain_message(each, f"messages[{position}]", parts) for position, each in enumerate(conversation)]
    return messages, parts.images


def read_template(template: object) -> str | None:
    """Accept a template, or the path of a file that holds one."""
    if template is None or (isinstance(template, str) and ("{{" in template or "{%" in template)):
        return template
    try:
        return Path(str(template)).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        reason = f"chat_template is neither a Jinja template nor a readable file: {error}"
        raise InvalidRequestError(reason, "chat_template") from None


class _Parts:
    """Reads the parts of messages, and collects their images."""

    def __init__(self, image_marker: str | None) -> None:
        self._image_marker = image_marker
        self.images: list[object] = []

    def text_of(self, part: Any, where: str) -> str:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        text = part.get("text") if kind == "text" else part
        if isinstance(text, str):
            return text
        if self._image_marker is None or kind not in ("image_url", "image_pil"):
            taken = "only text" if self._image_marker is None else "text, image_url and image_pil"
            raise InvalidRequestError(f"{where} has a part of type {kind!r}, and this model takes {taken}", "messages")
        image = part.get(kind)
        if kind == "image_url":
            try:
                image = data_url_bytes(image.get("url") if isinstance(image, Mapping) else image)
            except ValueError as error:
                raise InvalidRequestError(f"{where} has an image that cannot be used: {error}", "messages") from None
        self.images.append(image)
        return self._image_marker


def _plain_message(message: object, where: str, parts: _Parts) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequestError(f"{where} must be a dict with a string 'role'", "messages")
    plain, content = dict(message), message.get("content")
    if isinstance(content, list):
        plain["content"] = "\n".join(parts.text_of(part, where) for part in content)
    elif content is None and message["role"] == "assistant":
        plain["content"] = ""
    elif not isinstance(content, str):
        raise InvalidRequestError(f"{where} must have a 'content' that is text or a list of parts", "messages")
    if isinstance(message.get("tool_calls"), list):
        plain["tool_calls"] = [_with_parsed_arguments(call, where) for call in message["tool_calls"]]
    return plain


def _with_parsed_arguments(call: Any, where: str) -> Any:
    """OpenAI's clients send a call's arguments as a JSON string, which a template would quote a second time."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return call
    try:
        return {**call, "function": {**function, "arguments": json.loads(function["arguments"] or "{}")}}
    except (ValueError, RecursionError):
        raise InvalidRequestError(f"{where} has a tool call whose arguments are not JSON", "messages") from None
