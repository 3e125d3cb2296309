"""The kernels for routing, experts and heads, on every instruction set that this processor has."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from hotshoe.plugin import ExpertsSpec, RoutingSpec, StackedExperts
from tests.platforms.cpu.test_quantised_kernels import LEVELS, eight_bit, for_integers, four_bit

ODD = ExpertsSpec(count=11, chosen=3, size=38, inner_size=22)
WHOLE_GROUPS = replace(ODD, size=64, inner_size=32)
MIXTURES = {
    "dense, clamped": (
        replace(ODD, limit=0.5, alpha=1.7, offset=1.0),
        lambda *shape: torch.randn(shape).bfloat16() / 6,
    ),
    "fp8, no gate": (
        replace(ODD, gated=False, activation="relu2"),
        lambda *shape: eight_bit(*shape, (2, 16), torch.float8_e4m3fn),
    ),
    "4-bit, scaled inputs": (replace(ODD, scales_input=True), lambda *shape: four_bit(*shape, 2)),
    "int8 products": (WHOLE_GROUPS, lambda *shape: for_integers(eight_bit(*shape, (1, 32)))),
    "int4 products, two experts": (
        replace(WHOLE_GROUPS, count=2, chosen=1),
        lambda *shape: for_integers(four_bit(*shape, 32, table=LEVELS)),
    ),
}


@pytest.mark.parametrize(("spec", "make"), MIXTURES.values(), ids=MIXTURES)
def test_a_mixture_gives_the_same_bits_in_any_batch(make_kernels, make_ops, portable, spec, make):
    weights = StackedExperts(
        up=make(spec.count * spec.up_size, spec.size),
        down=make(spec.count * spec.size, spec.inner_size),
        up_bias=torch.randn(spec.count, spec.up_size),
        down_bias=torch.randn(spec.count, spec.size),
    )
    tokens = 450  # more for one expert than are multiplied at once
    x = torch.randn(tokens, spec.size + 3)[:, 3:]
    experts = torch.rand(tokens, spec.count).argsort()[:, : spec.chosen].int()
    inputs = (x, experts, torch.rand(tokens, spec.chosen))
    mixes = [make_ops(make_kernels(threads)).routed_experts(spec, weights) for threads in (1, 3)]
    whole = mixes[0](*inputs)
    expected = portable.routed_experts(spec, weights)(*inputs)
    tolerance = 0.02 if getattr(weights.up, "integer_products", False) else 1e-6  # activations rounded to 8 bits
    assert_close(whole, expected, atol=tolerance * expected.abs().max().item(), rtol=0)
    for rows in (slice(None), slice(7, 8), slice(20, 25)):
        assert torch.equal(mixes[1](*(each[rows] for each in inputs)), whole[rows])

    experts[3, 0] = spec.count
    with pytest.raises(RuntimeError, match="an expert that is not there"):
        mixes[0](*inputs)


@pytest.mark.parametrize(
    "spec",
    [
        RoutingSpec(chosen=21),
        RoutingSpec(chosen=2, renormalize=True, groups=7, chosen_groups=3),
        RoutingSpec(chosen=5, scoring="sigmoid", scale=2.5, groups=3, chosen_groups=2, group_rank_by=2),
    ],
)
def test_routing(ops, portable, spec):
    logits = torch.randn(70, 24)[:, 3:]
    bias = torch.randn(21) / 4
    assert_close(ops.route(logits, spec, bias), portable.route(logits, spec, bias))

    logits[5] = torch.nan
    experts, shares = ops.route(logits, spec, None)
    assert set(experts[5].tolist()) <= set(range(21))
    assert shares.isnan().any(-1).nonzero().tolist() == [[5]]


def test_a_matrix_for_each_head(ops):
    weight = torch.randn(5, 19, 37)
    x = torch.randn(200, 5, 40)[..., 3:]
    linear = ops.head_linear(weight)
    whole = linear(x)
    assert_close(whole, torch.einsum("thi,hoi->tho", x, weight), atol=1e-4, rtol=0)
    assert torch.equal(linear(x[150:151]), whole[150:151])


def test_concat(ops):
    x, y = torch.randn(9, 5, 40)[..., 1::2], torch.randn(9, 7, 11)[:, 2:, :3]
    assert torch.equal(ops.concat(x, y), torch.cat((x, y), dim=-1))
