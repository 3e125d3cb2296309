"""Each op's kernel, in the interpreter, against the portable op in float32."""

import math
from dataclasses import replace
from typing import get_args

import pytest
import torch

from hotshoe.conformance._packed_weights import PACKED_LAYOUTS, random_packed
from hotshoe.plugin import ActivationKind, EightBitWeight, ExpertsSpec, FourBitWeight, Precision, StackedExperts
from hotshoe.portable import PortableOps, dequantize
from hotshoe_triton import _matrices
from hotshoe_triton._ops import TritonOps
from tests.platforms.gpu.chips import chip
from tests.platforms.gpu.compile_kernels import Card, launches_of

pytestmark = pytest.mark.usefixtures("interpreted")

HOST = torch.device("cpu")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
portable = PortableOps(HOST, Precision(weights=None, activations=torch.float32, cache=torch.float32))


def ops(dtype=torch.float32, name="sm80", fp8_products=False):
    precision = Precision(weights=dtype, activations=dtype, cache=dtype)
    return TritonOps(HOST, precision, chip(name), fp8_products=fp8_products)


def columns(tokens, width, dtype=torch.float32):
    """A slice of a wider tensor whose other columns are NaN."""
    wide = torch.full((tokens, width + 5), torch.nan, dtype=dtype)
    return wide[:, 2 : 2 + width].copy_(torch.randn(tokens, width) * 2 + 0.5)


def assert_rounds_to(actual, expected, dtype):
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.float(), expected, rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "width"), [(1, 1), (37, 70), (3, 2500)])
@pytest.mark.parametrize(("name", "parameters"), [("rms_norm", 1), ("layer_norm", 2)])
def test_norms(name, parameters, tokens, width, dtype):
    x, residual = columns(tokens, width, dtype), torch.randn(tokens, width).to(dtype)
    weights = [torch.randn(width).to(dtype) for _ in range(parameters)]

    def expected(x):
        return getattr(portable, name)(x.float(), *(weight.float() for weight in weights), 0.01)

    normed, total = getattr(ops(dtype), f"add_{name}")(x, residual, *weights, 0.01)
    assert torch.equal(total, x + residual)
    assert_rounds_to(normed, expected(total), dtype)
    assert_rounds_to(getattr(ops(dtype), name)(x, *weights, 0.01), expected(x), dtype)


def test_a_norm_does_not_overflow_float16():
    x, weight = torch.full((1, 64), 60000.0).half(), torch.ones(64).half()
    assert torch.equal(ops(torch.float16).rms_norm(x, weight, 1e-5)[0], weight)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "size", "frequencies"), [(3, 12, 6), (1, 21, 4), (30, 80, 40)])
def test_rotary(heads, size, frequencies, dtype):
    x = columns(5, heads * size, dtype).unflatten(1, (heads, size))
    angles = portable.rotary_angles(torch.tensor([0, 1, 7, 300, 9000]), torch.rand(frequencies), 1.2)
    assert_rounds_to(ops(dtype).rotary(x, angles), portable.rotary(x.float(), angles), dtype)
    key = torch.randn(5, max(1, heads - 2), size).to(dtype)
    for rotated, each in zip(ops(dtype).rotary_pair(x, key, angles), (x, key), strict=True):
        assert_rounds_to(rotated, portable.rotary(each.float(), angles), dtype)


def test_features_that_are_not_side_by_side():
    x, angles = torch.randn(4, 3, 16)[..., :8], torch.randn(4, 8)
    assert_rounds_to(ops().rotary(x, angles), portable.rotary(x, angles), torch.float32)
    x = torch.randn(6, 4).T
    assert_rounds_to(ops().activation(x, "silu"), portable.activation(x, "silu"), torch.float32)


