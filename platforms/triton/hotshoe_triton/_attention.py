"""Attention in at most two launches: one for a step's prompts, and one, split along contexts, for its decodes."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotshoe.plugin import AttentionBackend, AttentionSpec, GenerationStep, Step, StepSize, Transfer
from hotshoe.portable import PortableCache
from hotshoe_triton._launch import launch, launch_over_rows, packed_rows
from hotshoe_triton.chip import Chip
from hotshoe_triton.kernels.attention import attend, merge
from hotshoe_triton.kernels.elementwise import write_cache

_SPAN_TOKENS = 64
_MOST_SPLITS = 32
_LEAST_SPLIT_KEYS = 256


class TritonCache(PortableCache):
    spare_blocks = 1  # where the padding of a graph writes


class Layout(NamedTuple):
    """A step as the kernels read it. Prompts and decodes are lists of spans, which `kernels.attention` describes."""

    prompts: Tensor | None
    decodes: Tensor | None = None
    slots: Tensor | None = None
    tables: Tensor | None = None


class TritonAttention(AttentionBackend[Layout]):
    def __init__(self, transfer: Transfer, activations: torch.dtype, chip: Chip) -> None:
        self._upload = transfer.upload
        self._activations = activations
        self._chip = chip

    def prepare(self, step: Step) -> Layout:
        if not isinstance(step, GenerationStep):
            return Layout(self._upload(_spans(step.query_lens, step.query_lens)))
        spans = _spans(step.query_lens, step.context_lens)
        single = spans[:, 2] == 1
        prompts, decodes = (self._upload(part) if len(part) else None for part in (spans[~single], spans[single]))
        return Layout(prompts, decodes, self._upload(step.slots), self._upload(step.block_tables))

    def paged(
        self, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, metadata: Layout, spec: AttentionSpec
    ) -> Tensor:
        key, value = packed_rows(key), packed_rows(value)
        launch_over_rows(
            write_cache,
            self._chip,
            (len(key), spec.kv_heads * spec.head_size),
            *(cache, key, value, metadata.slots, key.stride(0), value.stride(0)),
            LARGEST=None if cache.dtype == key.dtype else torch.finfo(cache.dtype).max,
        )
        keys, values = cache.flatten(0, 1).unbind(1)
        return self._attend(packed_rows(query), keys, values, metadata, spec, block_size=cache.shape[1])

    def cacheless(self, query: Tensor, key: Tensor, value: Tensor, metadata: Layout, spec: AttentionSpec) -> Tensor:
        return self._attend(packed_rows(query), packed_rows(key), packed_rows(value), metadata, spec, block_size=1)

    def workspace_bytes(self, spec: AttentionSpec, size: StepSize) -> int:
        self._chip.attention_tiling(spec.head_size, self._activations, decodes=True)  # refuses a head that is too wide
        lines = max(count * self._splits(count, spec, size.context) for count in range(1, size.sequences + 1))
        return lines * spec.heads * (spec.head_size + 2) * 4

    def _splits(self, decodes: int, spec: AttentionSpec, context: int) -> int:
        """Split until each processor has two programs, as long as that leaves them enough to read."""
        wanted = 2 * self._chip.processors // (decodes * spec.kv_heads)
        keys = min(context, spec.window or context)
        return max(1, min(wanted, -(-keys // _LEAST_SPLIT_KEYS), _MOST_SPLITS))

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, spec: AttentionSpec, block_size: int
    ) -> Tensor:
        result, tables, group = query.new_empty(query.shape), layout.tables, spec.heads // spec.kv_heads
        table_width = 0 if tables is None else tables.shape[1]
        for spans, tokens in ((layout.prompts, _SPAN_TOKENS), (layout.decodes, 1)):
            if spans is None:
                continue
            tiling = self._chip.attention_tiling(spec.head_size, query.dtype, decodes=tokens == 1)
            splits, partials = 1, None
            if tokens == 1:
                splits = self._splits(len(spans), spec, table_width * block_size)
                partials = query.new_empty((len(spans), spec.heads, splits, spec.head_size + 2), dtype=torch.float32)
            launch(
                attend,
                (len(spans), spec.kv_heads * -(-tokens * group // tiling.rows), splits),
                *(result, partials, query, key, value, spans, tables),
                *(query.stride(0), key.stride(0), value.stride(0), table_width, splits),
                *(float(spec.scale), float(spec.soft_cap) if spec.soft_cap else None, spec.window),
                KV_HEADS=spec.kv_heads,
                GROUP=group,
                HEAD_SIZE=spec.head_size,
                BLOCK_SIZE=block_size,
                CAUSAL=spec.causal,
                **tiling.constants(),
            )
            if splits > 1:
                sizes = dict(HEADS=spec.heads, HEAD_SIZE=spec.head_size, ROWS=_MOST_SPLITS, DEPTH=tiling.depth)
                launch(merge, (len(spans), spec.heads), result, partials, spans, splits, **sizes)
        return result


def _spans(query_lens: NDArray[np.int32], context_lens: NDArray[np.int32]) -> NDArray[np.int32]:
    counts = -(-query_lens // _SPAN_TOKENS)
    sequences = np.repeat(np.arange(len(counts)), counts)
    done = (np.arange(len(sequences)) - (np.cumsum(counts) - counts)[sequences]) * _SPAN_TOKENS
    left, contexts = query_lens[sequences] - done, context_lens[sequences]
    rows = np.cumsum(query_lens)[sequences] - left
    return np.stack((sequences, rows, np.minimum(left, _SPAN_TOKENS), contexts - left, contexts), 1).astype(np.int32)
