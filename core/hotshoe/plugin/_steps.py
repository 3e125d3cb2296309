"""What the core sends to a runner and what comes back: plain host data that nobody changes once built.

A "row" is a token's index in the packed step. A "sample" is an index into `Sampling.rows`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]

IN_PROMPT = 0.5
"""What a token of the prompt counts for, however often it occurs. Each generated token counts for 1."""


@dataclass(frozen=True, kw_only=True)
class StepLora:
    """A step's LoRA adapters. The core puts them on the device before the runner's turn."""

    slots: Ints
    """Each token's slot, or -1 for none."""
    loads: Mapping[int, Mapping[str, tuple[Floats, Floats]]]
    """For each slot that gets a new adapter, A and B by the name of their module."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """Sequences packed end to end, with no padding."""

    token_ids: Ints
    positions: Ints
    query_lens: Ints
    """How many of the step's tokens belong to each sequence."""
    lora: StepLora | None = None


@dataclass(frozen=True, kw_only=True)
class LogitBias:
    """Add `values` to the logits at (`samples`, `token_ids`). A pair that repeats counts once."""

    samples: Ints
    token_ids: Ints
    values: Floats


@dataclass(frozen=True, kw_only=True)
class Penalties:
    """Shrink the logits at (`samples`, `token_ids`) by `repetition`, then subtract `amounts`."""

    samples: Ints
    token_ids: Ints
    repetition: Floats
    amounts: Floats


class DenseBias(NamedTuple):
    """Add `values`, one for each token of the vocabulary, to the logits of `samples`. It is for the sampler alone."""

    samples: Ints
    values: Floats


class NewTokens(NamedTuple):
    """Tokens to add to the table of `CountedPenalties`."""

    lines: Ints
    places: Ints
    token_ids: Ints
    counts: Floats


@dataclass(frozen=True, kw_only=True)
class CountedPenalties:
    """Penalties from a table of token counts that the sampler keeps on the device. It is for the sampler alone.

    The sampler empties the `cleared` lines and adds `new_tokens`. It then penalises each of `samples` by its line,
    and adds the token that it draws to that line. So the host need not have seen a sequence's latest token.
    """

    cleared: Ints
    new_tokens: NewTokens | None
    samples: Ints
    lines: Ints
    places: Ints
    """How many tokens each line has been given before the drawn one."""
    repetition: Floats
    frequency: Floats
    presence: Floats


@dataclass(frozen=True, kw_only=True)
class AllowedTokens:
    """Restrict each of `samples` to the tokens that its line of `mask` marks."""

    samples: Ints
    mask: Flags


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """One entry for each token that this step draws, in the order of their rows. See `Ops.sample`.

    A sequence has at most one, unless it speculates: then its last token and each drafted one have their own.
    """

    rows: Ints
    temperature: Floats
    min_p: Floats
    top_k: Ints
    top_p: Floats
    uniform: Floats
    """The only randomness there is: the core derives it from seed, sample index and position."""
    bias: LogitBias | None = None
    penalties: Penalties | None = None
    allowed: AllowedTokens | None = None
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside the sampled one; None for no logprobs at all."""
    counted: CountedPenalties | None = None
    """Set only for a runner whose limits say `penalties_on_device`."""
    dense_biases: tuple[DenseBias, ...] = ()
    """Likewise. These biases cover much of the vocabulary, and are left out of `bias`."""


@dataclass(frozen=True, kw_only=True)
class PromptScoring:
    """Report the logprob of `targets` as the tokens that follow `rows`, and of the `logprobs` likeliest."""

    rows: Ints
    targets: Ints
    logprobs: int


@dataclass(frozen=True, kw_only=True)
class CarriedTokens:
    """The tokens at `rows` are not on the host yet: they are these `samples` of the step submitted just before."""

    rows: Ints
    samples: Ints


@dataclass(frozen=True, kw_only=True)
class StepImage:
    """A piece of an image whose features stand in for some tokens. The core encodes it before the runner's turn."""

    pixels: NDArray[np.uint8]
    """[height, width, 3]"""
    key: bytes
    """Equal for equal pixels."""
    rows: Ints
    """The row of each of its features, or -1 for one that falls in another step. The token id there is `-1 - row`."""
    inputs: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """The arrays of a `ProcessedImage`, which has no `pixels`."""


@dataclass(frozen=True, kw_only=True)
class GenerationStep(Step):
    context_lens: Ints
    """Each sequence's length, this step's tokens included."""
    slots: Ints
    """Where each token's key and value go in the cache."""
    block_tables: Ints
    """[sequences, blocks]: each sequence's blocks in order. Those past its context mean nothing, but exist."""
    block_size: int
    sampling: Sampling
    prompt_scoring: PromptScoring | None = None
    carried: CarriedTokens | None = None
    """Set only for a runner whose limits say `overlaps_steps`."""
    images: tuple[StepImage, ...] = ()
    position_shifts: Ints | None = None
    """[tokens, axes]: what images add to each position, where rotary positions have several axes. None for nothing."""
    window_tables: Ints | None = None
    """[groups, sequences, blocks]: the block tables of cache groups 1 and up. See `AttentionSpec.cache_group`."""
    state_routes: Ints | None = None
    """[tokens, 3] for a recurrent model. The core puts it on the device, as the `routes` of the recurrent ops."""


@dataclass(frozen=True, kw_only=True)
class PoolingStep(Step):
    token_types: Ints
    """The segment that each token belongs to, for text pairs."""
    skipped: Ints
    """How many leading tokens of each sequence the pooler leaves out; always fewer than it has."""


@dataclass(frozen=True, kw_only=True)
class TokenLogprobs:
    """Per line, the actual token in column 0 and then the likeliest ones in order."""

    token_ids: Ints
    logprobs: Floats
    ranks: Ints
    """The actual token's rank; the likeliest has 1."""


@dataclass(frozen=True, kw_only=True)
class GenerationResult:
    token_ids: Ints
    finite: Flags
    """Per sample, whether the model's logits were all finite."""
    logprobs: TokenLogprobs | None = None
    prompt_logprobs: TokenLogprobs | None = None


@dataclass(frozen=True, kw_only=True)
class PoolingResult:
    vectors: Floats
    """[sequences, features]: embeddings before their last normalisation, or class logits.

    A model that classifies tokens gives a line for each token instead.
    """