@pytest.mark.parametrize("kind", get_args(ActivationKind))
@pytest.mark.parametrize(("name", "width"), [("activation", 71), ("gated_activation", 2 * 2051)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_activations(kind, name, width, dtype):
    x = columns(3, width, dtype)
    x[0, :2] = torch.tensor([200, -200])
    assert_rounds_to(getattr(ops(dtype), name)(x, kind), getattr(portable, name)(x.float(), kind), dtype)
    assert getattr(ops(dtype), name)(torch.full((1, 2), torch.nan, dtype=dtype), kind).isnan().all()


def assert_multiplies(matrix, weight, dtype, token_counts=(1, 35)):
    """The kernel may round each weight once, and then the result."""
    dense, eps = dequantize(weight), max(torch.finfo(dtype).eps, 1e-6)
    for tokens in token_counts:
        x, bias = columns(tokens, dense.shape[1], dtype), torch.randn(len(dense)).to(dtype) if tokens > 1 else None
        expected = x.double() @ dense.double().T + (0 if bias is None else bias.double())
        from_weights = 2 * eps * (x.double().square() @ dense.double().square().T).sqrt()
        actual = matrix.linear(x, bias)
        assert actual.dtype == dtype
        assert ((actual - expected).abs() <= eps * expected.abs() + from_weights).all(), "beyond rounding"
    ids = torch.tensor([3, 0], dtype=torch.int32)
    assert torch.equal(matrix.rows(ids), dense[ids].to(dtype))


@pytest.mark.parametrize("block", [(1, 150), (70, 150), (32, 128), (5, 24)])
@pytest.mark.parametrize(
    ("stored", "name", "dtype"),
    [
        (torch.int8, "sm80", torch.bfloat16),
        (torch.int8, "sm80", torch.float32),
        (torch.float8_e4m3fn, "sm75", torch.float16),
        (torch.float8_e4m3fn, "sm90", torch.bfloat16),
        (torch.float8_e4m3fn, "gfx942", torch.float16),
    ],
)
def test_eight_bit(stored, name, dtype, block):
    values = (torch.randn(70, 150) * 60).clamp(-128, 127).to(stored)
    scales = (torch.rand(-(-70 // block[0]), -(-150 // block[1])) + 0.5) / 1000
    weight = EightBitWeight(values=values, scales=scales, block=block)
    assert_multiplies(ops(dtype, name).eight_bit(weight), weight, dtype)


@pytest.mark.parametrize(
    ("name", "kept"), [("sm75", torch.float8_e4m3fn), ("sm90", torch.float8_e4m3fn), ("gfx942", torch.float8_e4m3fnuz)]
)
def test_every_fp8_byte_keeps_its_value(name, kept):
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None]
    expected = values.float()[:, 0]
    matrix = ops(name=name).eight_bit(EightBitWeight(values=values, scales=torch.ones(256, 1), block=(1, 1)))
    assert matrix.weight.values.dtype == kept
    torch.testing.assert_close(matrix.rows(torch.arange(256))[:, 0], expected, rtol=0, atol=0, equal_nan=True)
    # The interpreter's imitation of the hardware conversions has no NaN.
    known = slice(None) if name == "sm75" else ~expected.isnan()
    product = matrix.linear(torch.ones(1, 1), None)[0]
    torch.testing.assert_close(product[known], expected[known], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("inputs", "group_size"), [(256, 128), (150, 150), (150, 3), (96, 32)])
@pytest.mark.parametrize(
    ("table", "permuted", "dtype"),
    [(False, False, torch.float32), (False, True, torch.float16), (True, False, torch.bfloat16)],
)
def test_four_bit(inputs, group_size, table, permuted, dtype):
    groups = (37, inputs // group_size)
    weight = FourBitWeight(
        codes=torch.randint(256, (37, inputs // 2), dtype=torch.uint8),
        scales=(torch.rand(groups) + 0.5) / 100,
        group_size=group_size,
        zeros=None if table else torch.randint(17, groups, dtype=torch.uint8),
        table=torch.randn(16) if table else None,
        permutation=torch.randperm(inputs).int() if permuted else None,
    )
    assert_multiplies(ops(dtype).four_bit(weight), weight, dtype)


@pytest.mark.parametrize("layout", PACKED_LAYOUTS)
def test_packed(layout):
    weight = random_packed(PACKED_LAYOUTS[layout], (37, 288), block_size=96)  # the last tile is not full
    assert_multiplies(ops(torch.float16).packed(weight), weight, torch.float16, token_counts=(2, 513))


@pytest.mark.parametrize("fault", ["code", "scale", "zero"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_bound_on_rounding_catches_one_wrong_number(fault, dtype):
    weight = int4_weight(8, 128)
    wrong = replace(weight, codes=weight.codes.clone(), scales=weight.scales.clone(), zeros=weight.zeros.clone())
    if fault == "code":
        wrong.codes[3, 7] ^= 2
    elif fault == "scale":
        wrong.scales[3] *= 1 + 4 * max(torch.finfo(dtype).eps, 1e-6)
    else:
        wrong.zeros[3] += 1
    assert_multiplies(ops(dtype).four_bit(weight), weight, dtype, token_counts=(35,))
    with pytest.raises(AssertionError, match="beyond rounding"):
        assert_multiplies(ops(dtype).four_bit(wrong), weight, dtype, token_counts=(35,))


def int4_weight(outputs, inputs):
    groups = (outputs, inputs // 128)
    return FourBitWeight(
        codes=torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8),
        scales=(torch.rand(groups) + 0.5) / 100,
        group_size=128,
        zeros=torch.randint(17, groups, dtype=torch.uint8),
    )


def fp8_weight(outputs, inputs, block):
    scales = (torch.rand(-(-outputs // block[0]), -(-inputs // block[1])) + 0.5) / 1000
    return EightBitWeight(
        values=(torch.randn(outputs, inputs) * 60).to(torch.float8_e4m3fn), scales=scales, block=block
    )


@pytest.mark.slow
def test_split_inputs_and_bands_for_blas(monkeypatch):
    monkeypatch.setattr(_matrices, "WIDENED_BYTES", 12 * 1152 * 2)
    weight = int4_weight(20, 1152)
    matrix = ops(torch.float16).four_bit(weight)
    assert_multiplies(matrix, weight, torch.float16, token_counts=(2, 70, 513))
    for tokens, kernels in ((2, ["matmul", "sum_parts"]), (513, ["widen", "widen"])):
        launches = launches_of(lambda: matrix.linear(torch.zeros(tokens, 1152).half(), None))  # noqa: B023
        assert [kernel.__name__ for kernel, _, _ in launches] == kernels


@pytest.mark.parametrize(("name", "height"), [("sm90", 1), ("sm90", 32), ("gfx942", 5)])
def test_fp8_prompts_go_to_torchs_product(name, height):
    weight, x = fp8_weight(32, 48, (height, 48)), columns(513, 48, torch.bfloat16)
    matrix, bias = ops(torch.bfloat16, name, fp8_products=True).eight_bit(weight), torch.randn(32).bfloat16()
    expected = rounded_by_token(x) @ dequantize(weight).T + bias
    torch.testing.assert_close(matrix.linear(x, bias).float(), expected, rtol=0.01, atol=0.01)
    assert [kernel.__name__ for kernel, _, _ in launches_of(lambda: matrix.linear(x, bias))] == ["quantise"]


def rounded_by_token(x):
    scales = x.float().abs().amax(1, keepdim=True).clamp(min=1e-20) / 448
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


@pytest.mark.parametrize(("name", "block"), [("sm90", (1, 200)), ("sm90", (16, 128)), ("gfx942", (1, 200))])
def test_fp8_units_multiply_activations_that_are_rounded_by_token(name, block):
    weight, x = fp8_weight(20, 200, block), columns(18, 200, torch.float16)
    x[1], x[2, 5] = 0, torch.nan
    expected = rounded_by_token(x) @ dequantize(weight).T
    actual = ops(torch.float16, name, fp8_products=True).eight_bit(weight).linear(x, None)
    torch.testing.assert_close(actual.float(), expected, rtol=1e-3, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("tokens", [1, 16, 17, 64, 256])
@pytest.mark.parametrize(("outputs", "inputs"), [(6144, 4096), (4096, 4096), (4096, 14336)])
def test_llamas_narrowest_layers_fill_an_h100(tokens, outputs, inputs):
    card = Card("sm90")
    (_, _, options), *_ = launches_of(lambda: card.multiply("int4", tokens, outputs, inputs))
    assert math.prod(options["grid"]) >= card.chip.processors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "tokens", "make", "fp8_products", "tolerance"),
    [
        (9, 1, int4_weight, False, 2e-3),  # too few visits to sort
        (3, 100, lambda *shape: torch.randn(shape).half() / 12, False, 2e-3),  # tall tiles
        (2, 18, lambda *shape: fp8_weight(*shape, (128, 128)), True, 0.1),
    ],
)
def test_experts_on_the_paths_that_conformance_leaves_out(count, tokens, make, fp8_products, tolerance):
    spec = ExpertsSpec(count=count, chosen=2, size=128, inner_size=128)
    weights = StackedExperts(up=make(count * 256, 128), down=make(count * 128, 128))
    x, routing = (
        torch.randn(tokens, 128).half(),
        (torch.rand(tokens, count).argsort()[:, :2].int(), torch.rand(tokens, 2)),
    )
    actual = ops(torch.float16, "sm90", fp8_products).routed_experts(spec, weights)(x, *routing)
    expected = portable.routed_experts(spec, weights)(x.float(), *routing)
    assert (actual - expected).abs().max() < tolerance * expected.abs().max()


@pytest.mark.slow
def test_sampling_draws_the_portable_ops_tokens(monkeypatch):
    monkeypatch.setattr("hotshoe_triton._ops._LOGITS_AT_ONCE", 256)
    size = 301
    # Temperature, min-p, top-k and top-p.
    cases = [(0, 0, 1, 1), (1, 0, size, 1), (2, 0.2, size, 1), (3, 0, 7, 1), (1, 0, size, 0.6), (2, 0.01, 40, 0.9)]
    cases += [(1e-30, 0, size, 1), (1, 0, size, 1e-9), (1, 1, size, 1)]
    temperature, min_p, top_k, top_p = torch.tensor(cases).T
    logits = (torch.randn(len(cases), size) * 4).round() / 2  # many tie at each cut
    logits[:, ::5] = -torch.inf
    arguments = (logits, temperature, min_p, top_k.int(), top_p, torch.rand(len(cases)) * 0.2 + 0.79)
    assert torch.equal(ops().sample(*arguments), portable.sample(*arguments))
    assert 0 <= ops().sample(logits[1:2] * torch.nan, *(each[1:2] for each in arguments[1:])) < size
