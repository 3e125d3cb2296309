"""What the engine must know of a reply that is more than an answer, so that a grammar binds the answer alone."""

import copy
import enum
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hotshoe._types.params import SamplingParams
from hotshoe.text.grammar import GrammarError, Matcher
from hotshoe.text.reasoning import Phase, ReasoningFormat
from hotshoe.text.tokenizer import Tokenizer

_PROMPT_END_TOKENS = 48  # enough for any marker, even a byte at a time


@dataclass(frozen=True)
class ReplyRules:
    """The parts that a reply may have beside its answer."""

    reasoning: ReasoningFormat | None = None
    prefill: str = ""
    """The start of the reply, if the client wrote that."""
    call_starts: tuple[str, ...] = ()
    """An answer that starts with one of these is a tool call, which a grammar does not bind."""
    kept_token_ids: frozenset[int] = frozenset()
    """The special tokens that are markers, and so stay in the text."""

    def phase_after(self, prompt_token_ids: Sequence[int], tokenizer: Tokenizer) -> Phase:
        if self.reasoning is None:
            return Phase.ANSWER
        return self.reasoning.phase_after(tokenizer.decode(prompt_token_ids[-_PROMPT_END_TOKENS:]), self.prefill)


@dataclass(kw_only=True)
class ReplyParams(SamplingParams):
    """Sampling parameters with rules of their own, in place of those that follow from `reasoning_parser`."""

    reply_rules: ReplyRules = ReplyRules()


class _Part(enum.Enum):
    REASONING = enum.auto()
    ANSWER = enum.auto()
    CALL = enum.auto()


_Way = tuple[tuple[int, ...], _Part]
"""The tokens that are still to come before a part of the reply begins."""


class AnswerMatcher:
    """Follows a reply whose answer must fit a grammar, and whose reasoning and tool calls are free.

    Between the parts it allows only their markers, spelt as the tokenizer spells them.
    """

    def __init__(self, grammar: Matcher, rules: ReplyRules, phase: Phase, tokenizer: Tokenizer, vocab_size: int):
        self._grammar = grammar
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._closing = ""
        self._after_reasoning: list[_Way] = []
        self._answer: Matcher | None = None
        """Set while the latest tokens may be the answer."""
        self._free_part: _Part | None = None
        self._recent_text = ""
        self._ways: list[_Way] = []

        calls = dict.fromkeys(rules.call_starts, _Part.CALL)
        first = {"": _Part.ANSWER, **calls}
        if reasoning := rules.reasoning:
            self._closing = reasoning.closing
            parts = {reasoning.answer_opening: _Part.ANSWER, **calls}
            self._after_reasoning = self._spelt({gap + text: parts[text] for gap in reasoning.gaps for text in parts})
            if phase is Phase.START:
                first = {reasoning.opening: _Part.REASONING, **parts}
            elif phase is Phase.REASONING:
                first = {"": _Part.REASONING}
        self._follow(self._spelt(first))

    def copy(self) -> "AnswerMatcher":
        twin = copy.copy(self)
        twin._answer = self._answer and self._answer.copy()
        return twin

    def advance(self, token_id: int) -> None:
        if self._free_part is _Part.REASONING:
            self._reason(token_id)
        elif self._free_part is None:
            if self._answer and self._ways and not self._answer.allows(token_id):
                self._answer = None
            if self._answer:
                self._answer.advance(token_id)
            self._follow([(tokens[1:], part) for tokens, part in self._ways if tokens[0] == token_id])

    def choices(self) -> tuple[NDArray[np.bool_], bool]:
        if self._free_part:
            return np.ones(self._vocab_size, np.bool_), self._free_part is _Part.CALL
        mask, may_end = self._answer.choices() if self._answer else (np.zeros(self._vocab_size, np.bool_), False)
        mask[[tokens[0] for tokens, _ in self._ways]] = True
        return mask, may_end

    def _reason(self, token_id: int) -> None:
        text = self._recent_text + self._tokenizer.token_text(token_id)
        self._recent_text = text[-len(self._closing) :]
        _, closed, rest = text.partition(self._closing)
        if rest.strip("\n"):
            raise GrammarError(f"one token both ended the reasoning and began the answer, with {rest!r}")
        if closed:
            self._free_part = None
            self._follow(self._after_reasoning)

    def _follow(self, ways: list[_Way]) -> None:
        self._ways = [(tokens, part) for tokens, part in ways if tokens]
        for tokens, part in ways:
            if not tokens and part is _Part.ANSWER:
                self._answer = self._grammar.copy()
            elif not tokens:
                self._free_part = part
        if self._free_part:
            self._answer = None

    def _spelt(self, parts: dict[str, _Part]) -> list[_Way]:
        spellings = self._tokenizer.encode_in_mid_text(list(parts))
        ways = zip(map(tuple, spellings), parts.values(), strict=True)
        return [(tokens, part) for tokens, part in ways if all(each < self._vocab_size for each in tokens)]
