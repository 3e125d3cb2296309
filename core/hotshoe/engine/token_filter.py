"""Where a request's grammar meets its other rules: which tokens a sample may take next, and when it is complete."""

import copy
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from hotshoe._params import SamplingParams
from hotshoe.text.grammar import GrammarError, Matcher

Mask = NDArray[np.bool_]


class TokenFilter:
    """The grammar comes first: `min_tokens` and `ignore_eos` keep a text going only while it can go on."""

    def __init__(
        self, matcher: Matcher, params: SamplingParams, eos_token_ids: Collection[int], special_ids: Collection[int]
    ) -> None:
        self._matcher = matcher
        self._owns_matcher = False
        self._params = params
        stops = params.stop_token_ids or ()
        self._stops = list(stops)
        self._endings = [*eos_token_ids, *(each for each in stops if each in special_ids)]
        self._ignored = [each for each in eos_token_ids if params.ignore_eos and each not in stops]
        self._length = 0
        self._draft: list[int] = []
        self.masks: list[Mask] = []
        """For the next token, and then for the one after each drafted token. Empty once the text is complete."""
        self._look_ahead(0)

    def fork(self) -> "TokenFilter":
        """Return a filter for one sample. It copies the matcher only when it first needs to change it."""
        return copy.copy(self)

    def advance(self, token_id: int) -> bool:
        """Take a token, and say whether the text can go on."""
        self._own_matcher().advance(token_id)
        self._length += 1
        self.masks = self.masks[1:] if self.masks[1:] and token_id == self._draft.pop(0) else []
        if not self.masks:
            self._look_ahead(0)
        return bool(self.masks)

    def admit(self, draft: Sequence[int]) -> list[int]:
        """Return as much of a draft as the grammar allows and leaves room to follow."""
        matcher, self.masks, fed = self._own_matcher(), self.masks[:1], 0
        for token_id in draft:
            if len(self.masks) <= fed or not self.masks[fed][token_id] or token_id in self._endings:
                break
            matcher.advance(token_id)
            fed += 1
            self._look_ahead(fed)
        matcher.rewind(fed)
        self._draft = list(draft[: len(self.masks) - 1])
        return list(self._draft)

    def _own_matcher(self) -> Matcher:
        if not self._owns_matcher:
            self._matcher, self._owns_matcher = self._matcher.copy(), True
        return self._matcher

    def _look_ahead(self, drafted: int) -> None:
        """Add the mask for where the matcher stands, unless the text has to end there."""
        params, (mask, may_end) = self._params, self._matcher.choices()
        too_short = self._length + drafted < params.min_tokens
        if params.allowed_token_ids:
            allowed = np.zeros_like(mask)
            allowed[params.allowed_token_ids] = True
            mask &= allowed
        mask[self._endings] = False
        if too_short:
            mask[self._stops] = False
        if not mask.any():
            if may_end or drafted:
                return
            raise GrammarError("no token both fits it and is left by allowed_token_ids, stop_token_ids and min_tokens")
        if may_end and not too_short:
            mask[self._endings] = allowed[self._endings] if params.allowed_token_ids else True
            mask[self._ignored] = False
        self.masks.append(mask)
