"""Reference attention: the host cuts a ragged step into dense tiles, and the device runs each as one masked call."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from hotshoe.plugin import AttentionBackend, AttentionSpec, Feature, GenerationStep, Step, StepSize, Transfer
from hotshoe.portable._cache import indexable

# A tile stays within these, so memory is linear in the context. Only a single query's context can exceed them.
_TILE_SCORES = 1 << 18
_TILE_KEYS = 1 << 13


class _Tile(NamedTuple):
    rows: Tensor  # [sequences, queries]: where the queries are in the step
    positions: Tensor  # [sequences, queries]: where they are in their sequence
    sequences: Tensor  # [sequences]
    keys: Tensor  # [keys]: the positions 0, 1, 2... up to the longest context


class _Metadata(NamedTuple):
    tiles: tuple[_Tile, ...]
    context_lens: Tensor
    first_rows: Tensor
    slots: Tensor | None
    block_tables: Tensor | None
    window_slots: Tensor | None = None
    window_tables: Tensor | None = None


class _Extras(NamedTuple):
    sinks: Tensor | None = None
    position_bias: Tensor | None = None
    lookahead: Tensor | None = None


class PortableAttention(AttentionBackend[_Metadata]):
    """Attention in plain torch, over the layout of `PortableCache`."""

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

    def __init__(self, transfer: Transfer) -> None:
        self.transfer = transfer

    def prepare(self, step: Step) -> _Metadata:
        def moved(array: NDArray[np.integer]) -> Tensor:
            return self.transfer.upload(array.astype(np.int64))

        paged = step if isinstance(step, GenerationStep) else None
        context_lens = paged.context_lens if paged else step.query_lens
        first_rows = np.cumsum(step.query_lens) - step.query_lens
        first_positions = context_lens - step.query_lens
        keys = moved(np.arange(context_lens.max()))
        tiles = tuple(
            _Tile(
                rows=moved(first_rows[sequences, None] + offsets),
                positions=moved(first_positions[sequences, None] + offsets),
                sequences=moved(sequences),
                keys=keys[: int(context_lens[sequences].max())],
            )
            for sequences, offsets in _cut_into_tiles(step.query_lens, context_lens)
        )
        if paged is None:
            return _Metadata(tiles, moved(context_lens), moved(first_rows), None, None)
        plain = _Metadata(tiles, moved(context_lens), moved(first_rows), moved(paged.slots), moved(paged.block_tables))
        if paged.window_tables is None:
            return plain
        owners = np.repeat(np.arange(len(context_lens)), step.query_lens)
        indices, offsets = np.divmod(step.positions, paged.block_size)
        slots = paged.window_tables[:, owners, indices] * paged.block_size + offsets
        return plain._replace(window_slots=moved(slots), window_tables=moved(paged.window_tables))

    def paged(
        self, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, metadata: _Metadata, spec: AttentionSpec
    ) -> Tensor:
        return _paged(query, key, value, cache, metadata, spec, _Extras())

    def cacheless(self, query: Tensor, key: Tensor, value: Tensor, metadata: _Metadata, spec: AttentionSpec) -> Tensor:
        return _cacheless(query, key, value, metadata, spec, _Extras())

    def with_sinks(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor | None,
        metadata: _Metadata,
        spec: AttentionSpec,
        sinks: Tensor,
    ) -> Tensor:
        return _with_extras(query, key, value, cache, metadata, spec, _Extras(sinks=sinks))

    def with_position_bias(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor | None,
        metadata: _Metadata,
        spec: AttentionSpec,
        bias: Tensor,
    ) -> Tensor:
        return _with_extras(query, key, value, cache, metadata, spec, _Extras(position_bias=bias))

    def with_lookahead(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor | None,
        metadata: _Metadata,
        spec: AttentionSpec,
        lookahead: Tensor,
    ) -> Tensor:
        return _with_extras(query, key, value, cache, metadata, spec, _Extras(lookahead=lookahead))

    def workspace_bytes(self, spec: AttentionSpec, size: StepSize) -> int:
        scores = min(max(_TILE_SCORES, size.context), size.tokens * size.context) * spec.heads
        keys = min(max(_TILE_KEYS, size.context), size.sequences * size.context) * spec.kv_heads * spec.head_size
        return 4 * (3 * scores + 6 * keys)


def _with_extras(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor | None,
    metadata: _Metadata,
    spec: AttentionSpec,
    extras: _Extras,
) -> Tensor:
    if cache is None:
        return _cacheless(query, key, value, metadata, spec, extras)
    return _paged(query, key, value, cache, metadata, spec, extras)


def _paged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    metadata: _Metadata,
    spec: AttentionSpec,
    extras: _Extras,
) -> Tensor:
    slots = metadata.slots
    block_tables = metadata.block_tables
    if spec.cache_group and metadata.window_slots is not None and metadata.window_tables is not None:
        slots = metadata.window_slots[spec.cache_group - 1]
        block_tables = metadata.window_tables[spec.cache_group - 1]
    assert slots is not None
    assert block_tables is not None
    block_size = cache.shape[1]
    entries = _cache_entries(key, value, spec, cache.dtype)
    stored = indexable(cache)
    stored.index_put_((slots // block_size, slots % block_size), indexable(entries))

    result = query.new_empty((*query.shape[:2], spec.output_size))
    for tile in metadata.tiles:
        context_lens = metadata.context_lens[tile.sequences, None]
        # Padding rereads the sequence's last token: a mask would not cancel a leftover NaN.
        keys = torch.minimum(tile.keys, context_lens - 1)
        if spec.cache_group:  # and so for the blocks that have been given back
            keys = torch.maximum(keys, _first_visible(tile.positions[:, :1], spec))
        blocks = block_tables[tile.sequences].gather(1, keys // block_size)
        entries = stored[blocks, keys % block_size]
        entries = (entries if stored is cache else entries.view(cache.dtype)).to(query.dtype)
        _attend(result, query, *_keys_and_values(entries, spec), tile, context_lens, spec, extras)
    return result


def _first_visible(positions: Tensor, spec: AttentionSpec) -> Tensor:
    if spec.window:
        return positions + 1 - spec.window
    return positions - positions % spec.chunk if spec.chunk else torch.zeros_like(positions)


def _cache_entries(key: Tensor, value: Tensor, spec: AttentionSpec, dtype: torch.dtype) -> Tensor:
    """Lay tokens out as `PortableCache.block_shape` says. In a narrower type, they saturate."""
    if spec.latent:
        entries = key
    elif spec.output_size < spec.head_size:
        entries = torch.cat((key, value), dim=-1)
    else:
        entries = torch.stack((key, value), dim=1)
    if entries.dtype == dtype:
        return entries
    largest = torch.finfo(dtype).max
    return entries.clamp(-largest, largest).to(dtype)


def _keys_and_values(entries: Tensor, spec: AttentionSpec) -> tuple[Tensor, Tensor]:
    if spec.latent:
        return entries, entries[..., : spec.output_size]
    if spec.output_size < spec.head_size:
        return entries[..., : spec.head_size], entries[..., spec.head_size :]
    return entries[:, :, 0], entries[:, :, 1]


def _cacheless(
    query: Tensor, key: Tensor, value: Tensor, metadata: _Metadata, spec: AttentionSpec, extras: _Extras
) -> Tensor:
    result = query.new_empty((*query.shape[:2], spec.output_size))
    for tile in metadata.tiles:
        context_lens = metadata.context_lens[tile.sequences, None]
        rows = metadata.first_rows[tile.sequences, None] + torch.minimum(tile.keys, context_lens - 1)
        _attend(result, query, key[rows], value[rows], tile, context_lens, spec, extras)
    return result


def _cut_into_tiles(
    query_lens: NDArray[np.int32], context_lens: NDArray[np.int32]
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """Yield each tile's sequences and the offsets of its queries within them."""
    decodes = np.flatnonzero(query_lens == 1)
    if len(decodes):
        together = max(1, _TILE_KEYS // int(context_lens[decodes].max()))
        for start in range(0, len(decodes), together):
            yield decodes[start : start + together], np.arange(1)
    for sequence in np.flatnonzero(query_lens > 1):
        queries = int(query_lens[sequence])
        together = max(1, _TILE_SCORES // int(context_lens[sequence]))
        for start in range(0, queries, together):
            yield np.array([sequence]), np.arange(start, min(queries, start + together))


def _attend(
    result: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tile: _Tile,
    context_lens: Tensor,
    spec: AttentionSpec,
    extras: _Extras,
) -> None:
    """Fill the tile's rows of `result` from keys and values of shape [sequences, keys, kv_heads, size]."""
    visible = visible_keys(tile.positions, tile.keys, spec) & (tile.keys < context_lens)[:, None]
    if extras.lookahead is not None:
        ahead = tile.keys - tile.positions[..., None]
        visible = visible | ((ahead > 0) & (ahead <= extras.lookahead[tile.rows][..., None]))
    bias = None
    if extras.position_bias is not None:
        reach = extras.position_bias.shape[1] // 2
        columns = (tile.keys - tile.positions[..., None]).clamp(-reach, reach) + reach
        bias = extras.position_bias[:, columns].transpose(0, 1)
    by_head = (query[tile.rows].transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
    mixed = masked_attention(*by_head, visible, spec, sinks=extras.sinks, bias=bias)
    result.index_copy_(0, tile.rows.flatten(), mixed.transpose(1, 2).flatten(0, 1))


def visible_keys(query_positions: Tensor, key_positions: Tensor, spec: AttentionSpec) -> Tensor:
    """Say which keys each query may see by causality, window and chunk alone: [..., queries, keys]."""
    distance = query_positions[..., :, None] - key_positions[..., None, :]
    visible = distance >= 0 if spec.causal else torch.ones_like(distance, dtype=torch.bool)
    if spec.chunk is not None:
        visible = visible & (query_positions[..., :, None] // spec.chunk == key_positions[..., None, :] // spec.chunk)
    return visible if spec.window is None else visible & (distance.abs() < spec.window)


def masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    spec: AttentionSpec,
    *,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Attend over [sequences, heads, tokens, size] tensors where `visible`, [sequences, queries, keys], allows.

    `sinks` is as in `AttentionBackend.with_sinks`. `bias`, [sequences, heads, queries, keys], joins scaled scores.
    """
    # The heads that share a key become extra queries, so keys are never repeated in memory.
    group = spec.heads // spec.kv_heads
    queries = query.unflatten(1, (spec.kv_heads, group)).flatten(2, 3)
    visible = visible.repeat(1, group, 1)[:, None]
    if spec.soft_cap is None and sinks is None and bias is None:
        mixed = functional.scaled_dot_product_attention(queries, key, value, visible, scale=spec.scale)
    else:
        scores = (queries @ key.mT).float() * spec.scale
        if bias is not None:
            scores = scores + bias.reshape(scores.shape)
        if spec.soft_cap is not None:
            scores = torch.tanh(scores / spec.soft_cap) * spec.soft_cap
        scores = scores.masked_fill(~visible, -torch.inf)
        if sinks is None:
            weights = scores.softmax(-1)
        else:
            sink_scores = sinks.float()[:, None].expand(-1, query.shape[2]).reshape(spec.kv_heads, -1, 1)
            scores = torch.cat((scores, sink_scores.expand(*scores.shape[:-1], 1)), dim=-1)
            weights = scores.softmax(-1)[..., :-1]
        mixed = weights.to(value.dtype) @ value
    grouped: Tensor = mixed.unflatten(2, (group, -1))
    return grouped.flatten(1, 2)
