"""Products with quantised weights, which are widened in registers to the type of the activations."""

import triton
import triton.language as tl


@triton.jit
def _eight_bit_levels(codes, KIND: tl.constexpr):
    if KIND == "int8":
        levels = codes.to(tl.int8, bitcast=True).to(tl.float32)
    elif KIND == "e4m3fn":
        levels = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    elif KIND == "e4m3fnuz":
        levels = codes.to(tl.float8e4b8, bitcast=True).to(tl.float32)
    else:
        # With no fp8 hardware: moved into a float16, the bits mean 1/256 of their value, subnormals included.
        tl.static_assert(KIND == "e4m3fn bytes")
        sign, magnitude = codes.to(tl.int32) & 0x80, codes.to(tl.int32) & 0x7F
        bits = tl.where(magnitude == 0x7F, 0x7E00, sign << 8 | magnitude << 7)  # NaN stays NaN
        levels = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    return levels


@triton.jit
def _repeated(x, TIMES: tl.constexpr):
    """Repeat each column. A single one is left to broadcast."""
    if x.shape[1] > 1:
        copies = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], TIMES))
        x = tl.reshape(copies, (x.shape[0], x.shape[1] * TIMES))
    return x


@triton.jit(do_not_specialize=["tokens"])
def matmul(
    result,
    source,
    codes,
    scales,
    zeros,
    table,
    bias,
    source_stride,
    tokens,
    outputs,
    inputs,
    KIND: tl.constexpr,
    SCALE_HEIGHT: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """One scale, and one zero, covers [SCALE_HEIGHT, SCALE_WIDTH] of the weight.

    A tile's inputs fall into runs of RUN that never cross the edge of a scale, so each run loads one.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    lines, real = columns[:, None], columns[:, None] < outputs
    first_groups = lines // SCALE_HEIGHT * ((inputs + SCALE_WIDTH - 1) // SCALE_WIDTH)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, inputs, DEPTH):
        depths, runs = start + tl.arange(0, DEPTH)[None, :], start + tl.arange(0, DEPTH // RUN)[None, :] * RUN
        groups, scaled = first_groups + runs // SCALE_WIDTH, real & (runs < inputs)
        if KIND == "4bit":
            pairs = start // 2 + tl.arange(0, DEPTH // 2)[None, :]
            packed = tl.load(codes + lines * (inputs // 2) + pairs, real & (pairs < inputs // 2), 0).to(tl.int32)
            nibbles = tl.reshape(tl.join(packed & 15, packed >> 4), (COLUMNS, DEPTH))
            if table is not None:
                levels = tl.load(table + nibbles)
            else:
                levels = (nibbles - _repeated(tl.load(zeros + groups, scaled, 0).to(tl.int32), RUN)).to(tl.float32)
        else:
            levels = _eight_bit_levels(tl.load(codes + lines * inputs + depths, real & (depths < inputs), 0), KIND)

        x = tl.load(source + rows * source_stride + depths, (rows < tokens) & (depths < inputs), 0.0)
        weights = (levels * _repeated(tl.load(scales + groups, scaled, 0.0), RUN)).to(x.dtype)
        total = tl.dot(x, tl.trans(weights), total, input_precision="ieee")

    if bias is not None:
        total += tl.load(bias + columns, columns < outputs, 0.0).to(tl.float32)[None, :]
    tl.store(result + rows * outputs + columns[None, :], total, (rows < tokens) & (columns[None, :] < outputs))
