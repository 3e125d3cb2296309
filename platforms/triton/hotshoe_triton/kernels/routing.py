"""Choosing each token's experts, and ordering the visits by expert."""

import triton
import triton.language as tl


@triton.jit
def _best(merits, open_to_choose, each):
    """Return the first open index with the highest merit. `merits` holds no NaN."""
    peak = tl.max(tl.where(open_to_choose, merits, float("-inf")), 0)
    return tl.min(tl.where(open_to_choose & (merits == peak), each, each.shape[0]), 0), peak


@triton.jit
def route(
    experts,
    shares,
    logits,
    bias,
    logits_stride,
    scale,
    EXPERTS: tl.constexpr,
    EXPERT_SLOTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    RANK_BY: tl.constexpr,
):
    """`Ops.route`, with a program for each token."""
    token, each = tl.program_id(0).to(tl.int64), tl.arange(0, EXPERT_SLOTS)
    real = each < EXPERTS
    scores = tl.load(logits + token * logits_stride + each, real, float("-inf")).to(tl.float32)
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores, 0))
        scores /= tl.sum(scores, 0)
    else:
        scores = 1 / (1 + tl.exp(-scores))
    merits = scores
    if bias is not None:
        merits += tl.load(bias + each, real, 0.0).to(tl.float32)
    merits = tl.where(merits == merits, merits, -1e30)

    allowed = real
    if CHOSEN_GROUPS < GROUPS:
        groups, of_groups = each // (EXPERTS // GROUPS), tl.full((EXPERT_SLOTS,), 0, tl.float32)
        for group in range(GROUPS):
            members = groups == group
            for _ in range(RANK_BY):
                index, peak = _best(merits, members, each)
                of_groups += tl.where(groups == group, peak, 0.0)
                members &= each != index
        losers = real
        for _ in range(CHOSEN_GROUPS):
            losers &= groups != _best(of_groups, losers, each)[0] // (EXPERTS // GROUPS)
        allowed &= ~losers

    places = tl.full((EXPERT_SLOTS,), -1, tl.int32)
    for place in range(CHOSEN):
        places = tl.where(each == _best(merits, allowed & (places < 0), each)[0], place, places)
    if RENORMALIZE:
        scores /= tl.sum(tl.where(places >= 0, scores, 0.0), 0) + 1e-20
    tl.store(experts + token * CHOSEN + places, each, places >= 0)
    tl.store(shares + token * CHOSEN + places, scores * scale, places >= 0)


@triton.jit(do_not_specialize=["visits"])
def sort_visits(order, counts, experts, visits, BLOCK: tl.constexpr):
    """List the visits expert by expert, and count each expert's. There is a program for each expert."""
    expert, each = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.full((BLOCK,), 0, tl.int32)
    for start in range(0, visits, BLOCK):
        earlier += (tl.load(experts + start + each, start + each < visits, expert) < expert).to(tl.int32)
    first, count = tl.sum(earlier, 0), 0
    for start in range(0, visits, BLOCK):
        own = (tl.load(experts + start + each, start + each < visits, -1) == expert).to(tl.int32)
        tl.store(order + first + count + tl.cumsum(own, 0) - 1, start + each, own != 0)
        count += tl.sum(own, 0)
    tl.store(counts + expert, count)
