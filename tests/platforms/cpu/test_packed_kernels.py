"""The kernels for packed weights, on every instruction set that this processor has."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from hotshoe.conformance._packed_weights import PACKED_LAYOUTS, PackedLayout, random_packed
from hotshoe.portable import PortableMatrix, dequantize
from hotshoe_cpu._matrices import PackedMatrix

each_layout = pytest.mark.parametrize("layout", PACKED_LAYOUTS.values(), ids=PACKED_LAYOUTS)


def rounded(x, block_size):
    blocks = x.unflatten(1, (-1, block_size))
    peaks = blocks.abs().amax(-1, keepdim=True)
    return ((blocks * (torch.tensor(127.0) / peaks)).round().double() * (peaks / 127)).flatten(1)


@each_layout
def test_without_integer_products_it_gives_the_bits_of_the_matrix_that_it_stands_for(ops, layout):
    weight = random_packed(layout, (37, 960), block_size=96)
    packed, dense = ops.packed(weight), ops.dense(dequantize(weight))
    assert isinstance(packed, PackedMatrix)
    ids = torch.tensor([36, 0, 17], dtype=torch.int32)
    assert torch.equal(packed.rows(ids), dequantize(weight)[ids])
    x, bias = torch.randn(3, 960), torch.randn(37)
    assert torch.equal(packed.linear(x, bias), dense.linear(x, bias))


@each_layout
@pytest.mark.parametrize(("outputs", "inputs", "block_size", "rows"), [(37, 1280, 256, 11), (3, 96, 96, 135)])
def test_integer_products_round_only_the_activations_and_ignore_the_batch(
    ops, layout, outputs, inputs, block_size, rows
):
    weight = replace(random_packed(layout, (outputs, inputs), block_size), integer_products=True)
    matrix, x, bias = ops.packed(weight), torch.randn(rows, inputs + 5)[:, 5:], torch.randn(outputs)
    together = matrix.linear(x, bias)
    expected = rounded(x, weight.block_size) @ dequantize(weight).double().T + bias
    assert_close(together, expected.float(), atol=2e-5, rtol=2e-5)
    for count in (1, 2, 5):
        assert torch.equal(matrix.linear(x[-count:], bias), together[-count:])


@each_layout
def test_the_largest_sums_do_not_overflow(ops, layout):
    weight = replace(random_packed(layout, (2, 256), 256), integer_products=True)
    weight.codes[0] = 0
    weight.codes[1] = 255
    if weight.table is not None:
        weight.table.copy_(weight.table.sort().values)
    if weight.group_scales is not None:
        weight.group_scales[:] = -128
    x = torch.tensor([[1.0], [-1.0]]).expand(2, 256).contiguous()
    assert_close(ops.packed(weight).linear(x, None), x @ dequantize(weight).T, atol=1e-4, rtol=1e-4)


def test_a_row_that_is_not_finite_stays_visible_and_harms_no_other(ops):
    weight = replace(random_packed(PACKED_LAYOUTS["6 bits on two levels"], (5, 512), 256), integer_products=True)
    matrix, x = ops.packed(weight), torch.randn(4, 512)
    x[0, 300], x[1, 7], x[2] = torch.nan, torch.inf, 0
    result = matrix.linear(x, None)
    assert not result[:2].isfinite().any()
    assert not result[2].any()
    assert torch.equal(result[3:], matrix.linear(x[3:], None))


def test_a_layout_with_no_kernel_gets_the_portable_matrix(ops):
    assert isinstance(ops.packed(random_packed(PackedLayout(6, zero=1), (4, 64))), PortableMatrix)
