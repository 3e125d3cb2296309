"""A message's content as the list of parts that the chat templates of vision models take."""

import re
import secrets
from typing import Any

IMAGE = str(10**23 + secrets.randbelow(10**23))
"""Stands for an image in a message's text, until the template gets it. No client can spell it."""

# Parts were joined by line breaks, and these templates have separators of their own.
_AROUND_IMAGE = re.compile(rf"\n?{IMAGE}\n?")


def with_parts(message: dict[str, Any], *, always: bool) -> dict[str, Any]:
    """Return a message whose text is a list of parts, if it has an image or `always`."""
    content = message["content"]
    if not isinstance(content, str) or not (always or IMAGE in content):
        return message
    parts = []
    for index, text in enumerate(_AROUND_IMAGE.split(content)):
        if index:
            parts.append({"type": "image"})
        if text or not content:
            parts.append({"type": "text", "text": text})
    return {**message, "content": parts}
