"""Products with dense or quantised weights, alone or routed among experts.

A tile of the result is [COLUMNS, ROWS], outputs by tokens. The weights are thus the left operand, which matrix
instructions take from the registers that they were widened in, and which may be tall when there are few tokens.

One scale, and one zero, covers [SCALE_HEIGHT, SCALE_WIDTH] of a weight. A tile's inputs fall into runs of RUN that
never cross the edge of a scale. For a packed weight these are a block and a group, and `packing` has the rest.
"""

import triton
import triton.language as tl

from hotshoe_triton.kernels.elementwise import activate
from hotshoe_triton.kernels.fp8 import from_fp8
from hotshoe_triton.kernels.packed import look_up, unpack


@triton.jit
def _repeated(x, TIMES: tl.constexpr):
    """Repeat each column. A single one is left to broadcast."""
    if x.shape[1] > 1:
        copies = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], TIMES))
        x = tl.reshape(copies, (x.shape[0], x.shape[1] * TIMES))
    return x


@triton.jit
def _groups(lines, runs, INPUTS: tl.constexpr, SCALE_HEIGHT: tl.constexpr, SCALE_WIDTH: tl.constexpr):
    """Index the scales of [lines, runs]. A run past the end takes the last."""
    across: tl.constexpr = (INPUTS + SCALE_WIDTH - 1) // SCALE_WIDTH
    return lines // SCALE_HEIGHT * across + tl.minimum(runs // SCALE_WIDTH, across - 1)


@triton.jit
def _load_inputs(starts, first, COUNT: tl.constexpr, DEPTH: tl.constexpr):
    """Load [lines, DEPTH], with zeros past `COUNT`. Whole tiles need no mask."""
    inputs = first + tl.arange(0, DEPTH)[None, :]
    if COUNT % DEPTH == 0:  # noqa: SIM108 (decided when compiling)
        values = tl.load(starts + inputs)
    else:
        values = tl.load(starts + inputs, inputs < COUNT, 0)
    return values


