"""`Ops.sample` without a sort: the cuts of top-k and top-p are found by searching the bits of a weight."""

import triton
import triton.language as tl


@triton.jit
def _measure(weights, cut, BY_MASS: tl.constexpr):
    return tl.where(weights >= cut, weights if BY_MASS else 1.0, 0.0)


@triton.jit
def _mass(weights, floor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    each, total = tl.arange(0, BLOCK), tl.full((BLOCK,), 0, tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        total += _measure(tl.load(weights + start + each, start + each < VOCABULARY, -1.0), floor, True)
    return tl.sum(total, 0)


@triton.jit
def _highest_cut(weights, needed, BY_MASS: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """Return the largest value such that the weights from it up have the needed count, or mass.

    Weights lie in [0, 1], so they have 30 bits, which order as integers do. A pass over them settles two.
    """
    each, bits = tl.arange(0, BLOCK), tl.full((), 0, tl.int32)
    for turn in range(15):
        unit = 1 << (28 - 2 * turn)
        low = tl.full((BLOCK,), 0, tl.float32)
        middle, high = low, low
        for start in range(0, VOCABULARY, BLOCK):
            block = tl.load(weights + start + each, start + each < VOCABULARY, -1.0)
            low += _measure(block, (bits + unit).to(tl.float32, bitcast=True), BY_MASS)
            middle += _measure(block, (bits + 2 * unit).to(tl.float32, bitcast=True), BY_MASS)
            high += _measure(block, (bits + 3 * unit).to(tl.float32, bitcast=True), BY_MASS)
        enough = (tl.sum(low, 0) >= needed).to(tl.int32) + (tl.sum(middle, 0) >= needed).to(tl.int32)
        bits += unit * (enough + (tl.sum(high, 0) >= needed).to(tl.int32))
    return tl.minimum(bits.to(tl.float32, bitcast=True), 1.0)


@triton.jit
def sample(
    result,
    scratch,
    logits,
    temperatures,
    min_ps,
    top_ks,
    top_ps,
    uniforms,
    logits_stride,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """There is a program for each row. `scratch` is shaped as the logits, and holds their weights."""
    row, each = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits += row * logits_stride
    peaks, places = tl.full((BLOCK,), float("-inf"), tl.float32), tl.full((BLOCK,), 0, tl.int32)
    for start in range(0, VOCABULARY, BLOCK):
        block = tl.load(logits + start + each, start + each < VOCABULARY, float("-inf"))
        places, peaks = tl.where(block > peaks, start + each, places), tl.where(block > peaks, block, peaks)
    peak = tl.max(peaks, 0)
    token = tl.min(tl.where(peaks == peak, places, VOCABULARY - 1), 0)

    temperature = tl.load(temperatures + row)
    if temperature != 0:
        weights = scratch + row * VOCABULARY
        for start in range(0, VOCABULARY, BLOCK):
            inside = start + each < VOCABULARY
            gaps = tl.load(logits + start + each, inside, 0.0) - peak
            tl.store(weights + start + each, tl.where(gaps == 0, 1.0, tl.exp(gaps / temperature)), inside)
        tl.debug_barrier()

        floor, top_k, top_p = tl.load(min_ps + row), tl.load(top_ks + row), tl.load(top_ps + row)
        if top_k < VOCABULARY:
            floor = tl.maximum(floor, _highest_cut(weights, top_k.to(tl.float32), False, VOCABULARY, BLOCK))
        if top_p < 1:
            needed = top_p * _mass(weights, floor, VOCABULARY, BLOCK)
            floor = tl.maximum(floor, _highest_cut(weights, needed, True, VOCABULARY, BLOCK))

        goal = tl.load(uniforms + row) * _mass(weights, floor, VOCABULARY, BLOCK)
        passed, drawn = 0.0, tl.full((BLOCK,), VOCABULARY, tl.int32)
        for start in range(0, VOCABULARY, BLOCK):
            kept = _measure(tl.load(weights + start + each, start + each < VOCABULARY, -1.0), floor, True)
            # A parallel scan may round upwards across a dropped token, which must still never be drawn.
            reached = (passed + tl.cumsum(kept, 0) > goal) & (kept > 0)
            drawn = tl.minimum(drawn, tl.where(reached, start + each, VOCABULARY))
            passed += tl.sum(kept, 0)
        first = tl.min(drawn, 0)
        token = tl.where(first < VOCABULARY, first, token)
    tl.store(result + row, token)
