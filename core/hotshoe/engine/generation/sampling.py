"""Turns requests' sampling rules into the arrays that the sampler applies."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotshoe.engine.generation.checked_params import Biases
from hotshoe.engine.generation.penalties import CountTable, Sample, listed_penalties
from hotshoe.engine.generation.request import GenerationSequence
from hotshoe.engine.scheduling.scheduler import SchedulerConfig
from hotshoe.plugin import AllowedTokens, LogitBias, Sampling
from hotshoe.plugin._steps import DenseBias

_GREEDY_BELOW = 1e-5
_FEW_SAMPLES = 12  # up to here, Python's own integers are quicker than arrays
_WORD = 2**64 - 1


class SamplingBuilder:
    """Builds each step's `Sampling`.

    Most steps sample for the same sequences as the one before, so what follows from those alone is kept.
    """

    def __init__(self, config: SchedulerConfig, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._table = CountTable(config.sequences) if config.limits.penalties_on_device else None
        self._read_params([])

    def build(self, sequences: list[GenerationSequence], rows: list[int], positions: list[int]) -> Sampling:
        if sequences != self._sequences:
            self._read_params(sequences)
        penalties = counted = allowed = None
        if self._with_rules:
            ruled = [Sample(number, sequences[number], positions[rows[number]] + 1) for number in self._with_rules]
            self._update_bias(ruled)
            listed = [sample for sample in ruled if sample.sequence.has_penalties]
            if self._table:
                # A drafted token may be wrong, so it stays out of the table, and the samples after it are listed.
                drafts = {number for number, sequence, _ in listed if number and sequences[number - 1] is sequence}
                counted = self._table.penalties([sample for sample in listed if sample.number not in drafts])
                listed = [sample for sample in listed if sample.number in drafts]
            penalties = listed_penalties(listed)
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
            bias=self._bias,
            dense_biases=self._dense_biases,
            penalties=penalties,
            counted=counted,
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
        self._bias: LogitBias | None = None
        self._dense_biases: tuple[DenseBias, ...] = ()
        self._too_short: list[bool] | None = None

    def _update_bias(self, ruled: Sequence[Sample]) -> None:
        """Keep the same `LogitBias` for as long as it holds, since the sampler then keeps it on the device."""
        too_short = [length - sequence.prompt_length < sequence.params.min_tokens for _, sequence, length in ruled]
        if too_short == self._too_short:
            return
        self._too_short = too_short
        listed = {}
        dense: dict[Biases, tuple[list[int], NDArray[np.float32]]] = {}
        for sample, must_go_on in zip(ruled, too_short, strict=True):
            checked = sample.sequence.request.checked
            biases = checked.early_biases if must_go_on else checked.biases
            if self._table and biases.dense is not None:  # only the core's sampler knows of these
                numbers, _ = dense.setdefault(biases, ([], biases.dense))
                numbers.append(sample.number)
            elif len(biases.token_ids):
                listed[sample.number] = biases
        self._bias = _listed_bias(listed)
        self._dense_biases = tuple(DenseBias(ints(numbers), values) for numbers, values in dense.values())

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


def _listed_bias(by_sample: Mapping[int, Biases]) -> LogitBias | None:
    if not by_sample:
        return None
    return LogitBias(
        samples=np.repeat(ints(list(by_sample)), [len(biases.token_ids) for biases in by_sample.values()]),
        token_ids=np.concatenate([biases.token_ids for biases in by_sample.values()]),
        values=np.concatenate([biases.values for biases in by_sample.values()]),
    )


def _allowed(ruled: Sequence[Sample], vocab_size: int) -> AllowedTokens | None:
    restricted = [sample for sample in ruled if sample.sequence.filter or sample.sequence.params.allowed_token_ids]
    if not restricted:
        return None
    masks = np.zeros((len(restricted), vocab_size), np.bool_)
    for mask, (_, sequence, length) in zip(masks, restricted, strict=True):
        if sequence.filter:
            mask[:] = sequence.filter.masks[length - len(sequence.tokens)]
        else:
            mask[:] = sequence.request.checked.allowed_mask
    return AllowedTokens(samples=ints([sample.number for sample in restricted]), mask=masks)


def ints(values: Sequence[int]) -> NDArray[np.int32]:
    return np.array(values, np.int32)


def _floats(values: Sequence[float] | NDArray[np.float64]) -> NDArray[np.float32]:
    return np.array(values, np.float32)
