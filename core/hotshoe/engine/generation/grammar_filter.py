"""Structured output: which tokens a sequence may take next, and when its text is complete."""

import copy
import functools
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotshoe._types.errors import InvalidRequestError
from hotshoe._types.params import SamplingParams
from hotshoe.text.grammar import GrammarCompiler, GrammarError, Matcher, definition_of
from hotshoe.text.tokenizer import Tokenizer

_REMEMBERED_FILTERS = 16


class _Rules(NamedTuple):
    """The sampling parameters that bear on a grammar."""

    endings: tuple[int, ...]
    """The tokens that end a text without being part of it."""
    ignored: tuple[int, ...]
    stops: tuple[int, ...]
    allowed: tuple[int, ...]
    min_tokens: int


class GrammarFilter:
    """Follows one sequence through a grammar, and masks the tokens that may not come next.

    The grammar comes first: `min_tokens` and `ignore_eos` keep a text going only while it can go on.
    """

    def __init__(self, matcher: Matcher, rules: _Rules) -> None:
        self._matcher = matcher
        self._owns_matcher = False
        self._rules = rules
        self._length = 0
        self._draft: list[int] = []
        self.masks = self._next_masks(matcher, 0)
        """For the next token, and then for the one after each drafted token. Empty once the text is complete."""

    def fork(self) -> "GrammarFilter":
        """Return a filter for one sequence. It copies the matcher only when it first needs to change it."""
        return copy.copy(self)

    def advance(self, token_id: int) -> bool:
        """Take a token, and say whether the text can go on."""
        if not self._owns_matcher:
            self._matcher = self._matcher.copy()
            self._owns_matcher = True
        self._matcher.advance(token_id)
        self._length += 1
        if self._draft[:1] == [token_id]:
            self.masks = self.masks[1:]
            self._draft = self._draft[1:]
        else:
            self.masks = self._next_masks(self._matcher, self._length)
            self._draft = []
        return bool(self.masks)

    def admit(self, draft: Sequence[int]) -> list[int]:
        """Return as much of a draft as the grammar allows and leaves room to follow."""
        # On a copy, since not every grammar can be rewound, and a wrong guess must not be able to fail the text.
        scout = self._matcher.copy()
        self.masks = self.masks[:1]
        self._draft = []
        with suppress(GrammarError):
            for token_id in draft:
                if not self.masks[-1][token_id] or token_id in self._rules.endings:
                    break
                scout.advance(token_id)
                masks = self._next_masks(scout, self._length + len(self.masks))
                if not masks:
                    break
                self.masks += masks
                self._draft.append(token_id)
        return self._draft

    def _next_masks(self, matcher: Matcher, length: int) -> list[NDArray[np.bool_]]:
        """Return the mask for where the matcher stands, or none if the text has to end there."""
        rules = self._rules
        mask, may_end = matcher.choices()
        endings = list(rules.endings)
        too_short = length < rules.min_tokens
        if rules.allowed:
            allowed = np.zeros_like(mask)
            allowed[list(rules.allowed)] = True
            mask &= allowed
        mask[endings] = False
        if too_short:
            mask[list(rules.stops)] = False
        if not mask.any():
            if may_end:
                return []
            raise GrammarError("no token both fits it and is left by allowed_token_ids, stop_token_ids and min_tokens")
        if may_end and not too_short:
            mask[endings] = allowed[endings] if rules.allowed else True
            mask[list(rules.ignored)] = False
        return [mask]


class GrammarFilters:
    """Makes the filters that requests start from. Those with equal rules share one, which never changes."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        compiler = GrammarCompiler(tokenizer, vocab_size)
        self._special_ids = tokenizer.special_ids
        self._eos_token_ids = eos_token_ids
        self._make = functools.lru_cache(_REMEMBERED_FILTERS)(
            lambda definition, rules: GrammarFilter(compiler.compile(definition), rules)
        )

    def start(self, params: SamplingParams) -> GrammarFilter | None:
        if params.structured_outputs is None:
            return None
        stops = tuple(params.stop_token_ids or ())
        rules = _Rules(
            endings=(*self._eos_token_ids, *(each for each in stops if each in self._special_ids)),
            ignored=tuple(each for each in self._eos_token_ids if params.ignore_eos and each not in stops),
            stops=stops,
            allowed=tuple(params.allowed_token_ids or ()),
            min_tokens=params.min_tokens,
        )
        try:
            grammar_filter = self._make(definition_of(params.structured_outputs), rules)
            if not grammar_filter.masks:
                raise GrammarError("it allows only an empty text")
        except GrammarError as error:
            field = f"structured_outputs.{params.structured_outputs._kinds()[0]}"
            raise InvalidRequestError(f"{field} cannot be used: {error}", field) from None
        return grammar_filter
