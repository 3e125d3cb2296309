"""`thinking_token_budget`: ends a reply's reasoning once it has taken so many tokens."""

import copy
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hotshoe.text.reasoning import Phase, ReasoningFormat
from hotshoe.text.tokenizer import Tokenizer


class Follower(Protocol):
    """Follows a text token by token, as a grammar's matcher does."""

    def copy(self) -> "Follower": ...

    def advance(self, token_id: int) -> None: ...

    def choices(self) -> tuple[NDArray[np.bool_], bool]:
        """Return the mask of the tokens that may come next, and whether the text may end here."""
        ...


class ThinkingBudget:
    """Allows what `inner` does, but only the closing marker once the budget is spent."""

    def __init__(self, inner: Follower, budget: int, markers: ReasoningFormat, phase: Phase, tokenizer: Tokenizer):
        self._inner = inner
        self._tokens_left = budget
        self._markers = markers
        self._phase = phase
        self._tokenizer = tokenizer
        self._recent_text = ""
        (self._closing_ids,) = tokenizer.encode_in_mid_text([markers.closing])

    def copy(self) -> "ThinkingBudget":
        twin = copy.copy(self)
        twin._inner = self._inner.copy()
        return twin

    def advance(self, token_id: int) -> None:
        self._inner.advance(token_id)
        if self._phase is Phase.ANSWER:
            return
        text = self._recent_text + self._tokenizer.token_text(token_id)
        if self._phase is Phase.START:
            text = text.lstrip()
            if text.startswith(self._markers.opening):
                self._phase = Phase.REASONING
            elif not self._markers.opening.startswith(text):
                self._phase = Phase.ANSWER
        elif self._tokens_left:
            self._tokens_left -= 1
        else:
            self._closing_ids = self._closing_ids[1:]
        if self._markers.closing in text or not self._closing_ids:
            self._phase = Phase.ANSWER
        self._recent_text = text[-max(len(self._markers.opening), len(self._markers.closing)) :]

    def choices(self) -> tuple[NDArray[np.bool_], bool]:
        mask, may_end = self._inner.choices()
        if self._phase is not Phase.REASONING or self._tokens_left:
            return mask, may_end
        mask[:] = False
        mask[self._closing_ids[0]] = True
        return mask, False
