"""The kernels for quantised weights and for experts, on every instruction set that this processor has."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from hotshoe.checkpoint.quantizer import _EIGHT_BIT_PEAKS, _FOUR_BIT_PEAKS, _LEVELS
from hotshoe.plugin import EightBitWeight, ExpertWeights, FourBitWeight

LEVELS = torch.tensor([-128, -100, -77, -60, -45, -30, -20, -9, 0, 11, 22, 33, 50, 70, 99, 127.0])


def eight_bit(outputs, inputs, block, dtype=torch.int8):
    values = torch.randint(256, (outputs, inputs), dtype=torch.uint8)
    if dtype != torch.int8:
        values[values & 0x7F == 0x7F] = 1  # NaN
    scales = torch.randn(-(-outputs // block[0]), -(-inputs // block[1])) / 100 / inputs**0.5
    return EightBitWeight(values=values.view(dtype), scales=scales, block=block)


def four_bit(outputs, inputs, group_size, *, table=None, permuted=False):
    groups = (outputs, inputs // group_size)
    return FourBitWeight(
        codes=torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8),
        scales=torch.randn(groups) / 100 / inputs**0.5,
        group_size=group_size,
        zeros=torch.randint(17, groups, dtype=torch.uint8) if table is None else None,
        table=table,
        permutation=torch.randperm(inputs).int() if permuted else None,
    )


def for_integers(weight):
    return replace(weight, scales=weight.scales.bfloat16().float(), integer_products=True)


def matrix(ops, weight):
    return ops.eight_bit(weight) if isinstance(weight, EightBitWeight) else ops.four_bit(weight)


EXACT = {
    "int8 per row": lambda: eight_bit(33, 17, (1, 17)),
    "int8 in blocks": lambda: eight_bit(290, 1601, (128, 128)),
    "fp8 per tensor": lambda: eight_bit(70, 300, (70, 300), torch.float8_e4m3fn),
    "fp8 in odd blocks": lambda: eight_bit(7, 50, (3, 7), torch.float8_e4m3fn),
    "zeros": lambda: four_bit(130, 896, 128),
    "zeros, permuted": lambda: four_bit(65, 90, 6, permuted=True),
    "table": lambda: four_bit(160, 1072, 16, table=torch.randn(16)),
    "groups of one": lambda: four_bit(1, 2, 1, table=torch.randn(16), permuted=True),
    "scales too fine for integers": lambda: replace(eight_bit(9, 64, (1, 32)), integer_products=True),
    "groups too wide for integers": lambda: for_integers(eight_bit(9, 128, (1, 64))),
    "levels too fine for integers": lambda: for_integers(four_bit(9, 64, 32, table=LEVELS / 2)),
}


@pytest.mark.parametrize("make", EXACT.values(), ids=EXACT)
def test_a_quantised_weight_gives_the_bits_of_the_matrix_that_it_stands_for(ops, portable, make):
    weight = make()
    packed, ids = (
        matrix(ops, weight),
        torch.arange(len(weight.values if isinstance(weight, EightBitWeight) else weight.codes)).int(),
    )
    plain = matrix(portable, weight).rows(ids)
    assert torch.equal(packed.rows(ids), plain)

    x, bias = torch.randn(110, plain.shape[1] + 3)[:, 3:], torch.randn(len(plain))
    order = getattr(weight, "permutation", None)
    order = slice(None) if order is None else order.long()
    expected = ops.dense(plain[:, order]).linear(x[:, order], bias)
    assert_close(expected, x @ plain.T + bias, atol=1e-4, rtol=1e-4)
    for rows in (1, 2, 5, 13, 110):
        assert torch.equal(packed.linear(x[:rows], bias), expected[:rows])


def rounded(x, in_pairs):
    groups = x.unflatten(-1, (-1, 32))
    peaks = groups.abs().amax(-1, keepdim=True)
    if in_pairs:
        peaks = peaks.maximum((groups[..., ::2] + groups[..., 1::2]).abs().amax(-1, keepdim=True))
    return ((groups * torch.full_like(peaks, 127).div(peaks)).nan_to_num().round() * peaks / 127).flatten(-2)


@pytest.mark.parametrize("table", [None, LEVELS, (LEVELS / 4).floor()], ids=["int8", "wide levels", "narrow levels"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 32), (7, 64), (49, 96), (290, 1600)])
def test_integer_products_round_the_activations_and_nothing_else(ops, portable, isa, table, outputs, inputs):
    if table is None:
        weight = for_integers(eight_bit(outputs, inputs, (1, 32)))
        weight.values[0] = 127
    else:
        weight = for_integers(four_bit(outputs, inputs, 32, table=table))
        weight.codes[0] = 0xFF
    packed, ids = matrix(ops, weight), torch.arange(outputs).int()
    plain = matrix(portable, weight).rows(ids)
    assert torch.equal(packed.rows(ids), plain)

    x, bias = torch.randn(200, inputs + 3)[:, 3:], torch.randn(outputs)
    x[1], x[2, :32] = x[1].sign(), 0  # the largest products, and a group with no scale
    x[3], x[4] = 1, -1  # the largest sums, with the first output's weights
    # Without VNNI, narrow levels' products are added in 16 bits, which limits two neighbouring activations' total.
    in_pairs = isa in ("avx2", "avx512") and table is not None and table.max() < 32
    whole = packed.linear(x, bias)
    assert_close(whole, rounded(x, in_pairs) @ plain.T + bias, atol=2e-5, rtol=1e-5)
    assert_close(packed.linear(x[:5], None), rounded(x[:5], in_pairs) @ plain.T, atol=2e-5, rtol=1e-5)
    for rows in [*range(14), 25, 97]:
        assert torch.equal(packed.linear(x[:rows], bias), whole[:rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("bits", [8, 4])
def test_weights_are_rounded_to_the_bits_that_other_platforms_get(ops, portable, dtype, bits):
    groups = (torch.randn(2000, 32) ** 3 * 10 ** torch.linspace(-7, 1, 2000)[:, None]).to(dtype)
    groups[0], groups[1, 1:], groups[2], groups[3, 7], groups[4, 9] = 0, 0, 1, torch.nan, torch.inf
    grid = (None, _EIGHT_BIT_PEAKS) if bits == 8 else (_LEVELS, _FOUR_BIT_PEAKS)
    (stored, scales), (expected, expected_scales) = (each.round_groups(groups, *grid) for each in (ops, portable))
    assert_close(scales, expected_scales, atol=0, rtol=0, equal_nan=True)
    finite = scales.isfinite().flatten()
    assert torch.equal(finite, groups.isfinite().all(-1))
    assert torch.equal(stored[finite], expected[finite])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_rounding_hides_no_broken_activation(ops, bad):
    x = torch.randn(3, 64)
    x[1, 37] = bad
    finite = ops.eight_bit(for_integers(eight_bit(9, 64, (1, 32)))).linear(x, None).isfinite()
    assert finite.tolist() == [[True] * 9, [False] * 9, [True] * 9]


@pytest.mark.parametrize(("experts", "chosen", "renormalize"), [(1, 1, True), (5, 2, True), (9, 3, False)])
def test_experts(ops, portable, experts, chosen, renormalize):
    gate_up = [torch.randn(2 * 22, 37) / 6 for _ in range(experts)]
    down = [four_bit(37, 22, 11) for _ in range(experts)]
    native, plain = (
        table.experts(
            ExpertWeights(
                gate_up=tuple(map(table.dense, gate_up)),
                down=tuple(map(table.four_bit, down)),
                activation="silu",
                chosen=chosen,
                renormalize=renormalize,
            )
        )
        for table in (ops, portable)
    )
    x, logits = torch.randn(40, 40)[:, 3:], torch.randn(40, experts)
    whole = native(x, logits)
    assert_close(whole, plain(x, logits), atol=1e-6, rtol=1e-5)
    assert torch.equal(native(x[7:8], logits[7:8]), whole[7:8])

    logits[3, -1] = torch.nan
    assert native(x, logits).isnan().any(-1).nonzero().tolist() == [[3]]
