"""Repetition, presence and frequency penalties, as the sampler takes them.

Repetition counts the prompt too; presence and frequency count only what was generated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hotshoe.engine.generation.request import GenerationSequence
from hotshoe.plugin import Penalties
from hotshoe.plugin._steps import IN_PROMPT, CountedPenalties, NewTokens


class Sample(NamedTuple):
    """One of a step's samples, and the length of the text that it continues, drafted tokens included."""

    number: int
    sequence: GenerationSequence
    length: int


def listed_penalties(samples: Sequence[Sample]) -> Penalties | None:
    """List a penalty for every token in these samples' texts, which the host must know to their ends."""
    columns = []
    for number, sequence, length in samples:
        params = sequence.params
        text = sequence.tokens + sequence.draft[: length - len(sequence.tokens)]
        token_ids, which = np.unique(np.array(text, np.int32), return_inverse=True)
        counts = np.bincount(which[sequence.prompt_length :], minlength=len(token_ids)).astype(np.float32)
        amounts = params.frequency_penalty * counts + params.presence_penalty * counts.clip(max=1)
        columns.append(
            (np.full_like(token_ids, number), token_ids, np.full_like(amounts, params.repetition_penalty), amounts)
        )
    if not columns:
        return None
    numbers, token_ids, repetition, amounts = (np.concatenate(column) for column in zip(*columns, strict=True))
    return Penalties(samples=numbers, token_ids=token_ids, repetition=repetition, amounts=amounts)


@dataclass(slots=True)
class _Line:
    number: int
    length: int = 0
    """How much of its sequence's text it has counted, steps in flight included."""
    places: int = 0
    """How many tokens it has been given. Repeats within the prompt are left out."""


class CountTable:
    """The host's record of the table of token counts on the device: who holds each line, and how far it has counted.

    It relies on every step being run, in order, so it must be replaced after one fails. A sequence that has lost its
    line, as a preempted one may, is counted again from its start.
    """

    def __init__(self, lines: int) -> None:
        self._free = list(reversed(range(lines)))
        self._held: dict[GenerationSequence, _Line] = {}

    def penalties(self, samples: Sequence[Sample]) -> CountedPenalties | None:
        """Describe a step with these samples, no two of which belong to one sequence."""
        if not samples:
            return None
        cleared = self._assign_lines(samples)
        new_tokens = []
        indices: list[int] = []
        settings: list[float] = []
        for number, sequence, length in samples:
            line = self._held[sequence]
            if line.length < length:
                new_tokens.append(_catch_up(line, sequence, length))
            params = sequence.params
            indices += (number, line.number, line.places)
            settings += (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
            # The device adds the token that it draws.
            line.length += 1
            line.places += 1
        numbers, lines, places = np.array(indices, np.int32).reshape(-1, 3).T
        repetition, frequency, presence = np.array(settings, np.float32).reshape(-1, 3).T
        return CountedPenalties(
            cleared=np.array(cleared, np.int32),
            new_tokens=NewTokens(*map(np.concatenate, zip(*new_tokens, strict=True))) if new_tokens else None,
            samples=numbers,
            lines=lines,
            places=places,
            repetition=repetition,
            frequency=frequency,
            presence=presence,
        )

    def _assign_lines(self, samples: Sequence[Sample]) -> list[int]:
        newcomers = [sample.sequence for sample in samples if sample.sequence not in self._held]
        if not newcomers:
            return []
        for sequence in [each for each in self._held if each.finish_reason]:
            self._free.append(self._held.pop(sequence).number)
        if (missing := len(newcomers) - len(self._free)) > 0:
            members = {sample.sequence for sample in samples}
            others = [each for each in self._held if each not in members]
            others.sort(key=lambda each: bool(each.blocks))  # the preempted first
            self._free += [self._held.pop(sequence).number for sequence in others[:missing]]
        for sequence in newcomers:
            self._held[sequence] = _Line(self._free.pop())
        return [self._held[sequence].number for sequence in newcomers]


def _catch_up(line: _Line, sequence: GenerationSequence, length: int) -> NewTokens:
    """List what the device has not drawn into this line: the text so far, or the tokens of an accepted draft."""
    prompt = np.unique(np.array(sequence.tokens[line.length : sequence.prompt_length], np.int32))
    generated = np.array(sequence.tokens[max(line.length, sequence.prompt_length) : length], np.int32)
    token_ids = np.concatenate((prompt, generated))
    counts = np.ones(len(token_ids), np.float32)
    counts[: len(prompt)] = IN_PROMPT
    places = np.arange(line.places, line.places + len(token_ids), dtype=np.int32)
    line.length = length
    line.places += len(token_ids)
    return NewTokens(np.full_like(token_ids, line.number), places, token_ids, counts)
