"""Keeps text that spells a control token, such as `<|im_end|>`, from being tokenised as one.

Such text gets a `BREAK` after its first character. The chat template passes that on, and `Tokenizer.encode` tokenises
the two sides apart.
"""

import itertools
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

# Digits, because they survive whatever a template does to a text, such as `tojson` and `upper`.
BREAK = str(10**23 + secrets.randbelow(10**23))
_PUNCTUATION = re.compile(r"[^\w -]")
_SHARED_PREFIX = 3


class ControlTokens:
    """The spellings that only a chat template may write."""

    def __init__(self, spellings: Iterable[str]) -> None:
        ordered = sorted({each for each in spellings if len(each) > 1})
        self._first_characters = re.compile(f"(?={_any_of(ordered, _SHARED_PREFIX)})." if ordered else "(?!)", re.S)

    def as_text(self, value: Any) -> Any:
        """Break every spelling in a text, or in the texts of a JSON value."""
        if isinstance(value, str):
            return self._first_characters.sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, list):
            return [self.as_text(each) for each in value]
        if isinstance(value, Mapping):
            return {self.as_text(key): self.as_text(each) for key, each in value.items()}
        return value

    def role_as_text(self, role: str) -> str:
        """Some templates build a token around the role, so a role can also spell the end of one and start another."""
        return _PUNCTUATION.sub(rf"{BREAK}\g<0>{BREAK}", self.as_text(role))


def _any_of(ordered: list[str], depth: int) -> str:
    """Return a pattern that branches a character at a time, since a vocabulary can have thousands of spellings."""
    if not depth:
        return "|".join(map(re.escape, ordered))
    branches = [
        f"{re.escape(first)}(?:{_any_of([each[1:] for each in group], depth - 1)})"
        for first, group in itertools.groupby(ordered, key=lambda each: each[:1])
    ]
    return "|".join(branches)
