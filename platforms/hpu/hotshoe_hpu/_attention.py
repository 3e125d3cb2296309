"""Attention at fixed shapes: FusedSDPA for one padded prompt, and ordinary ops over a flat list of blocks for decodes.

All metadata is tensors, since graphs are keyed on the values of Python numbers. Unused keys and values are zeroed
before use: they may be NaN, which a weight of zero does not cancel.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotshoe.plugin import AttentionBackend, AttentionSpec, GenerationStep, Step, StepSize, Transfer
from hotshoe.portable import Buckets, masked_attention, visible_keys
from hotshoe_hpu._bridge import FusedSDPA

BLOCK_BUCKETS = Buckets(2, 1 << 20, most_step=256)
DECODE_BLOCKS = 2048
"""How many blocks the decodes of a step may read, which bounds the memory that they are gathered into."""

_LARGEST_BLOCK = 128


class _Prompt(NamedTuple):
    positions: Tensor  # [tokens]
    key_positions: Tensor  # [cached context + tokens]
    real_keys: Tensor  # likewise; false for padding
    slots: Tensor | None
    context_blocks: Tensor | None


class _Decodes(NamedTuple):
    positions: Tensor  # [sequences]
    slots: Tensor
    blocks: Tensor  # every sequence's blocks, end to end
    owners: Tensor  # [blocks]: the sequence that each belongs to
    key_positions: Tensor  # [blocks, block size]


class HpuAttention(AttentionBackend[_Prompt | _Decodes]):
    def __init__(self, transfer: Transfer) -> None:
        self._transfer = transfer

    def prepare(self, step: Step) -> _Prompt | _Decodes:
        if isinstance(step, GenerationStep) and step.query_lens.max() == 1:
            return self._prepare_decodes(step)
        upload, (length,) = self._transfer.upload, step.query_lens
        key_positions, real_keys = step.positions, np.arange(len(step.positions)) < length
        slots = context_blocks = None
        if isinstance(step, GenerationStep):
            slots, cached = upload(step.slots.astype(np.int64)), int(step.context_lens[0] - length)
            if cached:
                blocks = step.block_tables[0, : -(-cached // step.block_size)]
                blocks = np.pad(blocks, (0, BLOCK_BUCKETS.fit(len(blocks)) - len(blocks)))
                context = np.arange(len(blocks) * step.block_size, dtype=np.int32)
                key_positions, real_keys = np.append(context, key_positions), np.append(context < cached, real_keys)
                context_blocks = upload(blocks)
        return _Prompt(upload(step.positions), upload(key_positions), upload(real_keys), slots, context_blocks)

    def _prepare_decodes(self, step: GenerationStep) -> _Decodes:
        counts = -(-step.context_lens // step.block_size)
        owners, ordinals = np.nonzero(np.arange(step.block_tables.shape[1]) < counts[:, None])
        padding = (0, BLOCK_BUCKETS.fit(len(owners)) - len(owners))
        # Padding blocks lie beyond every context, so they belong to the first sequence and are never seen.
        starts = np.pad(ordinals * step.block_size, padding, constant_values=step.context_lens.max())
        key_positions = (starts[:, None] + np.arange(step.block_size)).astype(np.int32)
        blocks = np.pad(step.block_tables[owners, ordinals], padding)
        upload, slots, owners = self._transfer.upload, step.slots.astype(np.int64), np.pad(owners, padding)
        return _Decodes(upload(step.positions), upload(slots), upload(blocks), upload(owners), upload(key_positions))

    def paged(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: tuple[Tensor, Tensor],
        metadata: _Prompt | _Decodes,
        spec: AttentionSpec,
    ) -> Tensor:
        keys, values = cache
        assert metadata.slots is not None
        keys.index_copy_(0, metadata.slots, key)
        values.index_copy_(0, metadata.slots, value)
        if isinstance(metadata, _Decodes):
            return _attend_blocks(query, keys, values, metadata, spec)
        if metadata.context_blocks is not None:
            blocks = metadata.context_blocks
            block_size = (len(metadata.key_positions) - len(key)) // len(blocks)
            key = torch.cat((_gather(keys, blocks, block_size).flatten(0, 1), key))
            value = torch.cat((_gather(values, blocks, block_size).flatten(0, 1), value))
        return _attend_prompt(query, key, value, metadata, spec)

    def cacheless(
        self, query: Tensor, key: Tensor, value: Tensor, metadata: _Prompt | _Decodes, spec: AttentionSpec
    ) -> Tensor:
        assert isinstance(metadata, _Prompt)
        return _attend_prompt(query, key, value, metadata, spec)

    def workspace_bytes(self, spec: AttentionSpec, size: StepSize) -> int:
        # Buckets at most double a size. FusedSDPA keeps no scores, so a prompt costs only its mask.
        context = 2 * (size.context + _LARGEST_BLOCK)
        gathered = max(context, min(DECODE_BLOCKS * _LARGEST_BLOCK, size.sequences * context))
        decodes = gathered * (3 * spec.kv_heads * spec.head_size + 3 * spec.heads)
        prompt = 2 * min(size.tokens, size.context) * context * (3 if spec.soft_cap is None else 3 * spec.heads)
        return 4 * max(decodes, prompt)


def _gather(slots: Tensor, blocks: Tensor, block_size: int) -> Tensor:
    return slots.view(-1, block_size, *slots.shape[1:]).index_select(0, blocks)


def _attend_prompt(query: Tensor, key: Tensor, value: Tensor, prompt: _Prompt, spec: AttentionSpec) -> Tensor:
    unused = ~prompt.real_keys[:, None, None]
    key, value = key.masked_fill(unused, 0), value.masked_fill(unused, 0)
    query, key, value = query.transpose(0, 1)[None], key.transpose(0, 1)[None], value.transpose(0, 1)[None]
    # Padding comes last, so plain causality already hides it.
    is_plain = spec.causal and spec.window is None and spec.soft_cap is None and prompt.context_blocks is None
    mask = None
    if not is_plain:
        # Padded queries are at position 0 and see the first key, so no row is wholly masked.
        visible = (visible_keys(prompt.positions, prompt.key_positions, spec) & prompt.real_keys)[None]
        if spec.soft_cap is not None:
            return masked_attention(query, key, value, visible, spec)[0].transpose(0, 1)
        mask = torch.zeros_like(visible, dtype=query.dtype).masked_fill(~visible, -torch.inf)[None]
    mixed: Tensor = FusedSDPA.apply(query, key, value, mask, 0.0, is_plain, spec.scale, "None", True)
    return mixed[0].transpose(0, 1)


def _attend_blocks(query: Tensor, keys: Tensor, values: Tensor, decodes: _Decodes, spec: AttentionSpec) -> Tensor:
    """Every block scores its owner's query at once; the blocks of a sequence then share one softmax."""
    owners, blocks, block_size = decodes.owners, decodes.blocks, decodes.key_positions.shape[1]
    visible = visible_keys(decodes.positions.index_select(0, owners)[:, None], decodes.key_positions, spec)
    key = _gather(keys, blocks, block_size).permute(0, 2, 3, 1)
    value = _gather(values, blocks, block_size).masked_fill(~visible[:, 0, :, None, None], 0).transpose(1, 2)

    grouped: Tensor = query.unflatten(1, (spec.kv_heads, -1))
    scores = (grouped.index_select(0, owners) @ key).float() * spec.scale  # [blocks, kv heads, group, block size]
    if spec.soft_cap is not None:
        scores = torch.tanh(scores / spec.soft_cap) * spec.soft_cap
    scores = scores.masked_fill(~visible[:, None], -torch.inf)

    # Scattering by owner, unlike a matmul with a one-hot mapping, keeps one sequence's NaN out of the others.
    peaks = scores.new_full(grouped.shape[:-1], -torch.inf)
    peaks.scatter_reduce_(0, owners[:, None, None].expand(scores.shape[:-1]), scores.amax(-1), "amax")
    weights = (scores - peaks.index_select(0, owners)[..., None]).exp()
    totals = torch.zeros_like(peaks).index_add_(0, owners, weights.sum(-1))
    mixed = scores.new_zeros(grouped.shape).index_add_(0, owners, (weights.to(value.dtype) @ value).float())
    return (mixed / totals[..., None]).to(query.dtype).flatten(1, 2)
