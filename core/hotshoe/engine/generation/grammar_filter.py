"""Structured output and `bad_words`: which tokens a sequence may take next, and when its text is complete."""

import copy
import functools
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotshoe._types.errors import InvalidRequestError
from hotshoe._types.params import SamplingParams
from hotshoe.engine.generation.bad_words import BadWords
from hotshoe.engine.generation.reply_rules import AnswerMatcher, ReplyRules
from hotshoe.engine.generation.thinking_budget import Follower, ThinkingBudget
from hotshoe.text.grammar import Allowance, GrammarCompiler, GrammarError, definition_of
from hotshoe.text.reasoning import Phase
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
    bad_words: tuple[str, ...]
    thinking_budget: int | None


class _AnyText:
    """Stands in for a grammar where there are only words to keep out."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def copy(self) -> "_AnyText":
        return self

    def advance(self, token_id: int) -> None:
        return

    def choices(self) -> tuple[NDArray[np.bool_], bool]:
        return np.ones(self._vocab_size, np.bool_), True


class GrammarFilter:
    """Follows one sequence through a grammar, and masks the tokens that may not come next.

    The grammar comes first: `min_tokens` and `ignore_eos` keep a text going only while it can go on.
    """

    def __init__(self, matcher: Follower, rules: _Rules, bad_words: BadWords) -> None:
        self._matcher = matcher
        self._owns_matcher = False
        self._rules = rules
        self._bad_words = bad_words
        self._recent: tuple[int, ...] = ()
        self._allowance = Allowance()
        self._length = 0
        self._draft: list[int] = []
        self.masks = self._next_masks(matcher, 0, ())
        """For the next token, and then for the one after each drafted token. Empty once the text is complete."""

    @property
    def seconds_per_mask(self) -> float:
        """What its grammar's masks have lately taken."""
        return self._allowance.recent_seconds

    def is_slow_to_take(self, token_id: int) -> bool:
        """Say whether `advance` would compute a mask that other requests should not wait for."""
        return self._allowance.is_overdrawn and self._draft[:1] != [token_id]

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
        self._recent = self._bad_words.remember(self._recent, token_id)
        if self._draft[:1] == [token_id]:
            self.masks = self.masks[1:]
            self._draft = self._draft[1:]
        else:
            with self._allowance.for_one_mask():
                self.masks = self._next_masks(self._matcher, self._length, self._recent)
            self._draft = []
        return bool(self.masks)

    def admit(self, draft: Sequence[int]) -> list[int]:
        """Return as much of a draft as the grammar allows and leaves room to follow."""
        # On a copy, since not every grammar can be rewound, and a wrong guess must not be able to fail the text.
        scout = self._matcher.copy()
        recent = self._recent
        # A draft model's grows a token at a time, and the masks so far stand.
        known = len(self._draft) if self._draft == draft[: len(self._draft)] else 0
        self.masks = self.masks[: 1 + known]
        self._draft = self._draft[:known]
        with suppress(GrammarError):
            for token_id in self._draft:
                scout.advance(token_id)
                recent = self._bad_words.remember(recent, token_id)
            for token_id in draft[known:]:
                if self._allowance.is_overdrawn or not self.masks[-1][token_id] or token_id in self._rules.endings:
                    break
                scout.advance(token_id)
                recent = self._bad_words.remember(recent, token_id)
                with self._allowance.for_one_mask():
                    masks = self._next_masks(scout, self._length + len(self.masks), recent)
                if not masks:
                    break
                self.masks += masks
                self._draft.append(token_id)
        return self._draft

    def _next_masks(self, matcher: Follower, length: int, recent: tuple[int, ...]) -> list[NDArray[np.bool_]]:
        """Return the mask for where the matcher stands, or none if the text has to end there."""
        rules = self._rules
        mask, may_end = matcher.choices()
        endings = list(rules.endings)
        too_short = length < rules.min_tokens
        if rules.allowed:
            allowed = np.zeros_like(mask)
            allowed[list(rules.allowed)] = True
            mask &= allowed
        banned = self._bad_words.banned_after(recent)
        mask[endings + banned] = False
        if too_short:
            mask[list(rules.stops)] = False
        if not mask.any():
            if may_end:
                return []
            others = "allowed_token_ids, bad_words, stop_token_ids and min_tokens"
            raise GrammarError(f"no token both fits it and is left by {others}")
        if may_end and not too_short:
            mask[endings] = allowed[endings] if rules.allowed else True
            mask[[*rules.ignored, *banned]] = False
        return [mask]


class GrammarFilters:
    """Makes the filters that requests start from. Those with equal rules share one, which never changes."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._compiler = GrammarCompiler(tokenizer, vocab_size)
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._remembered = functools.lru_cache(_REMEMBERED_FILTERS)(self._make)

    @staticmethod
    def are_needed(params: SamplingParams, reply: ReplyRules) -> bool:
        return bool(params.structured_outputs or params.bad_words) or _binding_budget(params, reply) is not None

    def start(self, params: SamplingParams, reply: ReplyRules, phase: Phase) -> GrammarFilter:
        form = params.structured_outputs
        stops = tuple(params.stop_token_ids or ())
        ignores_eos = params.ignore_eos and form is not None  # without a form, an ignored EOS is a token like any other
        rules = _Rules(
            endings=(*self._eos_token_ids, *(each for each in stops if each in self._tokenizer.special_ids)),
            ignored=tuple(each for each in self._eos_token_ids if ignores_eos and each not in stops),
            stops=stops,
            allowed=tuple(params.allowed_token_ids or ()),
            min_tokens=params.min_tokens,
            bad_words=tuple(params.bad_words or ()),
            thinking_budget=_binding_budget(params, reply),
        )
        try:
            definition = None if form is None else definition_of(form)
            grammar_filter = self._remembered(definition, rules, replace(reply, prefill=""), phase)
            if not grammar_filter.masks:
                raise GrammarError("it allows only an empty text")
        except GrammarError as error:
            field = "bad_words" if form is None else f"structured_outputs.{form._kinds()[0]}"
            raise InvalidRequestError(f"{field} cannot be used: {error}", field) from None
        return grammar_filter

    def _make(self, definition: str | None, rules: _Rules, reply: ReplyRules, phase: Phase) -> GrammarFilter:
        try:
            bad_words = BadWords(rules.bad_words, self._tokenizer, self._vocab_size)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"bad_words cannot be used: {error}", "bad_words") from None
        follower = self._follower(definition, reply, phase)
        if reply.reasoning and rules.thinking_budget is not None:
            follower = ThinkingBudget(follower, rules.thinking_budget, reply.reasoning, phase, self._tokenizer)
        return GrammarFilter(follower, rules, bad_words)

    def _follower(self, definition: str | None, reply: ReplyRules, phase: Phase) -> Follower:
        if definition is None:
            return _AnyText(self._vocab_size)
        grammar = self._compiler.compile(definition)
        if phase is Phase.ANSWER and not reply.call_starts:
            return grammar
        return AnswerMatcher(grammar, reply, phase, self._tokenizer, self._vocab_size)


def _binding_budget(params: SamplingParams, reply: ReplyRules) -> int | None:
    """Return `thinking_token_budget`, unless the reply would end before it mattered."""
    budget = params.thinking_token_budget
    if budget is None:
        return None
    if reply.reasoning is None:
        reason = "thinking_token_budget needs a model that reasons, with reasoning_parser set"
        raise InvalidRequestError(reason, "thinking_token_budget")
    if params.max_tokens is not None and budget + 1 >= params.max_tokens:
        return None
    return budget
