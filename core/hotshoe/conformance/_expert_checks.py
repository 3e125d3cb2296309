"""Routing, routed experts and a matrix for each head, against plain arithmetic on the host."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from hotshoe.checkpoint.quantised import KINDS_OF_EVERY_DEVICE
from hotshoe.conformance._compare import on_host, require, require_close
from hotshoe.conformance._op_checks import _Inputs, _matrix, _product_tolerance, _weights
from hotshoe.conformance._subject import Check, Subject
from hotshoe.plugin import ExpertsSpec, Ops, RoutingSpec, StackedExperts, WeightKind

_PLAIN = ExpertsSpec(count=5, chosen=2, size=128, inner_size=128)
# Each variant, whether it has biases, and a number of tokens.
_VARIANTS = (
    (_PLAIN, False, 37),
    (replace(_PLAIN, limit=0.4, alpha=1.702, offset=1.0), True, 1),
    (replace(_PLAIN, activation="relu2", gated=False, chosen=3), False, 6),
    (replace(_PLAIN, activation="gelu_tanh", scales_input=True), True, 9),
)
_ROUTINGS = (
    (RoutingSpec(chosen=3), False),
    (RoutingSpec(chosen=1, renormalize=True), False),
    (RoutingSpec(chosen=4, groups=4, chosen_groups=2, scale=1.5), False),
    (RoutingSpec(chosen=3, scoring="sigmoid", renormalize=True, groups=4, chosen_groups=2, group_rank_by=2), True),
)


def expert_checks(subject: Subject) -> Iterator[Check]:
    for dtype in subject.capabilities.dtypes:
        yield Check(f"ops/route/{dtype}", partial(_check_route, subject, dtype))
        yield Check(f"ops/head_linear/{dtype}", partial(_check_head_linear, subject, dtype))
        for kind in get_args(WeightKind):
            if kind in (*KINDS_OF_EVERY_DEVICE, *subject.capabilities.weights):
                yield Check(f"ops/routed_experts/{kind}/{dtype}", partial(_check_mixture, subject, dtype, kind))


def _check_head_linear(subject: Subject, dtype: str) -> None:
    make = _Inputs(subject, dtype)
    weight = torch.randn(3, 40, 24).to(make.dtype)
    linear = subject.platform.ops(subject.platform.precision(dtype)).head_linear(weight.to(make.device))
    for tokens in (1, 19):
        x = make.rows(tokens, 3, 32)[..., :24]
        expected = torch.einsum("thi,hoi->tho", on_host(x), weight.float())
        require_close(
            f"Ops.head_linear of {tokens} rows", linear(x), expected, _product_tolerance(subject, dtype, weight)
        )


def _check_route(subject: Subject, dtype: str) -> None:
    make = _Inputs(subject, dtype)
    ops = subject.platform.ops(subject.platform.precision(dtype))
    count = 20
    for spec, biased in _ROUTINGS:
        logits = ((torch.rand(11, count).argsort() - 9.75) / 4).to(make.dtype)  # no two tie
        bias = torch.randn(count).to(make.dtype) if biased else None
        experts, shares = ops.route(logits.to(make.device), spec, None if bias is None else bias.to(make.device))
        what = f"Ops.route({spec})"
        require((experts.dtype, shares.dtype) == (torch.int32, torch.float32), f"{what} is not int32 and float32")
        actual = torch.zeros(logits.shape).scatter_add(1, experts.cpu().long(), shares.cpu())
        expected = torch.stack([_shares_of_all(row.float(), spec, bias) for row in logits])
        require_close(what, actual, expected, 1e-4)
        experts, _ = ops.route(torch.full_like(logits, torch.nan).to(make.device), spec, None)
        require(all(0 <= each < count for each in experts.cpu().flatten().tolist()), f"{what} of NaN is out of range")


def _shares_of_all(logits: Tensor, spec: RoutingSpec, bias: Tensor | None) -> Tensor:
    scores = logits.softmax(0) if spec.scoring == "softmax" else logits.sigmoid()
    merits = (scores if bias is None else scores + bias).tolist()
    size = len(merits) // spec.groups
    groups = [range(first, first + size) for first in range(0, len(merits), size)]
    groups.sort(key=lambda group: -sum(sorted(merits[each] for each in group)[-spec.group_rank_by :]))
    allowed = [each for group in groups[: spec.chosen_groups] for each in group]
    chosen = sorted(allowed, key=lambda each: -merits[each])[: spec.chosen]
    shares = torch.zeros_like(scores)
    shares[chosen] = scores[chosen] * spec.scale
    return shares / scores[chosen].sum() if spec.renormalize else shares


def _check_mixture(subject: Subject, dtype: str, kind: WeightKind) -> None:
    precision = subject.platform.precision(dtype)
    make = _Inputs(subject, dtype)
    ops = subject.platform.ops(precision)
    reference = subject.reference.ops(subject.reference.precision(dtype))
    for index, (spec, biased, tokens) in enumerate(_VARIANTS):
        ups = _weights(kind, (spec.count * spec.up_size, spec.size), precision.weights)
        downs = _weights(kind, (spec.count * spec.size, spec.inner_size), precision.weights)
        layouts = [pair for pair in zip(ups, downs, strict=True) if getattr(pair[0][1], "permutation", None) is None]
        (layout, up), (_, down) = layouts[-index % len(layouts)]
        weights = StackedExperts(up=up, down=down)
        if biased:
            up_bias, down_bias = (
                torch.randn(spec.count, size).to(make.dtype) / 4 for size in (spec.up_size, spec.size)
            )
            weights = replace(weights, up_bias=up_bias, down_bias=down_bias)
        mix = ops.routed_experts(spec, weights)
        if mix is None:  # the core then uses the device's matrices, which have checks of their own
            continue
        x = make.rows(tokens, spec.size)
        experts = torch.rand(tokens, spec.count - 1).argsort()[:, : spec.chosen].int() + 1  # never the first
        shares = torch.rand(tokens, spec.chosen)
        what = f"Ops.routed_experts({spec}, {layout}) of {tokens} rows"
        tolerance = 2 * _product_tolerance(subject, dtype, up)  # one product follows another
        expected = _mix_token_by_token(reference, spec, weights, on_host(x), experts, shares)
        routing = (experts.to(make.device), shares.to(make.device))
        actual = mix(x, *routing)
        require(actual.dtype == make.dtype, f"{what} is {actual.dtype}, not {make.dtype}")
        require_close(what, actual, expected, tolerance)
        if tokens > 1:
            beside_nan = mix(torch.cat((x[:1] * torch.nan, x[1:])), *routing)
            require_close(f"{what}, beside a row of NaN,", beside_nan[1:], expected[1:], tolerance)


def _mix_token_by_token(
    reference: Ops, spec: ExpertsSpec, weights: StackedExperts, x: Tensor, experts: Tensor, shares: Tensor
) -> Tensor:
    up = _matrix(reference, weights.up).rows(torch.arange(spec.count * spec.up_size)).unflatten(0, (spec.count, -1))
    down = _matrix(reference, weights.down).rows(torch.arange(spec.count * spec.size)).unflatten(0, (spec.count, -1))
    total = torch.zeros_like(x)
    for token, row in enumerate(x):
        for expert, share in zip(experts[token], shares[token], strict=True):
            inner = up[expert] @ (row * share if spec.scales_input else row)
            if weights.up_bias is not None:
                inner += weights.up_bias[expert]
            output = down[expert] @ spec.activate(inner[None], reference)[0]
            if weights.down_bias is not None:
                output += weights.down_bias[expert]
            total[token] += output if spec.scales_input else output * share
    return total
