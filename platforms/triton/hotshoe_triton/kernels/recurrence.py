"""The recurrent ops. `RecurrentOps` describes routes: each row's source slot, offset in its run, and target slot."""

import triton
import triton.language as tl

from hotshoe_triton.kernels.elementwise import activate


@triton.jit
def convolve(
    result,
    windows,
    source,
    weight,
    bias,
    states,
    routes,
    source_stride,
    ACTIVATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEPT: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The grid is (tokens, tiles of channels). New states go to `windows`, since other rows still read the old."""
    row, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    slot, offset, target = tl.load(routes + 3 * row), tl.load(routes + 3 * row + 1), tl.load(routes + 3 * row + 2)
    inside, total = channels < CHANNELS, tl.full((COLUMNS,), 0, tl.float32)
    for tap in tl.static_range(KEPT + 1):
        in_run = offset - KEPT + tap
        stored = states + (slot.to(tl.int64) * KEPT + offset + tap) * CHANNELS + channels
        x = tl.load(source + (row - KEPT + tap) * source_stride + channels, inside & (in_run >= 0), 0.0).to(tl.float32)
        x += tl.load(stored, inside & (in_run < 0) & (slot != 0), 0.0).to(tl.float32)
        total += x * tl.load(weight + tap * CHANNELS + channels, inside, 0.0).to(tl.float32)
        if tap > 0:
            tl.store(windows + (row * KEPT + tap - 1) * CHANNELS + channels, x, inside & (target != 0))
    if bias is not None:
        total += tl.load(bias + channels, inside, 0.0).to(tl.float32)
    if ACTIVATION is not None:
        total = activate(total, ACTIVATION)
    tl.store(result + row * CHANNELS + channels, total, inside)


@triton.jit
def keep_windows(states, windows, routes, SIZE: tl.constexpr, COLUMNS: tl.constexpr):
    """The grid is (tokens, tiles of a state)."""
    row, each = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    target = tl.load(routes + 3 * row + 2).to(tl.int64)
    kept = (each < SIZE) & (target != 0)
    tl.store(states + target * SIZE + each, tl.load(windows + row * SIZE + each, kept), kept)


@triton.jit
def _softplus(x):
    # log(1 + small) would round the small steps of long memories away.
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["tokens"])
def scan(
    result,
    query,
    key,
    value,
    time_steps,
    strengths,
    step_bias,
    decay_rates,
    skip,
    states,
    routes,
    query_stride,
    key_stride,
    value_stride,
    steps_stride,
    strengths_stride,
    least_step,
    most_step,
    tokens,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The delta rule, or without `strengths` Mamba 2's scan. The grid is (tokens, heads, tiles of a value).

    The program of a run's first row walks the whole run, with its columns of the state in registers.
    """
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if tl.load(routes + 3 * row + 1) != 0:
        return
    depths, columns = tl.arange(0, DEPTH)[:, None], tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_key, in_value = depths < KEY_SIZE, columns < VALUE_SIZE
    of_key, of_value = head // SHARING * KEY_SIZE + depths, head * VALUE_SIZE + columns
    cells, size = states + (head * KEY_SIZE + depths) * VALUE_SIZE + columns, HEADS * KEY_SIZE * VALUE_SIZE
    slot = tl.load(routes + 3 * row).to(tl.int64)
    state = tl.load(cells + slot * size, in_key & in_value & (slot != 0), 0.0)
    bias, rate = tl.load(step_bias + head).to(tl.float32), tl.load(decay_rates + head).to(tl.float32)

    continues = tl.full((), 1, tl.int32)
    while continues != 0:
        queries = tl.load(query + row * query_stride + of_key, in_key, 0.0).to(tl.float32)
        keys = tl.load(key + row * key_stride + of_key, in_key, 0.0).to(tl.float32)
        values = tl.load(value + row * value_stride + of_value, in_value, 0.0).to(tl.float32)
        step = _softplus(tl.load(time_steps + row * steps_stride + head).to(tl.float32) + bias)
        if strengths is not None:
            strength = 1 / (1 + tl.exp(-tl.load(strengths + row * strengths_stride + head).to(tl.float32)))
            queries *= tl.rsqrt((tl.sum(queries * queries, 0)[:, None] + 1e-6) * KEY_SIZE)
            keys *= tl.rsqrt(tl.sum(keys * keys, 0)[:, None] + 1e-6)
            state *= tl.exp(-rate * step)
            state += keys * (strength * (values - tl.sum(keys * state, 0)[None, :]))
            mixed = tl.sum(queries * state, 0)[None, :]
        else:
            step = tl.where(step < least_step, least_step, tl.where(step > most_step, most_step, step))
            state = state * tl.exp(-rate * step) + keys * (step * values)
            mixed = tl.sum(queries * state, 0)[None, :] + tl.load(skip + head).to(tl.float32) * values
        tl.store(result + row * (HEADS * VALUE_SIZE) + of_value, mixed, in_value)
        target = tl.load(routes + 3 * row + 2).to(tl.int64)
        tl.store(cells + target * size, state, in_key & in_value & (target != 0))
        row += 1
        continues = tl.load(routes + 3 * row + 1, row < tokens, 0)


@triton.jit
def gated_norm(
    result,
    source,
    gate,
    weight,
    source_stride,
    gate_stride,
    eps,
    GATE_FIRST: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The grid is (tokens, groups)."""
    row, inside = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS) < GROUP
    columns = tl.program_id(1) * GROUP + tl.arange(0, COLUMNS)
    x = tl.load(source + row * source_stride + columns, inside, 0.0).to(tl.float32)
    opening = activate(tl.load(gate + row * gate_stride + columns, inside, 0.0).to(tl.float32), "silu")
    if GATE_FIRST:
        x *= opening
    x *= tl.rsqrt(tl.sum(x * x, 0) / GROUP + eps) * tl.load(weight + columns, inside, 0.0).to(tl.float32)
    if not GATE_FIRST:
        x *= opening
    tl.store(result + row * tl.num_programs(1) * GROUP + columns, x, inside)
