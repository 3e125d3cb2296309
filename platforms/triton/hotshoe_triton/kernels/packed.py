"""Widening a `PackedWeight`, whose docstring has the layout."""

import triton
import triton.language as tl


@triton.jit
def _plane(runs, WIDTH: tl.constexpr):
    """Spread the planes that start at [lines, runs] to [lines, inputs]."""
    planes = tl.load(runs[:, :, None] + tl.arange(0, 4 * WIDTH)[None, None, :]).to(tl.int32)
    shifts = tl.arange(0, 8 // WIDTH) * WIDTH
    fields = (planes[:, :, None, :] >> shifts[None, None, :, None]) & ((1 << WIDTH) - 1)
    return tl.reshape(fields, (runs.shape[0], runs.shape[1] * 32))


@triton.jit
def _of_groups(of_blocks, of_groups, blocks, groups):
    values = tl.load(of_blocks + blocks).to(tl.float32)
    if of_groups is not None:
        values *= tl.load(of_groups + groups).to(tl.float32)
    return values[:, :, None]


@triton.jit
def look_up(table, codes, ENTRIES: tl.constexpr, dtype: tl.constexpr):
    # A load for each weight would be pipelined through shared memory, and fill it.
    entries = tl.load(table + tl.arange(0, ENTRIES)).to(dtype)
    return tl.reshape(tl.gather(entries, tl.reshape(codes, (codes.numel,)), 0), codes.shape)


@triton.jit
def unpack(
    codes,
    scales,
    table,
    packing,
    lines,
    start,
    BITS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Return [lines, DEPTH] in float32. Inputs past the end reread the last ones.

    `packing` is the weight's zero, group scales, offsets and group offsets.
    """
    runs = tl.minimum(start // 32 + tl.arange(0, DEPTH // 32)[None, :], INPUTS // 32 - 1)
    starts = codes + (lines * (INPUTS // 32) + runs) * (4 * BITS)
    low: tl.constexpr = 2 if BITS < 4 else 4 if BITS < 8 else 8
    fields = _plane(starts, low)
    if low < BITS:
        fields |= _plane(starts + 4 * low, BITS - low) << low
    if table is not None:
        levels = look_up(table, fields, 1 << BITS, tl.float32)
    else:
        levels = (fields | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + packing[0])

    own = tl.minimum(start // GROUP + tl.arange(0, DEPTH // GROUP)[None, :], INPUTS // GROUP - 1)
    blocks, groups = lines * (INPUTS // BLOCK) + own // (BLOCK // GROUP), lines * (INPUTS // GROUP) + own
    weights = tl.reshape(levels, (lines.shape[0], DEPTH // GROUP, GROUP))
    weights *= _of_groups(scales, packing[1], blocks, groups)
    if packing[2] is not None:
        weights += _of_groups(packing[2], packing[3], blocks, groups)
    return tl.reshape(weights, (lines.shape[0], DEPTH))
