"""Attention with an online softmax. The heads that share a key are rows of one tile, so they read it once."""

import triton
import triton.language as tl

from hotshoe_triton.kernels.elementwise import tanh
from hotshoe_triton.kernels.fp8 import from_fp8, to_fp8

# `_layout.py` lists a span's fields.
_SPAN_FIELDS = tl.constexpr(8)
# Below every real score, yet finite, so that a row which has seen no key never computes inf - inf.
_LOWEST = tl.constexpr(-1e38)


@triton.jit
def _load_features(starts, wanted, dtype: tl.constexpr, FP8: tl.constexpr, SIZE: tl.constexpr, DEPTH: tl.constexpr):
    features = tl.arange(0, DEPTH)[None, :]
    if SIZE < DEPTH:
        wanted &= features < SIZE
    values = tl.load(starts + features, wanted, 0)
    return values.to(dtype) if FP8 is None else from_fp8(values, FP8, dtype)


@triton.jit
def _first_visible(position, window, chunk):
    first = position * 0
    if window is not None:
        first = tl.maximum(position - window + 1, 0)
    if chunk is not None:
        first = tl.maximum(first, position // chunk * chunk)
    return first


@triton.jit(do_not_specialize=["cache_group"])
def attend(
    result,
    partials,
    query,
    key,
    value,
    spans,
    tables,
    sinks,
    position_bias,
    lookahead,
    query_stride,
    query_head_stride,
    block_stride,
    key_stride,
    key_head_stride,
    value_stride,
    value_head_stride,
    cache_group,
    scale,
    soft_cap,
    window,
    chunk,
    reach,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CAUSAL: tl.constexpr,
    LATENT: tl.constexpr,
    FP8: tl.constexpr,
    REST: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """The grid is (spans, key heads times tiles in a span).

    With `tables`, keys and values are in the cache, and otherwise in rows of the step. A key's features are taken in
    two tiles, of DEPTH and REST, so that 576 need not be padded to 1,024. A span that is one of several parts of a
    decode writes to `partials`, and `merge` finishes the work.
    """
    span = spans + tl.program_id(0) * _SPAN_FIELDS
    first_row, tokens = tl.load(span).to(tl.int64), tl.load(span + 1)
    kv_head, first_pair = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS * ROWS
    if first_pair >= tokens * GROUP:
        return
    first_position, context = tl.load(span + 2), tl.load(span + 3)

    pairs = first_pair + tl.arange(0, ROWS)[:, None]  # of a token and a head
    rows, positions = first_row + pairs // GROUP, first_position + pairs // GROUP
    heads, real = kv_head * GROUP + pairs % GROUP, pairs < tokens * GROUP
    dtype: tl.constexpr = query.dtype.element_ty
    query_starts = query + rows * query_stride + heads * query_head_stride
    queries = _load_features(query_starts, real, dtype, None, HEAD_SIZE, DEPTH)
    if REST:
        rest_of_queries = _load_features(query_starts + DEPTH, real, dtype, None, HEAD_SIZE - DEPTH, REST)

    # Each row sees one range of keys, and the tile reads their union.
    lowest = _first_visible(positions, window, chunk)
    highest = positions
    if not CAUSAL:
        highest = positions * 0 + context - 1
        if window is not None:
            highest = tl.minimum(highest, positions + window - 1)
        if chunk is not None:
            highest = tl.minimum(highest, positions // chunk * chunk + chunk - 1)
    if lookahead is not None:
        highest = tl.maximum(highest, positions + tl.load(lookahead + rows, real, 0))
    start = _first_visible(first_position + first_pair // GROUP, window, chunk)
    end = tl.minimum(tl.max(tl.max(tl.where(real, highest, 0), 1), 0) + 1, context)
    part, parts = tl.load(span + 6), tl.load(span + 7)
    if partials is not None:
        share = ((end - start - 1) // (parts * COLUMNS) + 1) * COLUMNS
        start += part * share
        end = tl.minimum(end, start + share)

    peak = tl.full((ROWS, 1), _LOWEST, tl.float32)
    mass = tl.full((ROWS, 1), 0, tl.float32)
    mixed = tl.full((ROWS, VALUE_DEPTH), 0, tl.float32)
    if sinks is not None:
        # A sink is a key that has been seen already, and has no value.
        peak = tl.where(part == 0, tl.maximum(tl.load(sinks + heads).to(tl.float32), _LOWEST), peak)
        mass += (part == 0).to(tl.float32)
    each = tl.arange(0, COLUMNS)
    if tables is not None:
        table = tables + tl.load(span + 4) + cache_group * tl.load(span + 5)
        blocks = tl.load(table + (start + each) // BLOCK_SIZE, start + each < end, 0)
    for first_key in range(start, end, COLUMNS):
        seen = first_key + each
        if tables is not None:
            bases, entries = blocks.to(tl.int64) * block_stride, seen % BLOCK_SIZE
            # The table is read a turn ahead, so that the keys' addresses wait for no load.
            blocks = tl.load(table + (seen + COLUMNS) // BLOCK_SIZE, seen + COLUMNS < end, 0)
        else:
            bases, entries = 0, first_row - first_position + seen
        # Slots past the end are never loaded: a weight of zero would not cancel their NaN.
        filled = (seen < end)[:, None]
        key_starts = key + (bases + entries * key_stride + kv_head * key_head_stride)[:, None]
        keys = _load_features(key_starts, filled, dtype, FP8, HEAD_SIZE, DEPTH)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if REST:
            rest_of_keys = _load_features(key_starts + DEPTH, filled, dtype, FP8, HEAD_SIZE - DEPTH, REST)
            scores = tl.dot(rest_of_queries, tl.trans(rest_of_keys), scores, input_precision="ieee")
        scores *= scale
        if position_bias is not None:
            distances = tl.minimum(tl.maximum(seen[None, :] - positions, -reach), reach)
            scores += tl.load(position_bias + heads * (2 * reach + 1) + reach + distances).to(tl.float32)
        if soft_cap is not None:
            scores = soft_cap * tanh(scores / soft_cap)
        visible = seen[None, :] <= tl.minimum(highest, end - 1)
        if window is not None or chunk is not None:
            visible &= seen[None, :] >= lowest
        scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1)[:, None])
        weights, decay = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)[:, None]
        if LATENT and VALUE_DEPTH == DEPTH:
            values = keys
        else:
            value_starts = value + (bases + entries * value_stride + kv_head * value_head_stride)[:, None]
            values = _load_features(value_starts, filled, dtype, FP8, VALUE_SIZE, VALUE_DEPTH)
        mixed = tl.dot(weights.to(dtype), values, mixed * decay, input_precision="ieee")

    features = tl.arange(0, VALUE_DEPTH)[None, :]
    inside = real & (features < VALUE_SIZE)
    if partials is not None:  # noqa: SIM102 (this test is made when compiling, the next when running)
        if parts > 1:
            lines = partials + (tl.program_id(0).to(tl.int64) * (KV_HEADS * GROUP) + heads) * (VALUE_SIZE + 2)
            tl.store(lines + features, mixed, inside)
            tl.store(lines + VALUE_SIZE, peak, real)
            tl.store(lines + VALUE_SIZE + 1, mass, real)
    if parts == 1:
        targets = result + (rows * (KV_HEADS * GROUP) + heads) * VALUE_SIZE + features
        tl.store(targets, mixed / tl.where(real, mass, 1.0), inside)


@triton.jit
def merge(
    result,
    partials,
    spans,
    firsts,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Join a decode's parts, each its weighted values, peak and mass. The grid is (firsts, heads)."""
    first, head = tl.load(firsts + tl.program_id(0)), tl.program_id(1)
    if first < 0:
        return
    row, parts = tl.load(spans + first * _SPAN_FIELDS).to(tl.int64), tl.load(spans + first * _SPAN_FIELDS + 7)
    features = tl.arange(0, DEPTH)
    peak, mass, mixed = tl.full((), _LOWEST, tl.float32), tl.full((), 0, tl.float32), tl.full((DEPTH,), 0, tl.float32)
    for start in range(0, parts, ROWS):
        each = start + tl.arange(0, ROWS)
        lines, real = partials + ((first + each).to(tl.int64) * HEADS + head) * (VALUE_SIZE + 2), each < parts
        peaks = tl.load(lines + VALUE_SIZE, real, _LOWEST)
        new_peak = tl.maximum(peak, tl.max(peaks, 0))
        weights, decay = tl.exp(peaks - new_peak), tl.exp(peak - new_peak)
        values = tl.load(lines[:, None] + features[None, :], real[:, None] & (features < VALUE_SIZE)[None, :], 0.0)
        mass = mass * decay + tl.sum(weights * tl.load(lines + VALUE_SIZE + 1, real, 0.0), 0)
        peak, mixed = new_peak, mixed * decay + tl.sum(weights[:, None] * values, 0)
    tl.store(result + (row * HEADS + head) * VALUE_SIZE + features, mixed / mass, features < VALUE_SIZE)


@triton.jit
def _write(targets, sources, columns, inside, HEADS, SIZE, target_head_stride, source_head_stride, LARGEST):
    heads, features, inside = columns // SIZE, columns % SIZE, inside & (columns < HEADS * SIZE)
    x = tl.load(sources + heads * source_head_stride + features, inside)
    if targets.dtype.element_ty == tl.uint8:
        x = to_fp8(x.to(tl.float32))
    elif LARGEST is not None:
        x = x.to(tl.float32)
        x = tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))
    tl.store(targets + heads * target_head_stride + features, x, inside)


@triton.jit(do_not_specialize=["count"])
def write_cache(
    cached_keys,
    cached_values,
    key,
    value,
    slots,
    block_stride,
    token_stride,
    head_stride,
    key_stride,
    key_head_stride,
    value_stride,
    value_head_stride,
    count,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    LARGEST: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Put each token in its slot, saturating to the cache's type. Latent attention has no `value` to write."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, real = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :], rows < count
    slot = tl.load(slots + rows, real, 0).to(tl.int64)
    offsets = slot // BLOCK_SIZE * block_stride + slot % BLOCK_SIZE * token_stride
    heads: tl.constexpr = WIDTH // HEAD_SIZE
    targets, sources = cached_keys + offsets, key + rows * key_stride
    _write(targets, sources, columns, real, heads, HEAD_SIZE, head_stride, key_head_stride, LARGEST)
    if value is not None:
        targets, sources = cached_values + offsets, value + rows * value_stride
        _write(targets, sources, columns, real, heads, VALUE_SIZE, head_stride, value_head_stride, LARGEST)
