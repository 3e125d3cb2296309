"""Attention in one launch for a step's prompts, and one for its decodes, which are split by their real lengths."""

from typing import NamedTuple

import torch
from torch import Tensor

from hotshoe.plugin import AttentionBackend, AttentionSpec, Feature, Step, StepSize, Transfer
from hotshoe.portable import PortableCache
from hotshoe_triton._launch import fp8_kind, launch, launch_over_rows, packed_features
from hotshoe_triton._layout import SPAN_TOKENS, Layout, Work
from hotshoe_triton.chip import Chip, head_tiles, power_of_two
from hotshoe_triton.kernels.attention import attend, merge, write_cache

_MERGED_AT_ONCE = 8


class TritonCache(PortableCache):
    """The portable layout, so that portable attention can stand in for a kernel."""

    supported_features = PortableCache.supported_features
    spare_blocks = 1  # where the padding of a graph writes


class Extras(NamedTuple):
    """What the optional methods of a backend add. At most one is set."""

    sinks: Tensor | None = None
    position_bias: Tensor | None = None
    lookahead: Tensor | None = None


class TritonAttention(AttentionBackend[Layout]):
    supported_features: tuple[Feature, ...] = (
        "attention_sinks",
        "chunked_attention",
        "narrow_values",
        "latent_attention",
        "position_bias",
        "lookahead",
        "cache_groups",
        "fp8_cache",
    )

    def __init__(self, transfer: Transfer, chip: Chip) -> None:
        self._transfer = transfer
        self._chip = chip

    def prepare(self, step: Step) -> Layout:
        work = Work(step, self._chip.processors)
        return Layout(*work.room.sections(self._transfer.upload(work.pack(work.room))))

    def paged(
        self, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, metadata: Layout, spec: AttentionSpec
    ) -> Tensor:
        return self._run(query, key, value, cache, metadata, spec, Extras())

    def cacheless(self, query: Tensor, key: Tensor, value: Tensor, metadata: Layout, spec: AttentionSpec) -> Tensor:
        return self._run(query, key, value, None, metadata, spec, Extras())

    def with_sinks(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor | None,
        metadata: Layout,
        spec: AttentionSpec,
        sinks: Tensor,
    ) -> Tensor:
        return self._run(query, key, value, cache, metadata, spec, Extras(sinks=sinks.contiguous()))

    def with_position_bias(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor | None,
        metadata: Layout,
        spec: AttentionSpec,
        bias: Tensor,
    ) -> Tensor:
        return self._run(query, key, value, cache, metadata, spec, Extras(position_bias=bias.contiguous()))

    def with_lookahead(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor | None,
        metadata: Layout,
        spec: AttentionSpec,
        lookahead: Tensor,
    ) -> Tensor:
        return self._run(query, key, value, cache, metadata, spec, Extras(lookahead=lookahead.contiguous()))

    def workspace_bytes(self, spec: AttentionSpec, size: StepSize) -> int:
        return (size.sequences + self._chip.processors) * spec.heads * (spec.output_size + 2) * 4

    def _run(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor | None,
        layout: Layout,
        spec: AttentionSpec,
        extras: Extras,
    ) -> Tensor:
        query, key, value = packed_features(query), packed_features(key), packed_features(value)
        if cache is None:
            return self._attend(query, key[None], value[None], None, layout, spec, extras)
        keys, values = _keys_and_values(cache, spec)
        narrower = cache.dtype != key.dtype and keys.dtype != torch.uint8
        launch_over_rows(
            write_cache,
            self._chip,
            (len(key), spec.kv_heads * spec.head_size),
            *(keys, values, key, None if spec.latent else value),
            layout.slots[min(spec.cache_group, len(layout.slots) - 1)],
            *(*keys.stride()[:3], *key.stride()[:2], *value.stride()[:2]),
            HEAD_SIZE=spec.head_size,
            VALUE_SIZE=spec.output_size,
            BLOCK_SIZE=cache.shape[1],
            LARGEST=torch.finfo(cache.dtype).max if narrower else None,
        )
        return self._attend(query, keys, values, layout.tables, layout, spec, extras)

    def _attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        tables: Tensor | None,
        layout: Layout,
        spec: AttentionSpec,
        extras: Extras,
    ) -> Tensor:
        """Keys and values are [blocks, tokens, heads, size]. With no `tables`, the one block is the step."""
        result = query.new_empty((*query.shape[:2], spec.output_size))
        group = spec.heads // spec.kv_heads
        _, rest, value_depth = head_tiles(spec)
        fp8 = None
        if keys.dtype == torch.uint8:  # the cache is e4m3fn on every card
            fp8 = fp8_kind(self._chip.fp8 if self._chip.fp8 == torch.float8_e4m3fn else None)
        for spans, tokens in ((layout.prompts, SPAN_TOKENS), (layout.decodes, 1)):
            if not len(spans):
                continue
            tiling = self._chip.attention_tiling(spec, query.dtype, decodes=tokens == 1)
            partials = None
            if tokens == 1:
                partials = query.new_empty((len(spans), spec.heads, spec.output_size + 2), dtype=torch.float32)
            launch(
                attend,
                (len(spans), spec.kv_heads * -(-tokens * group // tiling.rows)),
                *(result, partials, query, keys, values, spans, tables, *extras),
                *query.stride()[:2],
                0 if tables is None else keys.stride(0),
                *(*keys.stride()[1:3], *values.stride()[1:3], spec.cache_group),
                *(float(spec.scale), float(spec.soft_cap) if spec.soft_cap else None, spec.window, spec.chunk),
                None if extras.position_bias is None else extras.position_bias.shape[1] // 2,
                KV_HEADS=spec.kv_heads,
                GROUP=group,
                HEAD_SIZE=spec.head_size,
                VALUE_SIZE=spec.output_size,
                BLOCK_SIZE=1 if tables is None else keys.shape[1],
                CAUSAL=spec.causal,
                LATENT=spec.latent,
                FP8=fp8,
                REST=rest,
                VALUE_DEPTH=value_depth,
                **tiling.constants(),
            )
            if partials is not None and len(layout.merges):
                launch(
                    merge,
                    (len(layout.merges), spec.heads),
                    *(result, partials, spans, layout.merges),
                    HEADS=spec.heads,
                    VALUE_SIZE=spec.output_size,
                    ROWS=_MERGED_AT_ONCE,
                    DEPTH=power_of_two(spec.output_size),
                )
        return result


def _keys_and_values(cache: Tensor, spec: AttentionSpec) -> tuple[Tensor, Tensor]:
    """View a layer of `PortableCache` as [blocks, tokens, heads, size] twice, with the same strides."""
    if cache.element_size() == 1:
        cache = cache.view(torch.uint8)
    if spec.latent:
        return cache, cache
    if spec.output_size < spec.head_size:
        return cache, cache[..., spec.head_size :]
    return cache[:, :, 0], cache[:, :, 1]
