"""Checks a conversation, gives it the plain shape that chat templates expect, and renders it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hotshoe._types.errors import InvalidRequestError
from hotshoe.text.chat_template import ChatTemplates
from hotshoe.text.control_tokens import ControlTokens
from hotshoe.text.images import data_url_bytes

# These write control tokens on purpose, as in a past turn's reasoning.
_TRUSTED_ROLES = ("system", "developer", "assistant")


def render_conversation(
    templates: ChatTemplates,
    conversation: object,
    template: object,
    options: Mapping[str, Any],
    *,
    allows_control_tokens: bool,
    image_marker: str | None = None,
) -> tuple[str, list[object]]:
    """Return the prompt and its images. `template` is the caller's own, if there is one."""
    chosen = templates.get(read_template(template), with_tools=options.get("tools") is not None)
    control_tokens = None if allows_control_tokens else chosen.control_tokens
    marker = image_marker and chosen.image_marker(image_marker)
    messages, images = _plain_messages(conversation, marker, control_tokens)
    return chosen.render(messages, options), images


def _plain_messages(
    conversation: object, image_marker: str | None, control_tokens: ControlTokens | None
) -> tuple[list[dict[str, Any]], list[object]]:
    """Also return the images, each of which leaves `image_marker` in the text. Without one they are refused.

    Any of `control_tokens` that a user or a tool spells is marked as text.
    """
    if not isinstance(conversation, Sequence) or isinstance(conversation, str) or not conversation:
        raise InvalidRequestError("messages must be a non-empty list of {'role': ..., 'content': ...}", "messages")
    parts = _Parts(image_marker)
    messages = []
    for position, message in enumerate(conversation):
        where = f"messages[{position}]"
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InvalidRequestError(f"{where} must be a dict with a string 'role'", "messages")
        if control_tokens and message["role"] not in _TRUSTED_ROLES:
            message = _as_text(message, control_tokens, where)
        messages.append(_plain_message(message, where, parts))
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


def _as_text(message: Mapping[str, Any], control_tokens: ControlTokens, where: str) -> dict[str, Any]:
    def is_image(part: object) -> bool:
        return isinstance(part, Mapping) and part.get("type") != "text"

    try:
        marked = {key: control_tokens.as_text(value) for key, value in message.items() if key != "content"}
        content = message.get("content")
        if isinstance(content, list):
            marked["content"] = [part if is_image(part) else control_tokens.as_text(part) for part in content]
        else:
            marked["content"] = control_tokens.as_text(content)
    except RecursionError:
        raise InvalidRequestError(f"{where} is nested too deeply", "messages") from None
    marked["role"] = control_tokens.role_as_text(message["role"])
    return marked


def _plain_message(message: Mapping[str, Any], where: str, parts: _Parts) -> dict[str, Any]:
    plain = dict(message)
    content = message.get("content")
    if isinstance(content, list):
        plain["content"] = "\n".join(parts.text_of(part, where) for part in content)
    elif content is None and message["role"] == "assistant":
        plain["content"] = ""
    elif not isinstance(content, str):
        raise InvalidRequestError(f"{where} must have a 'content' that is text or a list of parts", "messages")
    if not plain.get("tool_calls"):  # templates ask whether the key is there
        plain.pop("tool_calls", None)
    return plain
