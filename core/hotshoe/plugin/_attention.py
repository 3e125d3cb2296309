"""Attention over a packed batch, with or without the paged cache."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from hotshoe.plugin._features import _Part

if TYPE_CHECKING:
    from torch import Tensor

    from hotshoe.plugin._runner import StepSize
    from hotshoe.plugin._steps import Step

MetadataT = TypeVar("MetadataT")


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One attention layer. Query head h reads key head `h // (heads // kv_heads)`."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    causal: bool = True
    window: int | None = None
    """A token sees only those fewer than this many positions away."""
    soft_cap: float | None = None
    """Scaled scores become `soft_cap * tanh(score / soft_cap)`."""
    chunk: int | None = None
    """A token sees only those with the same `position // chunk`. Needs the feature "chunked_attention"."""
    value_size: int | None = None
    """The size of values and of results, if it is less than `head_size`. Needs the feature "narrow_values"."""
    latent: bool = False
    """Whether each value is the start of its key, so that the cache holds keys alone. Needs "latent_attention"."""
    cache_group: int = 0
    """Set by the core, if all parts have the feature "cache_groups", on layers that hold only their window or chunk.

    Such a layer writes and reads through `GenerationStep.window_tables[cache_group - 1]`, or through `block_tables` if
    the step has none. Blocks that lie wholly before what a sequence's first token in the step can see may be another
    sequence's by now, and hold NaN. A block serves one group at a time, so the cache lays the groups over each other.
    """

    @property
    def output_size(self) -> int:
        """The size of one head's value and result."""
        return self.value_size or self.head_size


class AttentionBackend(_Part, ABC, Generic[MetadataT]):
    """A device's attention. Queries and results are [tokens, heads, size], keys and values [tokens, kv_heads, size]."""

    @abstractmethod
    def prepare(self, step: Step) -> MetadataT:
        """Build, once for all layers, what the methods below need to know about a step.

        It gets steps within the limits of the platform's own runners, with or without their padding.
        """

    @abstractmethod
    def paged(
        self, query: Tensor, key: Tensor, value: Tensor, cache: Any, metadata: MetadataT, spec: AttentionSpec
    ) -> Tensor:
        """Write the keys and values to their slots in `cache`, then attend causally over each whole context.

        `cache` is this layer's entry of `CacheEngine.layers`. Slots past the end of a context hold leftovers,
        possibly NaN, and must affect no result. All writes come before all reads: a drafted token that comes as a
        sequence of its own reads what its predecessor writes in the same call.
        """

    @abstractmethod
    def cacheless(self, query: Tensor, key: Tensor, value: Tensor, metadata: MetadataT, spec: AttentionSpec) -> Tensor:
        """Attend within each sequence of a pooling step."""

    def with_sinks(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Any,
        metadata: MetadataT,
        spec: AttentionSpec,
        sinks: Tensor,
    ) -> Tensor:
        """Attend as `paged` does, or as `cacheless` if `cache` is None, with one more score in each softmax.

        `sinks`, [heads], holds that score for each head. It is neither scaled nor capped, and has no value, so it
        only takes weight from the keys. Called only if `supported_features` has "attention_sinks".
        """
        raise NotImplementedError(f"{type(self).__name__} does not implement with_sinks")

    def with_position_bias(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Any,
        metadata: MetadataT,
        spec: AttentionSpec,
        bias: Tensor,
    ) -> Tensor:
        """Attend as `paged` does, or as `cacheless` if `cache` is None, with a term for distance in each score.

        `bias` is [heads, 2 * reach + 1]. A scaled score gets `bias[head, reach + key position - query position]`,
        before any cap; keys beyond the reach take the nearest column. Called only with the feature "position_bias".
        """
        raise NotImplementedError(f"{type(self).__name__} does not implement with_position_bias")

    def with_lookahead(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Any,
        metadata: MetadataT,
        spec: AttentionSpec,
        lookahead: Tensor,
    ) -> Tensor:
        """Attend as `paged` does, or as `cacheless` if `cache` is None, with some tokens seeing ahead.

        `lookahead`, [tokens] of int32, is how many following tokens each also sees, whatever the window. Those are in
        the same step and sequence. Called only with the feature "lookahead".
        """
        raise NotImplementedError(f"{type(self).__name__} does not implement with_lookahead")

    @abstractmethod
    def workspace_bytes(self, spec: AttentionSpec, size: StepSize) -> int:
        """Bound the temporary memory of one call, for the memory plan."""
