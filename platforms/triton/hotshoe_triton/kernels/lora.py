"""`Ops.add_lora` in two launches. A tile of tokens visits only the adapters that it holds: in a prompt, one."""

import triton
import triton.language as tl

_NO_SLOT = tl.constexpr(1 << 30)


@triton.jit
def _next_slot(own, last):
    return tl.min(tl.where(own > last, own, _NO_SLOT), 0)


@triton.jit(do_not_specialize=["tokens"])
def lora_narrow(
    narrow,
    source,
    slots,
    a,
    source_stride,
    tokens,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """`narrow` is [tokens, SPLITS, WIDTH], the parts' ranks side by side. The grid is tiles of each of the three."""
    rows, split = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    share: tl.constexpr = ((INPUTS - 1) // (SPLITS * DEPTH) + 1) * DEPTH
    own = tl.load(slots + rows, rows < tokens, -1)
    slot = _next_slot(own, -1)
    while slot != _NO_SLOT:
        total, members = tl.full((ROWS, COLUMNS), 0, tl.float32), (own == slot)[:, None]
        lines = a + (slot.to(tl.int64) * WIDTH + columns[:, None]) * INPUTS
        for start in range(0, share, DEPTH):
            inputs = split * share + start + tl.arange(0, DEPTH)[None, :]
            x = tl.load(source + rows[:, None] * source_stride + inputs, members & (inputs < INPUTS), 0.0)
            weights = tl.load(lines + inputs, (columns[:, None] < WIDTH) & (inputs < INPUTS), 0.0)
            total = tl.dot(x, tl.trans(weights), total, input_precision="ieee")
        targets = narrow + (rows[:, None] * SPLITS + split) * WIDTH + columns[None, :]
        tl.store(targets, total, members & (columns[None, :] < WIDTH))
        slot = _next_slot(own, slot)


@triton.jit(do_not_specialize=["tokens"])
def lora_widen(
    result,
    narrow,
    slots,
    b,
    ranks,
    result_stride,
    tokens,
    ENDS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Add to `result` in place. `ENDS` says where each part's outputs end. The grid is tiles of tokens and outputs."""
    parts: tl.constexpr = len(ENDS)
    outputs: tl.constexpr = ENDS[parts - 1]
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    of_columns = tl.full((COLUMNS,), 0, tl.int32)
    for index in tl.static_range(parts - 1):
        of_columns += (columns >= ENDS[index]).to(tl.int32)
    own, total = tl.load(slots + rows, rows < tokens, -1), tl.full((ROWS, COLUMNS), 0, tl.float32)
    slot = _next_slot(own, -1)
    while slot != _NO_SLOT:
        for part in range(tl.min(of_columns, 0), tl.max(of_columns, 0) + 1):
            in_part = ((of_columns == part) & (columns < outputs))[None, :]
            for start in range(0, tl.load(ranks + slot * parts + part), DEPTH):
                depths = start + tl.arange(0, DEPTH)
                wanted = (own == slot)[:, None] & (depths < RANK)[None, :]
                x = tl.full((ROWS, DEPTH), 0, tl.float32)
                for split in tl.static_range(SPLITS):
                    x += tl.load(
                        narrow + ((rows[:, None] * SPLITS + split) * parts + part) * RANK + depths, wanted, 0.0
                    )
                lines = b + (slot.to(tl.int64) * RANK + depths[:, None]) * outputs
                weights = tl.load(lines + columns[None, :], (depths < RANK)[:, None] & in_part, 0.0)
                total = tl.dot(x.to(weights.dtype), weights, total, input_precision="ieee")
        slot = _next_slot(own, slot)
    targets, adapted = result + rows[:, None] * result_stride + columns, (own >= 0)[:, None] & (columns < outputs)
    tl.store(targets, tl.load(targets, adapted, 0.0).to(tl.float32) + total, adapted)
