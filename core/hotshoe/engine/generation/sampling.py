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


class _Line(NamedTuple):
    """One of a step's samples, and the length of the text that it continues, drafted tokens included."""

    number: int
    sample: GenerationSequence
    length: int


class SamplingBuilder:
    """Most steps sample for the same sequences as the one before, so what follows from those alone is kept."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._read_params([])

    def build(self, samples: list[GenerationSequence], rows: list[int], positions: list[int]) -> Sampling:
        if samples != self._samples:
            self._read_params(samples)
        bias = penalties = allowed = None
        if self._ruled:
            lines = [_Line(number, samples[number], positions[rows[number]] + 1) for number in self._ruled]
            bias, penalties, allowed = _bias(lines), _penalties(lines), _allowed(lines, self._vocab_size)
        return Sampling(
            rows=ints(rows),
            temperature=self._temperature,
            min_p=self._min_p,
            top_k=self._top_k,
            top_p=self._top_p,
            uniform=self._uniforms([positions[row] + 1 for row in rows]) if self._draws else self._temperature,
            bias=bias,
            penalties=penalties,
            allowed=allowed,
            logprobs=self._logprobs,
        )

    def _read_params(self, samples: list[GenerationSequence]) -> None:
        params, vocab_size = [sample.params for sample in samples], self._vocab_size
        temperatures = [each.temperature if each.temperature >= _GREEDY_BELOW else 0.0 for each in params]
        self._samples = samples
        self._draws = any(temperatures)
        self._temperature = _floats(temperatures)
        self._min_p = _floats([each.min_p for each in params])
        self._top_k = ints([each.top_k if 0 < each.top_k < vocab_size else vocab_size for each in params])
        self._top_p = _floats([each.top_p for each in params])
        self._keys = [sample.random_key for sample in samples]
        self._ruled = [number for number, sample in enumerate(samples) if sample.has_rules]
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


def _bias(lines: Sequence[_Line]) -> LogitBias | None:
    samples: list[int] = []
    token_ids: list[int] = []
    values: list[float] = []
    for number, sample, length in lines:
        biases = sample.params.logit_bias
        if length - sample.prompt_length < sample.params.min_tokens:
            endings = (*sample.request.eos_token_ids, *sample.request.endings)
            biases = {**(biases or {}), **dict.fromkeys(endings, -np.inf)}
        if biases:
            samples += [number] * len(biases)
            token_ids += biases.keys()
            values += biases.values()
    return LogitBias(samples=ints(samples), token_ids=ints(token_ids), values=_floats(values)) if samples else None


def _penalties(lines: Sequence[_Line]) -> Penalties | None:
    """Repetition counts the prompt too; presence and frequency count only what was generated."""
    columns = []
    for number, sample, length in lines:
        if sample.has_penalties:
            params, text = sample.params, sample.tokens + sample.draft[: length - len(sample.tokens)]
            token_ids, which = np.unique(ints(text), return_inverse=True)
            counts = np.bincount(which[sample.prompt_length :], minlength=len(token_ids))
            amounts = params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
            columns.append(
                (np.full_like(token_ids, number), token_ids, np.full_like(amounts, params.repetition_penalty), amounts)
            )
    if not columns:
        return None
    samples, token_ids, repetition, amounts = (np.concatenate(column) for column in zip(*columns, strict=True))
    return Penalties(samples=samples, token_ids=token_ids, repetition=_floats(repetition), amounts=_floats(amounts))


def _allowed(lines: Sequence[_Line], vocab_size: int) -> AllowedTokens | None:
    restricted = [line for line in lines if line.sample.filter or line.sample.params.allowed_token_ids]
    if not restricted:
        return None
    masks = np.zeros((len(restricted), vocab_size), np.bool_)
    for mask, (_, sample, length) in zip(masks, restricted, strict=True):
        if sample.filter:
            mask[:] = sample.filter.masks[length - len(sample.tokens)]
        else:
            mask[sample.params.allowed_token_ids] = True
    return AllowedTokens(samples=ints([line.number for line in restricted]), mask=masks)


def ints(values: Sequence[int]) -> NDArray[np.int32]:
    return np.array(values, np.int32)


def _floats(values: Sequence[float] | NDArray[np.float64]) -> NDArray[np.float32]:
    return np.array(values, np.float32)
