"""Attention on the C++ kernel, and the cache layout that it reads (csrc/pages.h)."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotshoe.plugin import AttentionBackend, AttentionSpec, Feature, GenerationStep, Step, StepSize
from hotshoe.portable import PortableCache
from hotshoe_cpu._kernels import STORAGE_CODES, Kernel, Kernels, output, rows, vector
from hotshoe_cpu._library import BFLOAT16_PAIRS, INT16_PAIRS
from hotshoe_cpu._pages import map_bytes

PAGE_TOKENS = 16
_MOST_TILE_ROWS = 12
_SEGMENT_TOKENS = 512
_SHARED_QUERIES = 32
_BATCHED_QUERIES = 96


def _page_shape(spec: AttentionSpec) -> tuple[int, ...]:
    sizes = (spec.head_size,) if spec.latent else (spec.head_size, spec.output_size)
    return (spec.kv_heads, sum(size + -size % PAGE_TOKENS for size in sizes), PAGE_TOKENS)


def step_layout(
    query_lens: NDArray[np.int32],
    context_lens: NDArray[np.int32],
    block_tables: NDArray[np.int32],
    window_tables: NDArray[np.int32] | None = None,
) -> Tensor:
    """Put all that varies from step to step behind one pointer, so that a recording holds for any batch."""
    tables = block_tables[None] if window_tables is None else np.concatenate((block_tables[None], window_tables))
    header = (len(query_lens), block_tables.shape[1], len(tables))
    return torch.from_numpy(np.concatenate((header, query_lens, context_lens, tables.ravel()), dtype=np.int32))


class CpuCache(PortableCache):
    """A KV cache in the page layout that the C++ attention kernel reads."""

    supported_features: tuple[Feature, ...] = ("narrow_values", "latent_attention", "cache_groups")
    tensors: Sequence[Tensor] = ()
    """What holds the blocks: one for each layer, or with cache groups one for all."""

    def block_shape(self, layer: AttentionSpec) -> tuple[int, ...]:
        return (self.spec.block_size // PAGE_TOKENS, *_page_shape(layer))

    def new_storage(self, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        self.tensors = ()
        # One mapping, or each layer would be rounded up to whole huge pages.
        sizes = [torch.Size(shape).numel() for shape in shapes]
        layers = map_bytes(sum(sizes) * self.spec.dtype.itemsize).view(self.spec.dtype).split(sizes)
        self.tensors = [layer.view(shape) for layer, shape in zip(layers, shapes, strict=True)]
        return list(self.tensors)


class CpuAttention(AttentionBackend[Tensor]):
    """The attention backend on the C++ kernel."""

    supported_features: tuple[Feature, ...] = (
        "attention_sinks",
        "chunked_attention",
        "narrow_values",
        "latent_attention",
        "position_bias",
        "lookahead",
        "cache_groups",
    )

    def __init__(self, kernels: Kernels, products: torch.dtype | None = None) -> None:
        self._kernels = kernels
        self._pairs = None
        if products == torch.bfloat16:
            self._pairs = BFLOAT16_PAIRS
        elif products == torch.float16 and kernels.has_arithmetic(INT16_PAIRS):
            self._pairs = INT16_PAIRS

    def prepare(self, step: Step) -> Tensor:
        if isinstance(step, GenerationStep):
            return step_layout(step.query_lens, step.context_lens, step.block_tables, step.window_tables)
        return step_layout(step.query_lens, step.query_lens, np.empty((0, 0), np.int32))

    def paged(
        self, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, metadata: Tensor, spec: AttentionSpec
    ) -> Tensor:
        return self._attend(query, key, value, cache, metadata, spec)

    def cacheless(self, query: Tensor, key: Tensor, value: Tensor, metadata: Tensor, spec: AttentionSpec) -> Tensor:
        return self._attend(query, key, value, None, metadata, spec)

    def with_sinks(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor | None,
        metadata: Tensor,
        spec: AttentionSpec,
        sinks: Tensor,
    ) -> Tensor:
        return self._attend(query, key, value, cache, metadata, spec, sinks)

    def with_position_bias(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor | None,
        metadata: Tensor,
        spec: AttentionSpec,
        bias: Tensor,
    ) -> Tensor:
        return self._attend(query, key, value, cache, metadata, spec, bias=bias)

    def with_lookahead(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor | None,
        metadata: Tensor,
        spec: AttentionSpec,
        lookahead: Tensor,
    ) -> Tensor:
        return self._attend(query, key, value, cache, metadata, spec, lookahead=lookahead)

    def workspace_bytes(self, spec: AttentionSpec, size: StepSize) -> int:
        scores = self._kernels.threads * (_MOST_TILE_ROWS + 1) * size.context
        own_pages = (size.tokens // PAGE_TOKENS + size.sequences) * torch.Size(_page_shape(spec)).numel()
        segments = size.context // _SEGMENT_TOKENS + 1
        kept = self._kernels.threads * _SHARED_QUERIES * segments * (spec.output_size + 2 * PAGE_TOKENS)
        queries = self._kernels.threads * _BATCHED_QUERIES * (spec.head_size + 2 * PAGE_TOKENS)
        return 4 * (scores + own_pages + kept + queries)

    def _storage(self, spec: AttentionSpec, cache: Tensor | None) -> int:
        """Return what the pages hold. Only this kernel reads a cache, so its dtype need only be as wide."""
        if cache is not None and cache.dtype == torch.float32:
            return STORAGE_CODES[torch.float32]
        if self._pairs and not spec.latent:
            return self._pairs
        return STORAGE_CODES[torch.float32 if cache is None else torch.float16]

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor | None,
        layout: Tensor,
        spec: AttentionSpec,
        sinks: Tensor | None = None,
        lookahead: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        described: tuple[Tensor | None, int, int, int] = (None, self._storage(spec, None), 0, 0)
        if cache is not None:
            if cache.shape[2:] != _page_shape(spec) or not cache[0].is_contiguous():
                raise ValueError(f"a cache of shape {list(cache.shape)} was not made for {spec}")
            described = (cache, self._storage(spec, cache), cache.shape[0], cache.shape[1] * PAGE_TOKENS)
        count = query.shape[0]
        heads = spec.heads
        kv_heads = spec.kv_heads
        size = spec.head_size
        out = output(count, heads, spec.output_size)
        values = (None, 0) if spec.latent else rows(value, count, kv_heads, spec.output_size)
        reach = 0 if bias is None else bias.shape[1] // 2
        self._kernels.call(
            Kernel.ATTENTION,
            out,
            *rows(query, count, heads, size),
            *rows(key, count, kv_heads, size),
            *values,
            count,
            layout,
            *described,
            *(heads, kv_heads, size),
            *(spec.causal, spec.window or 0, float(spec.scale), float(spec.soft_cap or 0)),
            *(spec.chunk or 0, spec.output_size, None if sinks is None else vector(sinks, heads)),
            None if lookahead is None else vector(lookahead, count, torch.int32),
            *(None if bias is None else vector(bias.flatten(), heads * (2 * reach + 1)), reach),
            *(spec.cache_group, 0 if cache is None else cache.stride(0)),
        )
        return out
