"""Attention with an online softmax. The heads that share a key are rows of one tile, so they read it once."""

import triton
import triton.language as tl

from hotshoe_triton.kernels.elementwise import tanh

# A span is up to a fixed number of one sequence's queries: sequence, first row, tokens, first position, context.
_SPAN_FIELDS = tl.constexpr(5)
# Below every real score, yet finite, so that a row which has seen no key never computes inf - inf.
_LOWEST = tl.constexpr(-1e38)


@triton.jit(do_not_specialize=["table_stride", "splits"])
def attend(
    result,
    partials,
    query,
    key,
    value,
    spans,
    tables,
    query_stride,
    key_stride,
    value_stride,
    table_stride,
    splits,
    scale,
    soft_cap,
    window,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """The grid is (spans, key heads times tiles in a span, splits).

    With `tables`, keys and values are indexed by cache slot, and otherwise by row of the step. With more than one
    split, each span is one token, and `merge` finishes the work.
    """
    span = spans + tl.program_id(0) * _SPAN_FIELDS
    sequence, first_row, tokens = tl.load(span).to(tl.int64), tl.load(span + 1).to(tl.int64), tl.load(span + 2)
    first_position, context = tl.load(span + 3), tl.load(span + 4)
    kv_head, first_pair = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS * ROWS
    if first_pair >= tokens * GROUP:
        return

    pairs = first_pair + tl.arange(0, ROWS)[:, None]  # of a token and a head
    rows, positions, heads = (
        first_row + pairs // GROUP,
        first_position + pairs // GROUP,
        kv_head * GROUP + pairs % GROUP,
    )
    features = tl.arange(0, DEPTH)[None, :]
    real = pairs < tokens * GROUP
    inside = real & (features < HEAD_SIZE)
    queries = tl.load(query + rows * query_stride + heads * HEAD_SIZE + features, inside, 0.0)

    last_position = first_position + tl.minimum((first_pair + ROWS - 1) // GROUP, tokens - 1)
    start, end = 0, last_position + 1 if CAUSAL else context
    if window is not None:
        start = tl.maximum(first_position + first_pair // GROUP - window + 1, 0)
        end = tl.minimum(end, last_position + window)
    # The shares are worked out here, so that one captured launch suits every context.
    share = ((end - start - 1) // (splits * COLUMNS) + 1) * COLUMNS
    start += tl.program_id(2) * share
    end = tl.minimum(end, start + share)

    peak = tl.full((ROWS, 1), _LOWEST, tl.float32)
    mass = tl.full((ROWS, 1), 0, tl.float32)
    mixed = tl.full((ROWS, DEPTH), 0, tl.float32)
    for first_key in range(start, end, COLUMNS):
        seen = first_key + tl.arange(0, COLUMNS)
        if tables is not None:
            blocks = tl.load(tables + sequence * table_stride + seen // BLOCK_SIZE, seen < end, 0)
            entries = blocks.to(tl.int64) * BLOCK_SIZE + seen % BLOCK_SIZE
        else:
            entries = first_row - first_position + seen
        # Slots past the end are never loaded: a weight of zero would not cancel their NaN.
        filled, offsets = (seen < end)[:, None] & (features < HEAD_SIZE), kv_head * HEAD_SIZE + features
        keys = tl.load(key + entries[:, None] * key_stride + offsets, filled, 0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if soft_cap is not None:
            scores = soft_cap * tanh(scores / soft_cap)
        visible, distance = (seen < end)[None, :], positions - seen[None, :]
        if CAUSAL:
            visible &= distance >= 0
        if window is not None:
            visible &= tl.abs(distance) < window
        scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1)[:, None])
        weights, decay = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)[:, None]
        values = tl.load(value + entries[:, None] * value_stride + offsets, filled, 0.0).to(queries.dtype)
        mixed = tl.dot(weights.to(queries.dtype), values, mixed * decay, input_precision="ieee")

    if partials is not None:  # noqa: SIM102 (this test is made when compiling, the next when running)
        if splits > 1:
            lines = (tl.program_id(0) * KV_HEADS * GROUP + heads) * splits + tl.program_id(2)
            parts = partials + lines * (HEAD_SIZE + 2)
            tl.store(parts + features, mixed, inside)
            tl.store(parts + HEAD_SIZE, peak, real)
            tl.store(parts + HEAD_SIZE + 1, mass, real)
    if splits == 1:
        targets = result + (rows * KV_HEADS * GROUP + heads) * HEAD_SIZE + features
        tl.store(targets, mixed / tl.where(real, mass, 1.0), inside)


@triton.jit(do_not_specialize=["splits"])
def merge(
    result,
    partials,
    spans,
    splits,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Join up to ROWS splits, each its weighted values, peak and mass. The grid is (spans, heads)."""
    span, head = tl.program_id(0), tl.program_id(1)
    each, features = tl.arange(0, ROWS), tl.arange(0, DEPTH)
    parts, real = partials + ((span * HEADS + head) * splits + each) * (HEAD_SIZE + 2), each < splits
    peaks = tl.load(parts + HEAD_SIZE, real, _LOWEST)
    weights = tl.exp(peaks - tl.max(peaks, 0))
    mass = tl.sum(weights * tl.load(parts + HEAD_SIZE + 1, real, 0.0), 0)
    mixed = tl.load(parts[:, None] + features[None, :], real[:, None] & (features < HEAD_SIZE)[None, :], 0.0)
    row = tl.load(spans + span * _SPAN_FIELDS + 1).to(tl.int64)
    targets = result + (row * HEADS + head) * HEAD_SIZE + features
    tl.store(targets, tl.sum(weights[:, None] * mixed, 0) / mass, features < HEAD_SIZE)
