"""Turns requests' sampling rules into the arrays that the sampler applies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotshoe.engine.generation.request import GenerationSequence
from hotshoe.plugin import AllowedTokens, LogitBias, Penalties, Sampling

_GREEDY_BELOW = 1e-5
_FEW_SAMPLES = 12  # up to here, Python's own integers are quicker than arrays
_WORD = 2**64 - 1


class _Sample(NamedTuple):
    """One of a step's samples, and the length of the text that it continues, drafted tokens included."""

    number: int
    sequence: GenerationSequence
    length: int


class SamplingBuilder:
    """Builds each step's `Sampling`.

    Most steps sample for the same sequences as the one before, so what follows from those alone is kept.
    """

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._read_params([])

    def build(self, sequences: list[GenerationSequence], rows: list[int], positions: list[int]) -> Sampling:
        if sequences != self._sequences:
            self._read_params(sequences)
        bias = penalties = allowed = None
        if self._with_rules:
            ruled = [_Sample(number, sequences[number], positions[rows[number]] + 1) for number in self._with_rules]
            bias = _bias(ruled)
            penalties = _penalties(ruled)
            allowed = _allowed(ruled, self._vocab_size)
        uniforms = self._temperature  # all zeros, if every sequence is greedy
        if self._draws:
            uniforms = self._uniforms([positions[row] + 1 for row in rows])
        return Sampling(
            rows=ints(rows),
            temperature=self._temperature,
            min_p=self._min_p,
            top_k=self._top_k,
            top_p=self._top_p,
            uniform=uniforms,
            bias=bias,
            penalties=penalties,
            allowed=allowed,
            logprobs=self._logprobs,
        )

    def _read_params(self, sequences: list[GenerationSequence]) -> None:
        params = [sequence.params for sequence in sequences]
        vocab_size = self._vocab_size
        temperatures = [each.temperature if each.temperature >= _GREEDY_BELOW else 0.0 for each in params]
        self._sequences = sequences
        self._draws = any(temperatures)
        self._temperature = _floats(temperatures)
        self._min_p = _floats([each.min_p for each in params])
        self._top_k = ints([each.top_k if 0 < each.top_k < vocab_size else vocab_size for each in params])
        self._top_p = _floats([each.top_p for each in params])
        self._keys = [sequence.random_key for sequence in sequences]
        self._with_rules = [number for number, sequence in enumerate(sequences) if sequence.has_rules]
        self._logprobs = max([each.logprobs for each in params if each.logprobs is not None], default=None)

    def _uniforms(self, lengths: list[int]) -> NDArray[np.float32]:
        if len(lengths) <= _FEW_SAMPLES:
            return _floats(list(map(uniform, self._keys, lengths)))
        return _floats(uniform(np.array(self._keys, np.uint64), np.array(lengths, np.uint64)))


def uniform(key: Any, position: Any) -> Any:
    """Hash integers, or arrays of uint64, to numbers in [0, 1) that float32 holds exactly, as SplitMix64 does."""
    state = (key + (position + 1) * 0x9E3779B97F4A7C15) & _WORD
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _WORD
    return (state >> 40) / 2**24


def _bias(ruled: Sequence[_Sample]) -> LogitBias | None:
    samples: list[int] = []
    token_ids: list[int] = []
    values: list[float] = []
    for number, sequence, length in ruled:
        biases = sequence.params.logit_bias
        if length - sequence.prompt_length < sequence.params.min_tokens:
            endings = (*sequence.request.eos_token_ids, *sequence.request.endings)
            biases = {**(biases or {}), **dict.fromkeys(endings, -np.inf)}
        if biases:
            samples += [number] * len(biases)
            token_ids += biases.keys()
            values += biases.values()
    if not samples:
        return None
    return LogitBias(samples=ints(samples), token_ids=ints(token_ids), values=_floats(values))


def _penalties(ruled: Sequence[_Sample]) -> Penalties | None:
    """Gather the penalties of these samples.

    Repetition counts the prompt too; presence and frequency count only what was generated.
    """
    columns = []
    for number, sequence, length in ruled:
        if sequence.has_penalties:
            params = sequence.params
            text = sequence.tokens + sequence.draft[: length - len(sequence.tokens)]
            token_ids, which = np.unique(ints(text), return_inverse=True)
            counts = np.bincount(which[sequence.prompt_length :], minlength=len(token_ids))
            amounts = params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
            columns.append(
                (np.full_like(token_ids, number), token_ids, np.full_like(amounts, params.repetition_penalty), amounts)
            )
    if not columns:
        return None
    samples, token_ids, repetition, amounts = (np.concatenate(column) for column in zip(*columns, strict=True))
    return Penalties(samples=samples, token_ids=token_ids, repetition=_floats(repetition), amounts=_floats(amounts))


def _allowed(ruled: Sequence[_Sample], vocab_size: int) -> AllowedTokens | None:
    restricted = [sample for sample in ruled if sample.sequence.filter or sample.sequence.params.allowed_token_ids]
    if not restricted:
        return None
    masks = np.zeros((len(restricted), vocab_size), np.bool_)
    for mask, (_, sequence, length) in zip(masks, restricted, strict=True):
        if sequence.filter:
            mask[:] = sequence.filter.masks[length - len(sequence.tokens)]
        else:
            mask[sequence.params.allowed_token_ids] = True
    return AllowedTokens(samples=ints([sample.number for sample in restricted]), mask=masks)


def ints(values: Sequence[int]) -> NDArray[np.int32]:
    return np.array(values, np.int32)


def _floats(values: Sequence[float] | NDArray[np.float64]) -> NDArray[np.float32]:
    return np.array(values, np.float32)
