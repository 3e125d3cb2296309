"""Getting a window out of the layouts that several formats share."""

from collections.abc import Callable

import torch
from torch import Tensor

from hotshoe._util.arithmetic import ceil_div
from hotshoe.checkpoint.formats._base import Block
from hotshoe.checkpoint.layouts import Layout, Window, as_slice
from hotshoe.plugin import EightBitWeight, WeightKind

_WEIGHTS_AT_ONCE = 1 << 20


def eight_bit_layout(dtype: object, shape: tuple[int, int], block: Block) -> Layout:
    """Return the layout of an int8 or fp8 weight.

    One scale for a whole tensor is repeated for each row, so that a fused layer's parts can each keep their own.
    """
    kind: WeightKind = "fp8" if dtype == torch.float8_e4m3fn else "int8"
    if block[0] >= shape[0] and block[1] >= shape[1]:
        block = (1, shape[1])
    return Layout(kind=kind, shape=shape, block=block)


def eight_bit_window(values: Tensor, scales: Tensor, layout: Layout, window: Window) -> EightBitWeight:
    return EightBitWeight(
        values=values[as_slice(window.rows), as_slice(window.columns)].contiguous(),
        scales=per_block(scales, layout, window).float(),
        block=layout.within(window).block,
    )


def per_block(values: Tensor, layout: Layout, window: Window) -> Tensor:
    """As `Layout.per_block`, for values that may lack an axis, or be one for all."""
    grid = values.expand(layout.grid) if values.numel() == 1 else values.view(layout.grid)
    return layout.per_block(grid, window)


def bytes_of(words: Tensor, span: range) -> Tensor:
    """Return a span of the bytes in each row of int32 words, lowest first."""
    first = span.start // 4
    covering = words[:, first : ceil_div(span.stop, 4)].clone(memory_format=torch.contiguous_format)
    return covering.view(torch.uint8)[:, span.start - 4 * first : span.stop - 4 * first]


def nibbles_of(words: Tensor, span: range, order: list[int] | None = None) -> Tensor:
    """Return a span of the 4-bit values in each row of int32 words. `order` is where in a word its values lie."""
    first = span.start // 8
    pairs = bytes_of(words, range(4 * first, 4 * ceil_div(span.stop, 8)))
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


def four_bit_codes(words: Tensor, window: Window, permutation: Tensor | None) -> Tensor:
    """Return the codes of int32 [outputs, inputs / 8], whose words have their lowest nibble first."""
    rows, columns = window

    def band(rows: range) -> Tensor:
        if permutation is None:
            return bytes_of(words[as_slice(rows)], range(columns.start // 2, columns.stop // 2))
        return pack(nibbles_of(words[as_slice(rows)], range(8 * words.shape[1])).index_select(1, permutation))

    return in_bands(rows, len(columns) // 2, band)


def signed_bytes(words: Tensor, window: Window) -> Tensor:
    """Return the int8 values of int32 [outputs, inputs / 4], whose bytes each hold a value plus 128."""
    rows, columns = window
    return in_bands(rows, len(columns), lambda rows: bytes_of(words[as_slice(rows)], columns) ^ 0x80).view(torch.int8)


def sorted_by_group(groups: Tensor | None, layout: Layout, window: Window) -> Tensor | None:
    """Given each input's group, return the window's share of the inputs in order of group. None if that is theirs."""
    in_order = torch.arange(layout.shape[1]) // layout.block[1]
    if groups is None or torch.equal(groups.long(), in_order):
        return None
    ranked = groups.long().sort(stable=True)
    if not torch.equal(ranked.values, in_order):
        raise ValueError(f"its g_idx does not put {layout.block[1]} inputs in each group")
    if layout.kind != "4bit":
        raise ValueError("act-order is supported for 4-bit weights, not for 8-bit ones")
    return ranked.indices[as_slice(window.columns)].int()


def per_group(for_rows: Tensor, layout: Layout, window: Window) -> Tensor:
    """As `Layout.per_block`, given [the window's rows, all groups]."""
    return for_rows[:, layout.block_starts(window)[1] // layout.block[1]].contiguous()
