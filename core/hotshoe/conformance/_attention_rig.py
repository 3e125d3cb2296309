"""Drives a platform's attention and cache by hand, with steps that keep to its runners' limits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotshoe.conformance._compare import require_close, value_tolerance
from hotshoe.conformance._subject import Subject
from hotshoe.plugin import AttentionBackend, AttentionSpec, CacheSpec, GenerationStep
from hotshoe.portable import blank_generation_step, blank_pooling_step

LAYERS = 2
_BIAS_REACH = 9


@dataclass
class Stream:
    """A sequence's queries, keys and values for each layer, fused as [layers, tokens, heads, size]."""

    qkv: Tensor
    expected: Tensor | None
    blocks: list[int]

    def __len__(self) -> int:
        return self.qkv.shape[1]


class Span(NamedTuple):
    stream: Stream
    start: int
    end: int


class Rig:
    """One attention backend and its cache, whose every result is compared with the reference's."""

    def __init__(
        self,
        subject: Subject,
        dtype: str,
        spec: AttentionSpec,
        *,
        paged: bool,
        block_size: int | None = None,
        method: str | None = None,
        cache_dtype: torch.dtype | None = None,
    ):
        self._subject = subject
        self._spec = spec
        self._cache_dtype = cache_dtype
        self._precision = subject.platform.precision(dtype)
        self._limits = subject.limits("generate" if paged else "embed")
        self._backend = subject.platform.attention(self._precision)
        self._tolerance = value_tolerance(*subject.loosest_types(dtype, cached=paged))
        self._heads = (spec.heads, spec.kv_heads, spec.kv_heads)
        self.block_size = block_size or subject.capabilities.block_sizes[0]
        self._method = method or ("paged" if paged else "cacheless")
        self.given_back = 0
        """The block that a cache group's table names wherever the layer has no business reading."""
        if paged:
            device, layers = subject.platform.device, (spec,) * LAYERS
            self.cache = subject.platform.cache_engine(
                CacheSpec(
                    layers=layers, block_size=self.block_size, dtype=cache_dtype or self._precision.cache, device=device
                )
            )

    def stream(self, length: int, blocks: Iterable[int] = (), *, broken: bool = False) -> Stream:
        """A broken stream is all NaN, and its results are not looked at."""
        qkv = torch.randn(LAYERS, length, sum(self._heads), self._spec.head_size).to(self._precision.activations)
        if broken:
            return Stream(qkv.fill_(torch.nan), None, list(blocks))
        if self._cache_dtype:  # values that the cache holds exactly, so that the usual tolerance stands
            qkv = qkv.to(self._cache_dtype).to(qkv.dtype)
        reference = self._subject.reference.attention(self._precision)
        metadata = reference.prepare(blank_pooling_step([length]))
        split = (self._separate(layer.float()) for layer in qkv)
        whole = [Span(Stream(qkv, None, []), 0, length)]
        expected = torch.stack(
            [self._attend(reference, query, key, value, None, metadata, whole) for query, key, value in split]
        )
        return Stream(qkv, expected, list(blocks))

    def paged(self, what: str, *spans: Span) -> None:
        """Compute these spans, in as few steps as the runner's limits allow, and check every result."""
        decodes = [span for span in spans if span.start and span.end - span.start == 1]
        steps = self._group([span for span in spans if not span.start or span.end - span.start > 1])
        if steps and self._limits.mixed_steps:
            steps[0][1:1] = decodes
        elif decodes:
            steps.append(decodes)
        for members in steps:
            metadata = self._backend.prepare(self._generation_step(members))
            for layer in range(LAYERS):
                query, key, value = self._packed(members, layer)
                mixed = self._attend(self._backend, query, key, value, self.cache.layers[layer], metadata, members)
                self._verify(f"{what}: AttentionBackend.{self._method}", members, layer, mixed)

    def cacheless(self, what: str, streams: Sequence[Stream]) -> None:
        for members in self._group([Span(stream, 0, len(stream)) for stream in streams]):
            metadata = self._backend.prepare(blank_pooling_step([span.end for span in members]))
            query, key, value = self._packed(members, 0)
            mixed = self._attend(self._backend, query, key, value, None, metadata, members)
            self._verify(f"{what}: AttentionBackend.{self._method}", members, 0, mixed)

    def _attend(
        self,
        backend: AttentionBackend[Any],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Any,
        metadata: Any,
        members: Sequence[Span],
    ) -> Tensor:
        def like_query(weights: Tensor) -> Tensor:
            return weights.to(self._precision.activations).to(query.device, query.dtype)

        arguments = (query, key, value, cache, metadata, self._spec)
        heads = self._spec.heads
        if self._method == "with_sinks":
            # From a sink that takes almost nothing to one that takes most of the weight.
            return backend.with_sinks(*arguments, like_query(torch.linspace(-2, 6, heads)))
        if self._method == "with_position_bias":
            bias = 2 * torch.arange(heads * (2 * _BIAS_REACH + 1)).sin()
            return backend.with_position_bias(*arguments, like_query(bias.view(heads, -1)))
        if self._method == "with_lookahead":
            return backend.with_lookahead(*arguments, torch.cat(list(map(self._lookahead, members))).to(query.device))
        if cache is None:
            return backend.cacheless(query, key, value, metadata, self._spec)
        return backend.paged(query, key, value, cache, metadata, self._spec)

    def _lookahead(self, span: Span) -> Tensor:
        """Pretend that there are two images, where no check ends a chunk. The second crosses into another block."""
        counts = torch.zeros(len(span.stream), dtype=torch.int32)
        for start, end in ((4, self.block_size - 1), (self.block_size + 4, 2 * self.block_size + 2)):
            image = counts[start:end]
            image += torch.arange(len(image), dtype=torch.int32).flip(0)
        return counts[span.start : span.end]

    def _group(self, prompts: list[Span]) -> list[list[Span]]:
        size = self._limits.prompts_per_step or max(1, len(prompts))
        return [prompts[start : start + size] for start in range(0, len(prompts), size)]

    def _generation_step(self, members: Sequence[Span]) -> GenerationStep:
        size = self.block_size
        step = blank_generation_step([span.end - span.start for span in members], [span.end for span in members], size)
        for table, span in zip(step.block_tables, members, strict=True):
            used = -(-span.end // size)
            table[:used] = span.stream.blocks[:used]
        if self._spec.cache_group:
            return self._with_window_table(step)
        blocks = step.block_tables[np.repeat(np.arange(len(members)), step.query_lens), step.positions // size]
        return replace(step, slots=step.slots + blocks * np.int32(size))

    def _with_window_table(self, step: GenerationStep) -> GenerationStep:
        """Make the table that of the spec's group, with `given_back` for the blocks behind each window."""
        tables = np.full((self._spec.cache_group, *step.block_tables.shape), self.given_back, np.int32)
        reach = self._spec.window or self._spec.chunk
        assert reach is not None
        for sequence, start in enumerate(step.context_lens - step.query_lens):
            first = max(0, start + 1 - reach) // self.block_size
            tables[-1, sequence, first:] = step.block_tables[sequence, first:]
        others = np.full_like(step.block_tables, self.given_back)
        return replace(
            step, window_tables=tables, block_tables=others, slots=step.slots + self.given_back * self.block_size
        )

    def _packed(self, members: Sequence[Span], layer: int) -> tuple[Tensor, ...]:
        fused = torch.cat([span.stream.qkv[layer, span.start : span.end] for span in members])
        return self._separate(fused.to(self._subject.platform.device))

    def _separate(self, fused: Tensor) -> tuple[Tensor, ...]:
        query, key, value = fused.split_with_sizes(self._heads, dim=1)
        return query, key, (key if self._spec.latent else value)[..., : self._spec.output_size]

    def _verify(self, what: str, members: Sequence[Span], layer: int, mixed: Tensor) -> None:
        parts = mixed.cpu().split_with_sizes([span.end - span.start for span in members])
        for (stream, start, end), part in zip(members, parts, strict=True):
            if stream.expected is not None:
                where = f"{what}, for positions {start} to {end - 1} in a step of {len(members)} sequences,"
                require_close(where, part, stream.expected[layer, start:end], self._tolerance)
