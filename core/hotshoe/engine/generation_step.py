"""Turns the scheduler's chunks into the plain data that a runner gets."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hotshoe.engine.generation_request import Sample
from hotshoe.engine.sequence import Chunk
from hotshoe.plugin import (
    AllowedTokens,
    CarriedTokens,
    GenerationStep,
    LogitBias,
    Penalties,
    PromptScoring,
    Sampling,
)

GREEDY_BELOW = 1e-5


def build_step(chunks: Sequence[Chunk[Sample]], block_size: int, vocab_size: int) -> GenerationStep:
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    carried_rows, carried_samples, sampled_rows, sampled = [], [], [], []
    scored_rows: list[int] = []
    scored_targets: list[int] = []
    likeliest = 0
    block_tables = np.zeros((len(chunks), -(-max(chunk.end for chunk in chunks) // block_size)), np.int32)

    for line, chunk in enumerate(chunks):
        sample, first_row = chunk.sequence, len(token_ids)
        if chunk.end > len(sample.tokens):
            carried_rows.append(first_row)
            carried_samples.append(chunk.carried_sample)
            token_ids.append(0)
        else:
            token_ids += sample.tokens[chunk.start : chunk.end]
        span, blocks = range(chunk.start, chunk.end), sample.blocks
        positions += span
        slots += [blocks[position // block_size] * block_size + position % block_size for position in span]
        used = -(-chunk.end // block_size)
        block_tables[line, :used] = blocks[:used]
        if chunk.sample is not None:
            sampled_rows.append(len(token_ids) - 1)
            sampled.append(chunk)
        if scored := scored_positions(chunk):
            scored_rows += range(first_row, first_row + len(scored))
            scored_targets += sample.tokens[scored.start + 1 : scored.stop + 1]
            likeliest = max(likeliest, sample.params.prompt_logprobs or 0)

    scoring = PromptScoring(rows=_ints(scored_rows), targets=_ints(scored_targets), logprobs=likeliest)
    return GenerationStep(
        token_ids=_ints(token_ids),
        positions=_ints(positions),
        query_lens=_ints([chunk.end - chunk.start for chunk in chunks]),
        context_lens=_ints([chunk.end for chunk in chunks]),
        slots=_ints(slots),
        block_tables=block_tables,
        block_size=block_size,
        sampling=_sampling(sampled, sampled_rows, vocab_size),
        prompt_scoring=scoring if scored_rows else None,
        carried=CarriedTokens(rows=_ints(carried_rows), samples=_ints(carried_samples)) if carried_rows else None,
    )


def scored_positions(chunk: Chunk[Sample]) -> range:
    """The chunk's positions whose logits give the logprob of a prompt token."""
    sample = chunk.sequence
    return range(chunk.start, min(chunk.end, sample.prompt_length - 1) if sample.scores_prompt else 0)


def uniform(key: int, position: int) -> float:
    """Hash to a number in [0, 1) that float32 holds exactly. The mixing is SplitMix64's."""
    state = (key + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return (state >> 40) / 2**24


def _sampling(chunks: Sequence[Chunk[Sample]], rows: list[int], vocab_size: int) -> Sampling:
    params = [chunk.sequence.params for chunk in chunks]
    draws = [each.temperature >= GREEDY_BELOW for each in params]
    return Sampling(
        rows=_ints(rows),
        temperature=_floats([each.temperature * draw for each, draw in zip(params, draws, strict=True)]),
        min_p=_floats([each.min_p for each in params]),
        top_k=_ints([each.top_k if 0 < each.top_k < vocab_size else vocab_size for each in params]),
        top_p=_floats([each.top_p for each in params]),
        uniform=_floats(
            [draw and uniform(c.sequence.random_key, c.end) for c, draw in zip(chunks, draws, strict=True)]
        ),
        bias=_bias(chunks),
        penalties=_penalties(chunks),
        allowed=_allowed(chunks, vocab_size),
        logprobs=max((each.logprobs for each in params if each.logprobs is not None), default=None),
    )


def _bias(chunks: Sequence[Chunk[Sample]]) -> LogitBias | None:
    samples: list[int] = []
    token_ids: list[int] = []
    values: list[float] = []
    for index, chunk in enumerate(chunks):
        sample = chunk.sequence
        biases = sample.params.logit_bias
        if sample.params.min_tokens and chunk.end - sample.prompt_length < sample.params.min_tokens:
            endings = (*sample.request.eos_token_ids, *sample.request.stop_token_ids)
            biases = {**(biases or {}), **dict.fromkeys(endings, -np.inf)}
        if biases:
            samples += [index] * len(biases)
            token_ids += biases.keys()
            values += biases.values()
    return LogitBias(samples=_ints(samples), token_ids=_ints(token_ids), values=_floats(values)) if samples else None


def _penalties(chunks: Sequence[Chunk[Sample]]) -> Penalties | None:
    """Repetition counts the prompt too; presence and frequency count only what was generated."""
    columns = []
    for index, chunk in enumerate(chunks):
        sample, params = chunk.sequence, chunk.sequence.params
        if sample.has_penalties:
            token_ids, which = np.unique(_ints(sample.tokens), return_inverse=True)
            counts = np.bincount(which[sample.prompt_length :], minlength=len(token_ids))
            amounts = params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
            columns.append(
                (np.full_like(token_ids, index), token_ids, np.full_like(amounts, params.repetition_penalty), amounts)
            )
    if not columns:
        return None
    samples, token_ids, repetition, amounts = (np.concatenate(column) for column in zip(*columns, strict=True))
    return Penalties(samples=samples, token_ids=token_ids, repetition=_floats(repetition), amounts=_floats(amounts))


def _allowed(chunks: Sequence[Chunk[Sample]], vocab_size: int) -> AllowedTokens | None:
    samples = (chunk.sequence for chunk in chunks)
    restricted = {index: each for index, each in enumerate(samples) if each.filter or each.params.allowed_token_ids}
    if not restricted:
        return None
    mask = np.zeros((len(restricted), vocab_size), np.bool_)
    for line, sample in zip(mask, restricted.values(), strict=True):
        line[sample.filter.masks[0] if sample.filter else sample.params.allowed_token_ids] = True
    return AllowedTokens(samples=_ints(list(restricted)), mask=mask)


def _ints(values: Sequence[int]) -> NDArray[np.int32]:
    return np.array(values, np.int32)


def _floats(values: Sequence[float] | NDArray[np.float64]) -> NDArray[np.float32]:
    return np.array(values, np.float32)
