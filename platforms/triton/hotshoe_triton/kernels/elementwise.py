"""Kernels in which a program takes [ROWS, COLUMNS] of a [count, WIDTH] result."""

import triton
import triton.language as tl

from hotshoe_triton.kernels.fp8 import to_fp8


@triton.jit
def _tile(count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < count) & (columns < WIDTH)


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def tanh(x):
    return 2 / (1 + tl.exp(-2 * x)) - 1


@triton.jit
def activate(x, KIND: tl.constexpr):
    if KIND == "silu":
        x /= 1 + tl.exp(-x)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif KIND == "gelu_tanh":
        x *= 0.5 + 0.5 * tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))
    elif KIND == "relu":
        x = tl.where(x < 0, 0.0, x)  # `maximum` would hide a NaN
    elif KIND == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif KIND == "tanh":
        x = tanh(x)
    else:
        tl.static_assert(KIND == "sigmoid")
        x = 1 / (1 + tl.exp(-x))
    return x


@triton.jit(do_not_specialize=["count"])
def norm(
    result,
    total,
    source,
    residual,
    weight,
    bias,
    source_stride,
    residual_stride,
    eps,
    count,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Layer norm with a bias, RMS norm without. A residual is added first, and the sum goes to `total`."""
    rows, columns, inside = _tile(count, WIDTH, ROWS, COLUMNS)
    x = _load(source + rows * source_stride + columns, inside)
    if residual is not None:
        # The norm is of the rounded sum, as it would be if the two were separate ops.
        rounded = (x + _load(residual + rows * residual_stride + columns, inside)).to(total.dtype.element_ty)
        tl.store(total + rows * WIDTH + columns, rounded, inside)
        x = rounded.to(tl.float32)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps) * _load(weight + columns, columns < WIDTH)
    if bias is not None:
        x += _load(bias + columns, columns < WIDTH)
    tl.store(result + rows * WIDTH + columns, x, inside)


@triton.jit
def _rotate(targets, sources, angles, features, inside, HALF: tl.constexpr):
    turns, first = inside & (features < 2 * HALF), features < HALF
    x, partner = _load(sources, inside), _load(sources + tl.where(first, HALF, -HALF), turns)
    cosines = angles + features % HALF
    turned = x * _load(cosines, turns) + tl.where(first, -partner, partner) * _load(cosines + HALF, turns)
    tl.store(targets, tl.where(turns, turned, x), inside)


@triton.jit(do_not_specialize=["count"])
def rotary(
    result,
    key_result,
    source,
    key,
    angles,
    source_stride,
    key_stride,
    count,
    HEAD_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Rotate `source`, and beside it a `key` that is no wider, if there is one."""
    rows, columns, inside = _tile(count, WIDTH, ROWS, COLUMNS)
    angles += rows * (2 * HALF)
    features = columns % HEAD_SIZE
    _rotate(result + rows * WIDTH + columns, source + rows * source_stride + columns, angles, features, inside, HALF)
    if key is not None:
        targets, sources = key_result + rows * KEY_WIDTH + columns, key + rows * key_stride + columns
        _rotate(targets, sources, angles, features, inside & (columns < KEY_WIDTH), HALF)


@triton.jit(do_not_specialize=["count"])
def activation(
    result,
    source,
    source_stride,
    count,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows, columns, inside = _tile(count, WIDTH, ROWS, COLUMNS)
    own = source + rows * source_stride + columns
    x = activate(_load(own, inside), KIND)
    if GATED:
        x *= _load(own + WIDTH, inside)
    tl.store(result + rows * WIDTH + columns, x, inside)


@triton.jit(do_not_specialize=["count"])
def quantise(
    codes, scales, source, source_stride, unit, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Scale each row to fp8's range. `unit` is how many times less the codes mean to the card than in e4m3fn."""
    rows, columns, inside = _tile(count, WIDTH, ROWS, COLUMNS)
    x = _load(source + rows * source_stride + columns, inside)
    scale = tl.maximum(tl.max(tl.abs(x), 1)[:, None], 1e-20) / 448
    tl.store(codes + rows * WIDTH + columns, to_fp8(x / scale), inside)
    # Zero times NaN is NaN: a row that holds one gets it for its scale.
    tl.store(scales + rows, scale * unit + tl.sum(x * 0, 1)[:, None], rows < count)


@triton.jit(do_not_specialize=["parts", "count"])
def sum_parts(result, source, parts, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns, inside = _tile(count, WIDTH, ROWS, COLUMNS)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for part in range(parts):
        total += _load(source + (rows * parts + part) * WIDTH + columns, inside)
    tl.store(result + rows * WIDTH + columns, total, inside)
