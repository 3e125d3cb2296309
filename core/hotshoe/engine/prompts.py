"""The checks that every prompt passes before it is scheduled."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from hotshoe._types.errors import ContextLengthError, InvalidRequestError
from hotshoe._util.validation import Fields, is_integer, refusing


@refusing({}, InvalidRequestError)
@dataclass(kw_only=True)
class Tokenization:
    """The keys of `tokenization_kwargs`."""

    add_special_tokens: bool | None = None
    truncation: bool | None = None
    max_length: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    """The end that a cut takes away. Default: "left" for generation, and the tokenizer's own for pooling."""

    def __post_init__(self) -> None:
        fields = Fields(self, InvalidRequestError)
        fields.flag("add_special_tokens", "truncation", optional=True)
        fields.integer("max_length", 1, optional=True)
        if self.truncation_side is not None:
            fields.choice("truncation_side", ("left", "right"))
        if self.truncate_prompt_tokens != -1:
            fields.integer("truncate_prompt_tokens", 1, optional=True)

    @classmethod
    def parse(cls, options: object) -> "Tokenization":
        if options is not None and not (isinstance(options, Mapping) and all(isinstance(key, str) for key in options)):
            raise InvalidRequestError("tokenization_kwargs must be a dict of options", "tokenization_kwargs")
        return cls(**(options or {}))

    def cut_at(self, max_length: int, *, by_default: bool) -> int | None:
        """Return the length to cut to, or None if overlong input is to be refused."""
        asked = self.truncate_prompt_tokens or self.max_length
        truncates = self.truncation
        if truncates is None:
            truncates = by_default or asked is not None
        if not truncates:
            return None
        if asked and asked > 0:
            return min(max_length, asked)
        return max_length


def truncated(token_ids: list[Any], length: int | None, side: str) -> list[Any]:
    """Take tokens from one side until `length` are left."""
    if length is None:
        return token_ids
    return token_ids[-length:] if side == "left" else token_ids[:length]


@dataclass(frozen=True)
class LengthLimits:
    """How many tokens a sequence may have."""

    requested_max_model_len: int
    """What the user asked for, or else the model's own."""
    max_model_len: int
    """What the engine runs with, which is less if memory is short."""

    def refuse(self, what: str, param: str = "prompt") -> InvalidRequestError:
        reason = f"{what}, but the context is {self.max_model_len} tokens"
        if self.max_model_len < self.requested_max_model_len:
            reason += f" (shrunk from {self.requested_max_model_len} to fit in memory)"
        error = ContextLengthError(reason, param)
        error.max_model_len = self.max_model_len
        return error


def split_prompt(prompt: object) -> tuple[str | None, list[Any] | None]:
    """Return a prompt's text and its token ids, at least one of which it has."""
    if isinstance(prompt, str):
        return prompt, None
    if isinstance(prompt, Mapping):
        extra = [key for key in prompt if key not in ("prompt", "prompt_token_ids") and prompt[key] is not None]
        if extra:
            raise InvalidRequestError(f"a prompt's {extra[0]!r} is not supported", str(extra[0]))
        text = prompt.get("prompt")
        ids = prompt.get("prompt_token_ids")
        if isinstance(text, str) and ids is None:
            return text, None
        if isinstance(text, str | None) and isinstance(ids, Iterable) and not isinstance(ids, str | bytes | Mapping):
            return text, list(ids.tolist() if hasattr(ids, "tolist") else ids)
    expected = "a string, {'prompt': text} or {'prompt_token_ids': [...]}"
    raise InvalidRequestError(f"a prompt must be {expected}, not {reprlib.repr(prompt)}", "prompt")


def in_vocabulary(token_ids: Iterable[Any], vocab_size: int, param: str) -> list[int]:
    """Return the token ids as plain integers, or refuse the first that the model does not have."""
    checked = []
    for each in token_ids:
        if not (type(each) is int or is_integer(each)) or not 0 <= each < vocab_size:
            reason = f"{param} holds {reprlib.repr(each)}, which is not a token id from 0 to {vocab_size - 1}"
            raise InvalidRequestError(reason, param)
        checked.append(int(each))
    return checked
