"""Attention that tries its kernel on each kind of layer, and gives the layer to the portable backend if that fails."""

from dataclasses import replace
from functools import cache as memoised
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotshoe.plugin import AttentionSpec, Step, Transfer
from hotshoe.portable import PortableAttention, blank_generation_step, blank_pooling_step
from hotshoe_triton._attention import Extras, TritonAttention
from hotshoe_triton._checks import Inputs, KernelChecks, require_close
from hotshoe_triton._layout import LEAST_PART_KEYS, SPAN_TOKENS, Layout
from hotshoe_triton.chip import Chip

# A prompt of two spans, a decode of two parts, and one of one.
_QUERY_LENS = (SPAN_TOKENS + 3, 1, 1)
_CONTEXT_LENS = (SPAN_TOKENS + 8, LEAST_PART_KEYS + 5, 3)


class CheckedAttention(TritonAttention):
    supported_features = TritonAttention.supported_features

    def __init__(self, transfer: Transfer, chip: Chip, checks: KernelChecks) -> None:
        super().__init__(transfer, chip)
        self._checks = checks
        self._portable = PortableAttention(transfer)

    def prepare(self, step: Step) -> Layout:
        return super().prepare(step)._replace(portable=memoised(partial(self._portable.prepare, step)))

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
        variant = (spec, None if cache is None else cache.dtype, *(each is None for each in extras))
        if self._checks.passes("attention", variant, partial(self._try, query, cache, spec, extras)):
            return super()._run(query, key, value, cache, layout, spec, extras)
        assert layout.portable is not None, "graphs are not captured once a layer has failed"
        return self._run_portable(query, key, value, cache, layout.portable(), spec, extras)

    def _run_portable(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor | None,
        metadata: Any,
        spec: AttentionSpec,
        extras: Extras,
    ) -> Tensor:
        portable = self._portable
        methods = (portable.with_sinks, portable.with_position_bias, portable.with_lookahead)
        for method, extra in zip(methods, extras, strict=True):
            if extra is not None:
                return method(query, key, value, cache, metadata, spec, extra)
        if cache is None:
            return portable.cacheless(query, key, value, metadata, spec)
        return portable.paged(query, key, value, cache, metadata, spec)

    def _try(self, like: Tensor, real_cache: Tensor | None, spec: AttentionSpec, extras: Extras) -> None:
        inputs, tokens = Inputs(like.device), sum(_QUERY_LENS)
        # Scores of about 1, whatever the layer's scale.
        query = inputs.normal(tokens, *like.shape[1:], dtype=like.dtype, scale=spec.head_size**-0.5 / spec.scale)
        key = inputs.normal(tokens, spec.kv_heads, spec.head_size, dtype=like.dtype)
        value = (key if spec.latent else inputs.rows_like(key, tokens))[..., : spec.output_size]
        if extras.lookahead is not None:
            extras = Extras(lookahead=inputs.put((4 - torch.arange(tokens, dtype=torch.int32)).clamp(min=0)))
        step: Step = blank_pooling_step(_QUERY_LENS)
        ours = theirs = None
        if real_cache is not None:
            size = real_cache.shape[1]
            paged = blank_generation_step(_QUERY_LENS, _CONTEXT_LENS, size)
            tables = inputs.orders(1, paged.block_tables.size).int().numpy().reshape(paged.block_tables.shape)
            blocks = tables[np.repeat(np.arange(len(tables)), _QUERY_LENS), paged.positions // size]
            step = replace(paged, block_tables=tables, slots=paged.slots + blocks * np.int32(size))
            ours = inputs.rows_like(real_cache, tables.size)
            theirs = ours.clone()
        actual = super()._run(query, key, value, ours, super().prepare(step), spec, extras)
        require_close(actual, self._run_portable(query, key, value, theirs, self._portable.prepare(step), spec, extras))
