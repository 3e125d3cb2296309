"""The forms that a prompt can take."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict


class _Salted(TypedDict, total=False):
    cache_salt: str
    """Only prompts with the same salt share the prefix cache."""


class _WithImages(_Salted, total=False):
    multi_modal_data: Mapping[str, Any]
    """`{"image": image}`, or a list of them. docs/images.md has the rest."""


class TextPrompt(_WithImages):
    """A prompt as text, with any images."""

    prompt: str


class TokensPrompt(_Salted):
    """A prompt as token ids."""

    prompt_token_ids: Sequence[int]


Prompt = str | TextPrompt | TokensPrompt
Conversation = Sequence[Mapping[str, Any]]
