"""Products and attention in bfloat16, and attention in 16-bit integers, wherever the kernels have them."""

import pytest
import torch
from torch.testing import assert_close

from hotshoe.portable import PortableCache
from hotshoe_cpu import _trials
from hotshoe_cpu._attention import CpuAttention, CpuCache
from hotshoe_cpu._kernels import Kernels
from hotshoe_cpu._library import INT16_PAIRS, instruction_sets, library_path, open_library
from tests.platforms.cpu.test_attention_kernel import LENGTHS, PORTABLE, SPECS
from tests.support.attention import random_qkv, run_cacheless, run_paged


@pytest.fixture
def int16_attention(kernels):
    if not kernels.has_arithmetic(INT16_PAIRS):
        pytest.skip("this build has no attention in integers")
    return CpuAttention(kernels, torch.float16)


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 32), (49, 96), (35, 1600)])
def test_bfloat16_products_round_the_activations_and_nothing_else(bfloat16_kernels, make_ops, outputs, inputs):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).bfloat16()
    matrix = make_ops(bfloat16_kernels, torch.bfloat16).dense(weight)
    assert torch.equal(matrix.rows(torch.arange(outputs).int()), weight.float())

    x, bias = torch.randn(110, inputs + 3)[:, 3:], torch.randn(outputs)
    x[20, 5] = torch.nan
    whole = matrix.linear(x, bias)
    assert_close(whole, x.bfloat16().float() @ weight.float().T + bias, atol=3e-5, rtol=1e-5, equal_nan=True)
    for rows in (1, 2, 5, 13, 17, 33):
        assert torch.equal(matrix.linear(x[-rows:], bias), whole[-rows:])


def check_paged(attention, spec, tolerance):
    sequences = [random_qkv(length, spec) for length in LENGTHS]
    whole = run_paged(attention, CpuCache, spec, sequences, 100, 16, torch.float16)
    assert_close(whole, run_paged(PORTABLE, PortableCache, spec, sequences, 100), atol=tolerance, rtol=0)
    for chunk in (1, 7):
        assert_close(run_paged(attention, CpuCache, spec, sequences, chunk, 32, torch.float16), whole, atol=0, rtol=0)

    sequences[3][2][5] = torch.nan
    results = run_paged(attention, CpuCache, spec, sequences, 9, 16, torch.float16)
    assert [bool(each.isfinite().all()) for each in results] == [True, True, True, False, True]
    assert results[3][5].isnan().all()


@pytest.mark.parametrize("spec", SPECS[:5])
def test_bfloat16_attention(bfloat16_kernels, spec):
    check_paged(CpuAttention(bfloat16_kernels, torch.bfloat16), spec, 3e-2)


@pytest.mark.parametrize("spec", SPECS[:5])
def test_int16_attention(int16_attention, spec):
    check_paged(int16_attention, spec, 5e-3)


@pytest.mark.parametrize("size", [0, 1e-12, 1, 1e12])
@pytest.mark.parametrize("alike", [False, True], ids=["random", "the largest sums"])
def test_int16_attention_holds_at_any_scale(int16_attention, size, alike):
    query, key, value = random_qkv(70, SPECS[0])
    if alike:
        query, key, value = (torch.full_like(each, 1.999) for each in (query, key, value))
    sequences = [(query / (size or 1), key * size, value * size)]
    found, expected = (run_cacheless(each, SPECS[0], sequences) for each in (int16_attention, PORTABLE))
    assert_close(found, expected, atol=5e-3 * size, rtol=0)


def test_a_build_passes_its_start_up_trial(make_kernels):
    plainest = Kernels(open_library(library_path(instruction_sets()[-1])), 1)
    for found, expected in zip(*map(_trials.every_kernel, (make_kernels(1), plainest)), strict=True):
        assert _trials._is_close(found(), expected())


def test_bfloat16_passes_its_start_up_trial(bfloat16_kernels):
    trials = [
        _trials.products_and_attention(bfloat16_kernels, each) for each in (bfloat16_kernels.arithmetic, "float32")
    ]
    for found, expected in zip(*trials, strict=True):
        assert _trials._is_close(found(), expected())
        assert not torch.equal(found(), expected())
