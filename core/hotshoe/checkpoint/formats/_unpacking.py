"""Getting a shard out of the layouts that several formats share."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from hotshoe.checkpoint.formats._base import Block
from hotshoe.plugin import EightBitWeight, WeightKind, WeightLayout, WeightShard

_WEIGHTS_AT_ONCE = 1 << 20


def eight_bit_layout(dtype: object, shape: tuple[int, int], block: Block, *, permuted: bool = False) -> WeightLayout:
    """Return the layout of an int8 or fp8 weight.

    One scale for a whole tensor is repeated for each row, so that a fused layer's parts can each keep their own.
    """
    kind: WeightKind = "fp8" if dtype == torch.float8_e4m3fn else "int8"
    if block[0] >= shape[0] and block[1] >= shape[1]:
        block = (1, shape[1])
    return WeightLayout(kind=kind, shape=shape, block=block, permuted=permuted)


def eight_bit_shard(
    values: Tensor, scales: Tensor, shard: WeightShard, permutation: Tensor | None = None
) -> EightBitWeight:
    rows = rows_of(values, shard.rows)
    if permutation is None:
        own = rows[:, shard.columns.start : shard.columns.stop].contiguous()
    else:
        own = rows.view(torch.uint8).index_select(1, permutation).view(values.dtype)
    return EightBitWeight(
        values=own, scales=per_block(scales, shard).float(), block=shard.block, permutation=permutation
    )


def rows_of(tensor: Tensor, span: range) -> Tensor:
    return tensor[span.start : span.stop]


def per_block(values: Tensor, shard: WeightShard) -> Tensor:
    """As `WeightShard.per_block`, for values that may lack an axis, or be one for all."""
    grid = shard.layout.grid
    return shard.per_block(values.expand(grid) if values.numel() == 1 else values.view(grid))


def per_group(for_rows: Tensor, shard: WeightShard) -> Tensor:
    """As `WeightShard.per_block`, given [the shard's rows, all groups]."""
    first_columns = torch.arange(shard.columns.start, shard.columns.stop, shard.block[1])
    return for_rows[:, first_columns // shard.layout.block[1]].contiguous()


def bytes_of(words: Tensor, span: range) -> Tensor:
    """Return a span of the bytes in each row of int32 words, lowest first."""
    first = span.start // 4
    covering = words[:, first : math.ceil(span.stop / 4)].clone(memory_format=torch.contiguous_format)
    return covering.view(torch.uint8)[:, span.start - 4 * first : span.stop - 4 * first]


def nibbles_of(words: Tensor, span: range, order: list[int] | None = None) -> Tensor:
    """Return a span of the 4-bit values in each row of int32 words. `order` is where in a word its values lie."""
    first = span.start // 8
    pairs = bytes_of(words, range(4 * first, 4 * math.ceil(span.stop / 8)))
    values = torch.stack((pairs & 15, pairs >> 4), dim=-1).view(len(words), -1, 8)
    if order:
        values = values[..., order]
    return values.flatten(1)[:, span.start - 8 * first : span.stop - 8 * first]


def pack(codes: Tensor) -> Tensor:
    return codes[:, ::2] | codes[:, 1::2] << 4


def in_bands(rows: range, width: int, band: Callable[[range], Tensor]) -> Tensor:
    """Fill uint8 [rows, width] a few rows at a time, since unpacking takes several times the room of its result."""
    result = torch.empty(len(rows), width, dtype=torch.uint8)
    height = max(1, _WEIGHTS_AT_ONCE // width // 64) * 64
    for first in range(0, len(rows), height):
        result[first : first + height] = band(rows[first : first + height])
    return result


def four_bit_codes(words: Tensor, shard: WeightShard, permutation: Tensor | None) -> Tensor:
    """Return the codes of int32 [outputs, inputs / 8], whose words have their lowest nibble first."""
    columns = shard.columns

    def band(rows: range) -> Tensor:
        if permutation is None:
            return bytes_of(rows_of(words, rows), range(columns.start // 2, columns.stop // 2))
        return pack(nibbles_of(rows_of(words, rows), range(8 * words.shape[1])).index_select(1, permutation))

    return in_bands(shard.rows, len(columns) // 2, band)


def signed_bytes(words: Tensor, shard: WeightShard, permutation: Tensor | None) -> Tensor:
    """Return the int8 values of int32 [outputs, inputs / 4], whose bytes each hold a value plus 128."""

    def band(rows: range) -> Tensor:
        if permutation is None:
            return bytes_of(rows_of(words, rows), shard.columns) ^ 0x80
        return bytes_of(rows_of(words, rows), range(4 * words.shape[1])).index_select(1, permutation) ^ 0x80

    return in_bands(shard.rows, len(shard.columns), band).view(torch.int8)


def sorted_by_group(groups: Tensor | None, shard: WeightShard) -> Tensor | None:
    """Given each input's group, return the shard's share of the inputs in order of group. None if that is theirs."""
    size = shard.layout.block[1]
    in_order = torch.arange(shard.layout.shape[1]) // size
    if groups is None or torch.equal(groups.long(), in_order):
        return None
    ranked = groups.long().sort(stable=True)
    if not torch.equal(ranked.values, in_order):
        raise ValueError(f"its g_idx does not put {size} inputs in each group")
    return rows_of(ranked.indices, shard.columns).int()
