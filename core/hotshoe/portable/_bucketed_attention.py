"""Attention and its cache at fixed shapes. All metadata is tensors, whose shapes follow from buckets alone.

A step's keys are one flat list of blocks: every sequence's, end to end. Prompts attend over it under a mask. In
decodes each block scores only its owner's query. Nothing is mixed across sequences before it is known to be finite,
since a weight of zero does not cancel NaN.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotshoe._util.arithmetic import ceil_div
from hotshoe.plugin import AttentionBackend, AttentionSpec, Feature, GenerationStep, Step, StepSize, Transfer
from hotshoe.portable._attention import _cache_entries, _Extras, _keys_and_values, masked_attention, visible_keys
from hotshoe.portable._cache import PortableCache, indexable
from hotshoe.portable._shapes import StepBuckets, is_decode

# Prompts attend in tiles of queries whose scores stay within this, unless a tile is at its least already.
_TILE_BYTES = 1 << 28
_LEAST_TILE = 32
_LARGEST_BLOCK = 128
_UNFUSED_BYTES = 12  # a head's score, its masked copy and its weight
_MASK_BYTES = 8
_NOBODY = -1


class _Slots(NamedTuple):
    blocks: Tensor  # [tokens]: where each token is written
    offsets: Tensor  # [tokens]
    listed: Tensor  # [blocks]: the blocks that the step reads


class _Prompts(NamedTuple):
    positions: Tensor  # [tokens]
    owners: Tensor  # [tokens]: the sequence that each belongs to
    key_positions: Tensor  # [keys]
    key_owners: Tensor  # [keys]
    slots: _Slots | None


class _Decodes(NamedTuple):
    positions: Tensor  # [sequences]
    block_owners: Tensor  # [blocks]
    key_positions: Tensor  # [blocks, block size]
    slots: _Slots


class BucketedCache(PortableCache):
    """`PortableCache` with a spare block for padding. It swaps a block at a time, so that swaps have one shape."""

    supported_features: tuple[Feature, ...] = ("narrow_values", "latent_attention", "fp8_cache")
    spare_blocks = 1

    def new_storage(self, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        """Hold fp8 as bytes, which any device can index and write in place."""
        dtype = torch.uint8 if self.spec.dtype == torch.float8_e4m3fn else self.spec.dtype
        return [torch.empty(shape, dtype=dtype, device=self.spec.device) for shape in shapes]

    def swap_out(self, blocks: Sequence[int], host_blocks: Sequence[int]) -> None:
        for block, host_block in zip(blocks, host_blocks, strict=True):
            super().swap_out([block], [host_block])

    def swap_in(self, host_blocks: Sequence[int], blocks: Sequence[int]) -> None:
        for host_block, block in zip(host_blocks, blocks, strict=True):
            super().swap_in([host_block], [block])

    def _warm_up(self) -> None:
        """Compile the swaps now, and not under memory pressure."""
        if len(self._host_layers[0]):
            self.swap_out([self.blocks], [0])
            self.swap_in([0], [self.blocks])


class BucketedAttention(AttentionBackend[_Prompts | _Decodes]):
    """Attention for the bucketed runners, over the layout of `BucketedCache`.

    To use a fused kernel for prompts and pooling, override `attend` and `score_bytes`.
    """

    supported_features: tuple[Feature, ...] = (
        "attention_sinks",
        "chunked_attention",
        "narrow_values",
        "latent_attention",
        "position_bias",
        "lookahead",
        "fp8_cache",
    )

    def __init__(self, transfer: Transfer, buckets: StepBuckets) -> None:
        self._transfer = transfer
        self._buckets = buckets

    def attend(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor, spec: AttentionSpec) -> Tensor:
        """Do as `masked_attention` does. Keys and values are finite, and every query sees at least one.

        It gets only plain attention: no soft cap, sinks or bias, and values as wide as keys. So a subclass that
        overrides no more than this and `score_bytes` can state all of this class's `supported_features`.
        """
        return masked_attention(query, key, value, visible, spec)

    def score_bytes(self, spec: AttentionSpec) -> int:
        """Bound the memory that `attend` takes for each pair of a query and a key, over all heads."""
        return _UNFUSED_BYTES * spec.heads

    def prepare(self, step: Step) -> _Prompts | _Decodes:
        upload = self._transfer.upload
        padding = (0, len(step.positions) - int(step.query_lens.sum()))
        owners = np.repeat(np.arange(len(step.query_lens), dtype=np.int32), step.query_lens)
        positions = upload(step.positions)
        # A padded query is at the first sequence's position 0, and so sees one key.
        if not isinstance(step, GenerationStep):
            key_owners = upload(np.pad(owners, padding, constant_values=_NOBODY))
            return _Prompts(positions, upload(np.pad(owners, padding)), upload(step.positions), key_owners, None)

        size = step.block_size
        counts = (step.context_lens + size - 1) // size
        block_owners, ordinals = np.nonzero(np.arange(step.block_tables.shape[1]) < counts[:, None])
        extra = (0, self._buckets._blocks(len(ordinals), size) - len(ordinals))
        listed = np.pad(step.block_tables[block_owners, ordinals], extra)
        slots = _Slots(upload(step.slots // size), upload(step.slots % size), upload(listed))
        # Padding blocks belong to the first sequence, and lie beyond its end.
        starts = np.pad(ordinals * size, extra, constant_values=step.context_lens[0]).astype(np.int32)
        block_owners = np.pad(block_owners, extra).astype(np.int32)
        key_positions = starts[:, None] + np.arange(size, dtype=np.int32)
        if is_decode(step):
            return _Decodes(positions, upload(block_owners), upload(key_positions), slots)
        in_context = key_positions < step.context_lens[block_owners, None]
        key_owners = upload(np.where(in_context, block_owners[:, None], np.int32(_NOBODY)).ravel())
        return _Prompts(positions, upload(np.pad(owners, padding)), upload(key_positions.ravel()), key_owners, slots)

    def paged(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        metadata: _Prompts | _Decodes,
        spec: AttentionSpec,
    ) -> Tensor:
        return self._attention(query, key, value, cache, metadata, spec, _Extras())

    def cacheless(
        self, query: Tensor, key: Tensor, value: Tensor, metadata: _Prompts | _Decodes, spec: AttentionSpec
    ) -> Tensor:
        return self._attention(query, key, value, None, metadata, spec, _Extras())

    def with_sinks(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor | None,
        metadata: _Prompts | _Decodes,
        spec: AttentionSpec,
        sinks: Tensor,
    ) -> Tensor:
        return self._attention(query, key, value, cache, metadata, spec, _Extras(sinks=sinks))

    def with_position_bias(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor | None,
        metadata: _Prompts | _Decodes,
        spec: AttentionSpec,
        bias: Tensor,
    ) -> Tensor:
        return self._attention(query, key, value, cache, metadata, spec, _Extras(position_bias=bias))

    def with_lookahead(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor | None,
        metadata: _Prompts | _Decodes,
        spec: AttentionSpec,
        lookahead: Tensor,
    ) -> Tensor:
        return self._attention(query, key, value, cache, metadata, spec, _Extras(lookahead=lookahead))

    def workspace_bytes(self, spec: AttentionSpec, size: StepSize) -> int:
        buckets = self._buckets
        tokens = buckets.tokens.fit(size.tokens)
        prompt_keys = max(tokens, _LARGEST_BLOCK * buckets._most_prompt_blocks(size, _LARGEST_BLOCK))
        pair_bytes = self._pair_bytes(spec, _Extras())
        scores = min(tokens, _tile(prompt_keys * pair_bytes)) * prompt_keys * pair_bytes
        # Sinks and biases, which a spec does not show, are never fused.
        scores = max(scores, min(_TILE_BYTES, tokens * prompt_keys * _UNFUSED_BYTES * spec.heads))
        blocks = buckets._most_decode_blocks(size, size.sequences, _LARGEST_BLOCK)
        key_bytes = 12 * spec.kv_heads * spec.head_size
        decodes = (
            _LARGEST_BLOCK * blocks * (key_bytes + _UNFUSED_BYTES * spec.heads)
            + 4 * size.sequences * blocks * spec.heads
        )
        return max(decodes, prompt_keys * key_bytes + scores)

    def _pair_bytes(self, spec: AttentionSpec, extras: _Extras) -> int:
        return _MASK_BYTES + (self.score_bytes(spec) if _is_plain(spec, extras) else _UNFUSED_BYTES * spec.heads)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor | None,
        metadata: _Prompts | _Decodes,
        spec: AttentionSpec,
        extras: _Extras,
    ) -> Tensor:
        if cache is None:
            assert isinstance(metadata, _Prompts)
            return self._attend_prompts(query, key, value, metadata, spec, extras)
        assert metadata.slots is not None
        dtype = torch.float8_e4m3fn if cache.dtype == torch.uint8 else cache.dtype
        entries = indexable(_cache_entries(key, value, spec, dtype))
        # On the tensor itself: through a view, a compiler may copy a whole layer to write one slot.
        cache.index_put_((metadata.slots.blocks, metadata.slots.offsets), entries)
        entries = cache.index_select(0, metadata.slots.listed)
        if entries.dtype != dtype:
            entries = entries.view(dtype)
        key, value = _keys_and_values(entries.to(query.dtype), spec)
        if isinstance(metadata, _Decodes):
            return _attend_decodes(query, key, value, metadata, spec, extras)
        return self._attend_prompts(query, key.flatten(0, 1), value.flatten(0, 1), metadata, spec, extras)

    def _attend_prompts(
        self, query: Tensor, key: Tensor, value: Tensor, prompts: _Prompts, spec: AttentionSpec, extras: _Extras
    ) -> Tensor:
        # Keys that are not finite go in as zeros, and the queries that see one are spoilt afterwards.
        broken = ~(key.sum((1, 2), dtype=torch.float32) + value.sum((1, 2), dtype=torch.float32)).isfinite()
        unused = (broken | (prompts.key_owners == _NOBODY))[:, None, None]
        key, value = (each.masked_fill(unused, 0).transpose(0, 1)[None] for each in (key, value))
        size = _tile(key.shape[2] * self._pair_bytes(spec, extras))
        tiles = []
        for index in range(ceil_div(query.shape[0], size)):
            rows = slice(index * size, (index + 1) * size)
            positions = prompts.positions[rows]
            visible = visible_keys(positions, prompts.key_positions, spec)
            if extras.lookahead is not None:
                ahead = prompts.key_positions - positions[:, None]
                visible = visible | ((ahead > 0) & (ahead <= extras.lookahead[rows, None]))
            visible = visible & (prompts.owners[rows, None] == prompts.key_owners)
            arguments = (query[rows].transpose(0, 1)[None], key, value, visible[None], spec)
            if _is_plain(spec, extras):
                mixed = self.attend(*arguments)
            else:
                bias = None
                if extras.position_bias is not None:
                    bias = _bias(extras.position_bias, positions, prompts.key_positions)[None]
                mixed = masked_attention(*arguments, sinks=extras.sinks, bias=bias)
            spoilt = (visible & broken).any(-1)
            tiles.append(mixed[0].transpose(0, 1).masked_fill(spoilt[:, None, None], torch.nan))
        return tiles[0] if len(tiles) == 1 else torch.cat(tiles)


def _is_plain(spec: AttentionSpec, extras: _Extras) -> bool:
    changes_scores = spec.soft_cap is not None or extras.sinks is not None or extras.position_bias is not None
    return not changes_scores and spec.output_size == spec.head_size


def _tile(bytes_per_query: int) -> int:
    fitting = max(_LEAST_TILE, _TILE_BYTES // bytes_per_query)
    return fitting - fitting % _LEAST_TILE


def _bias(table: Tensor, positions: Tensor, key_positions: Tensor) -> Tensor:
    """Look up [heads, queries, keys]."""
    reach = table.shape[1] // 2
    return table[:, (key_positions - positions[:, None]).clamp(-reach, reach) + reach]


def _attend_decodes(
    query: Tensor, key: Tensor, value: Tensor, decodes: _Decodes, spec: AttentionSpec, extras: _Extras
) -> Tensor:
    """Attend over [blocks, block size, kv heads, size]. The blocks of a sequence share one softmax."""
    owners = decodes.block_owners
    key_positions = decodes.key_positions
    positions = decodes.positions.index_select(0, owners)
    visible = visible_keys(positions[:, None], key_positions, spec)
    value = value.masked_fill(~visible[:, 0, :, None, None], 0).transpose(1, 2)

    grouped = query.unflatten(1, (spec.kv_heads, -1)).index_select(0, owners)
    scores = (grouped @ key.permute(0, 2, 3, 1)).float().flatten(1, 2) * spec.scale
    if extras.position_bias is not None:
        scores = scores + _bias(extras.position_bias, positions, key_positions).transpose(0, 1)
    if spec.soft_cap is not None:
        scores = torch.tanh(scores / spec.soft_cap) * spec.soft_cap
    scores = scores.masked_fill(~visible, -torch.inf)  # [blocks, heads, block size]

    holds = torch.arange(query.shape[0], dtype=torch.int32, device=query.device)[:, None] == owners
    peaks = torch.where(holds[..., None], scores.amax(-1), -torch.inf).amax(1)
    if extras.sinks is not None:
        peaks = torch.maximum(peaks, extras.sinks.float())
    weights = (scores - peaks.index_select(0, owners)[..., None]).exp()
    mixed = (weights.to(value.dtype).unflatten(1, (spec.kv_heads, -1)) @ value).float().flatten(1, 2)

    # One product adds up every sequence's blocks, so a broken one goes in as zeros and spoils its own total.
    broken = ~mixed.sum(-1).isfinite()
    totals = torch.where(holds[..., None], weights.sum(-1).masked_fill(broken, torch.nan), 0).sum(1)
    if extras.sinks is not None:
        totals = totals + (extras.sinks.float() - peaks).exp()
    sums = holds.float() @ mixed.masked_fill(broken[..., None], 0).flatten(1)
    result: Tensor = sums.unflatten(1, (spec.heads, -1)) / totals[..., None]
    return result.to(query.dtype)