@triton.jit
def _levels(
    codes,
    zeros,
    table,
    lines,
    groups,
    start,
    dtype: tl.constexpr,
    KIND: tl.constexpr,
    INPUTS: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Return [lines, DEPTH] of a weight before scaling. Integers and fp8 are exact in either 16-bit type."""
    if KIND == "4bit":
        packed = _load_inputs(codes + lines * (INPUTS // 2), start // 2, INPUTS // 2, DEPTH // 2).to(tl.int32)
        nibbles = tl.reshape(tl.join(packed & 15, packed >> 4), (lines.shape[0], DEPTH))
        if table is not None:
            levels = look_up(table, nibbles, 16, dtype)
        else:
            # As the last bits of 2^23, an integer becomes a float without the slow instruction for that.
            middles = tl.load(zeros + groups).to(tl.float32) + 8388608.0
            levels = ((nibbles | 0x4B000000).to(tl.float32, bitcast=True) - _repeated(middles, RUN)).to(dtype)
    else:
        levels = _load_inputs(codes + lines * INPUTS, start, INPUTS, DEPTH)
        if KIND == "dense":
            levels = levels.to(dtype)
        elif KIND == "int8":
            levels = (((levels.to(tl.int32) ^ 0x4B000080).to(tl.float32, bitcast=True)) - 8388736.0).to(dtype)
        elif dtype != tl.uint8:
            levels = from_fp8(levels, KIND, dtype)
    return levels


@triton.jit
def _dot(levels, x, total, KIND: tl.constexpr):
    if x.dtype == tl.uint8:
        fp8: tl.constexpr = tl.float8e4b8 if KIND == "e4m3fnuz" else tl.float8e4nv
        levels, x = levels.to(fp8, bitcast=True), x.to(fp8, bitcast=True)
        # Hopper's fp8 units add in fewer bits than float32 has, so they are trusted with one tile at a time.
        total = tl.dot(levels, tl.trans(x), total, max_num_imprecise_acc=x.shape[1])
    else:
        total = tl.dot(levels, tl.trans(x), total, input_precision="ieee")
    return total


@triton.jit
def _product(
    sources,
    codes,
    scales,
    zeros,
    table,
    packing,
    lines,
    first,
    last,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_HEIGHT: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Multiply `lines` of a weight by the rows at `sources`, over the inputs from `first` to `last`.

    Each scale is applied as late as it can be: to the whole sum, to a tile's sum, or else to the weights.
    """
    total = tl.full((lines.shape[0], sources.shape[0]), 0, tl.float32)
    for start in range(first, last, DEPTH):
        x = _load_inputs(sources, start, INPUTS, DEPTH)
        groups = _groups(lines, start + tl.arange(0, DEPTH // RUN)[None, :] * RUN, INPUTS, SCALE_HEIGHT, SCALE_WIDTH)
        if KIND == "packed":
            weights = unpack(codes, scales, table, packing, lines, start, BITS, INPUTS, SCALE_WIDTH, RUN, DEPTH)
            total = _dot(weights.to(x.dtype), x, total, KIND)
        elif RUN < DEPTH:
            levels = _levels(codes, zeros, table, lines, groups, start, tl.float32, KIND, INPUTS, RUN, DEPTH)
            total = _dot((levels * _repeated(tl.load(scales + groups), RUN)).to(x.dtype), x, total, KIND)
        else:
            levels = _levels(codes, zeros, table, lines, groups, start, x.dtype, KIND, INPUTS, RUN, DEPTH)
            if SCALE_WIDTH < INPUTS:
                total += _dot(levels, x, tl.full(total.shape, 0, tl.float32), KIND) * tl.load(scales + groups)
            else:
                total = _dot(levels, x, total, KIND)
    if KIND != "dense" and KIND != "packed" and SCALE_WIDTH >= INPUTS:
        total *= tl.load(scales + lines // SCALE_HEIGHT)
    return total


@triton.jit(do_not_specialize=["tokens"])
def matmul(
    result,
    source,
    source_scales,
    codes,
    scales,
    zeros,
    table,
    packing,
    bias,
    source_stride,
    outputs,
    tokens,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_HEIGHT: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """The grid is (tiles of tokens, tiles of outputs, splits of the inputs), and `result` [tokens, splits, outputs].

    With `source_scales`, `source` is fp8. Tiles at the edges reread the last token and line, and store neither.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    read, lines, split = tl.minimum(rows, tokens - 1), tl.minimum(columns, outputs - 1), tl.program_id(2)
    share = ((INPUTS - 1) // (tl.num_programs(2) * DEPTH) + 1) * DEPTH
    first, last = split * share, tl.minimum((split + 1) * share, INPUTS)
    sources = source + read[:, None] * source_stride
    total = _product(
        sources,
        codes,
        scales,
        zeros,
        table,
        packing,
        lines,
        first,
        last,
        KIND,
        BITS,
        INPUTS,
        SCALE_HEIGHT,
        SCALE_WIDTH,
        RUN,
        DEPTH,
    )
    if source_scales is not None:
        total *= tl.load(source_scales + read)[None, :]
    if bias is not None:
        total += tl.load(bias + lines, (lines >= 0) & (split == 0), 0.0).to(tl.float32)
    targets = result + (rows[None, :] * tl.num_programs(2) + split) * outputs + columns
    tl.store(targets, total, (rows[None, :] < tokens) & (columns < outputs))


@triton.jit(do_not_specialize=["first_line", "count"])
def widen(
    result,
    codes,
    scales,
    zeros,
    table,
    packing,
    first_line,
    count,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_HEIGHT: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Write `count` lines of a weight as floats. The grid is (tiles of lines, tiles of inputs)."""
    own = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    lines, start = first_line + tl.minimum(own, count - 1), tl.program_id(1) * DEPTH
    if KIND == "packed":
        weights = unpack(codes, scales, table, packing, lines, start, BITS, INPUTS, SCALE_WIDTH, RUN, DEPTH)
    else:
        groups = _groups(lines, start + tl.arange(0, DEPTH // RUN)[None, :] * RUN, INPUTS, SCALE_HEIGHT, SCALE_WIDTH)
        levels = _levels(codes, zeros, table, lines, groups, start, tl.float32, KIND, INPUTS, RUN, DEPTH)
        weights = levels * _repeated(tl.load(scales + groups), RUN)
    inputs = start + tl.arange(0, DEPTH)[None, :]
    tl.store(result + own * INPUTS + inputs, weights, (own < count) & (inputs < INPUTS))


@triton.jit
def routed_matmul(
    result,
    source,
    source_scales,
    codes,
    scales,
    zeros,
    table,
    packing,
    bias,
    shares,
    experts,
    order,
    counts,
    source_stride,
    VISITS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_SLOTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SHARES_FIRST: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    OFFSET: tl.constexpr,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_HEIGHT: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """One projection of a layer's experts, with a row of `result` for each visit of a token to an expert.

    A program takes a tile of one expert's visits, as `sort_visits` has ordered and counted them, or without those a
    single visit. Neighbouring programs share their visits, so that these are read from the cache.
    """
    width: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    across: tl.constexpr = (width + COLUMNS - 1) // COLUMNS
    tile, column_tile = tl.program_id(0) // across, tl.program_id(0) % across
    places = tl.arange(0, ROWS)
    if order is not None:
        each = tl.arange(0, EXPERT_SLOTS)
        sizes = tl.load(counts + each, each < EXPERTS, 0)
        tiles = (sizes + ROWS - 1) // ROWS
        earlier = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(earlier.to(tl.int32), 0)
        if expert >= EXPERTS:
            return
        places += (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * ROWS
        size = tl.load(counts + expert)
        visits = tl.load(order + tl.sum(tl.where(earlier, sizes, 0), 0) + tl.minimum(places, size - 1))
    else:
        expert, size, visits = tl.load(experts + tile), 1, tl.full((ROWS,), 0, tl.int32) + tile

    # A gate and what it multiplies are neighbours in the tile.
    columns = tl.minimum(column_tile * COLUMNS + tl.arange(0, COLUMNS)[:, None], width - 1)
    lines = expert.to(tl.int64) * width + (columns // 2 + columns % 2 * OUTPUTS if GATED else columns)
    rows = (visits // VISITS_PER_ROW).to(tl.int64)
    sources = source + rows[:, None] * source_stride
    total = _product(
        sources,
        codes,
        scales,
        zeros,
        table,
        packing,
        lines,
        0,
        INPUTS,
        KIND,
        BITS,
        INPUTS,
        SCALE_HEIGHT,
        SCALE_WIDTH,
        RUN,
        DEPTH,
    )
    if source_scales is not None:
        total *= tl.load(source_scales + rows)[None, :]
    if shares is not None and SHARES_FIRST:
        total *= tl.load(shares + visits)[None, :]
    if bias is not None:
        total += tl.load(bias + lines).to(tl.float32)
    if shares is not None and not SHARES_FIRST:
        total *= tl.load(shares + visits)[None, :]

    values = tl.trans(total)
    if GATED:
        values, linear = tl.split(tl.reshape(values, (ROWS, COLUMNS // 2, 2)))
    if LIMIT is not None:
        values = tl.where(values > LIMIT, LIMIT, values)
        if GATED:
            linear = tl.where(linear > LIMIT, LIMIT, tl.where(linear < -LIMIT, -LIMIT, linear))
    if ACTIVATION is not None:
        values = activate(values * ALPHA, ACTIVATION) * (1 / ALPHA)
    if GATED:
        values *= linear + OFFSET
    outputs = column_tile * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    targets = result + visits.to(tl.int64)[:, None] * OUTPUTS + outputs
    tl.store(targets, values, (places < size)[:, None] & (outputs < OUTPUTS))
