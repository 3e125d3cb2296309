"""Each kernel against the portable op, on every instruction set that this processor has."""

from typing import get_args

import pytest
import torch
from torch.testing import assert_close

from hotshoe.plugin import ActivationKind

WEIGHT_TYPES = [torch.float32, torch.float16, torch.bfloat16]
SHAPES = [(1, 1), (2, 7), (3, 33), (5, 64), (70, 577)]


def strided(rows, size):
    """Rows that are neither adjacent nor aligned."""
    return torch.randn(rows, size + 3)[:, 3:]


def assert_same_for_a_row_alone(op, *tensors):
    whole = op(*tensors)
    for row in {0, len(whole) // 2, len(whole) - 1}:
        assert torch.equal(op(*(tensor[row : row + 1] for tensor in tensors))[0], whole[row])


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (7, 5), (32, 16), (33, 17), (290, 100), (70, 1601)])
def test_linear(ops, portable, dtype, outputs, inputs):
    weight, bias = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(outputs)
    packed, plain = ops.dense(weight), portable.dense(weight)
    x = strided(200, inputs)
    whole = packed.linear(x, bias)
    assert_close(whole, plain.linear(x, bias), atol=2e-5, rtol=1e-5)
    assert_close(packed.linear(x[:5], None), plain.linear(x[:5], None), atol=2e-5, rtol=1e-5)
    for rows in [*range(14), 25, 97]:
        assert torch.equal(packed.linear(x[:rows], bias), whole[:rows])


def test_linear_gives_the_same_bits_on_any_number_of_threads(make_kernels, make_ops):
    weight, x = torch.randn(500, 300).bfloat16(), torch.randn(40, 300)
    first, *others = (make_ops(make_kernels(threads)).dense(weight).linear(x, None) for threads in (1, 2, 5))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
def test_embedding_rows(ops, dtype):
    weight, ids = torch.randn(75, 19).to(dtype), torch.randperm(75).int()
    assert torch.equal(ops.dense(weight).rows(ids), weight[ids].float())


def test_every_float16_is_widened_exactly(ops):
    weight = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(256, 256)
    assert_close(ops.dense(weight).rows(torch.arange(256).int()), weight.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("bad", [-1, 75])
def test_an_id_outside_the_table_is_an_error(ops, bad):
    with pytest.raises(RuntimeError, match="outside its embedding table"):
        ops.dense(torch.randn(75, 19)).rows(torch.tensor([0, bad]).int())


@pytest.mark.parametrize("x", [torch.ones(2, 9), torch.ones(2, 8).half(), torch.ones(2, 8, 1)])
def test_a_tensor_of_the_wrong_kind_never_reaches_a_kernel(ops, x):
    with pytest.raises(ValueError, match=r"expected torch.float32 \[2, 8\]"):
        ops.dense(torch.ones(4, 8)).linear(x, None)


@pytest.mark.parametrize(("rows", "size"), SHAPES)
def test_norms_and_add(ops, portable, rows, size):
    x, residual, weight, bias = strided(rows, size) + 2, strided(rows, size), torch.randn(size), torch.randn(size)
    for name, arguments in {
        "add": (x, residual),
        "rms_norm": (x, weight, 1e-2),
        "add_rms_norm": (x, residual, weight, 1e-2),
        "layer_norm": (x, weight, bias, 1e-2),
        "add_layer_norm": (x, residual, weight, bias, 1e-2),
    }.items():
        assert_close(getattr(ops, name)(*arguments), getattr(portable, name)(*arguments), atol=1e-5, rtol=1e-5)
    assert_same_for_a_row_alone(lambda a, b: ops.add_layer_norm(a, b, weight, bias, 1e-5)[0], x, residual)


def test_a_transposed_input_is_read_correctly(ops):
    x = torch.randn(9, 5).T
    assert torch.equal(ops.add(x, x), x + x)


@pytest.mark.parametrize("kind", get_args(ActivationKind))
def test_activations(ops, portable, kind):
    for rows, size in SHAPES:
        x = strided(rows, 2 * size) * 4
        assert_close(ops.activation(x, kind), portable.activation(x, kind), atol=2e-6, rtol=2e-6)
        assert_close(ops.gated_activation(x, kind), portable.gated_activation(x, kind), atol=2e-5, rtol=2e-6)
    extremes = torch.tensor([[0, 1e-20, -1e-6, 0.17, 0.18, 87, -87, 89, -89, 1e4, -1e4, 1e12, -1e12, torch.nan]])
    assert_close(
        ops.activation(extremes, kind), portable.activation(extremes, kind), atol=1e-6, rtol=2e-6, equal_nan=True
    )
    # A value in a vector's tail gets the same bits as in its body.
    assert len(ops.activation(torch.full((1, 37), 0.731), kind).unique()) == 1


@pytest.mark.parametrize(("heads", "size", "pairs"), [(1, 2, 1), (3, 64, 32), (5, 22, 11), (2, 80, 10), (4, 7, 3)])
def test_rotary(ops, portable, heads, size, pairs):
    positions, frequencies = torch.tensor([0, 1, 77, 8191, 131071]).int(), torch.rand(pairs)
    angles = ops.rotary_angles(positions, frequencies, 1.2)
    assert_close(angles, portable.rotary_angles(positions, frequencies, 1.2), atol=1e-6, rtol=0)
    x = torch.randn(5, heads + 2, size)[:, 2:]
    assert_close(ops.rotary(x, angles), portable.rotary(x, angles), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(("rows", "size"), [*SHAPES, (3, 50257)])
def test_log_softmax_and_argmax(ops, portable, rows, size):
    logits = strided(rows, size) * 10 - 100
    assert_close(ops.log_softmax(logits), portable.log_softmax(logits), atol=1e-5, rtol=1e-6)
    assert_same_for_a_row_alone(ops.log_softmax, logits)
    tied = (logits / 8).round()
    assert torch.equal(ops.argmax(tied), portable.argmax(tied))


@pytest.mark.parametrize("size", [1, 7, 33, 1500])
def test_sample(ops, portable, size):
    rows = 300

    def pick(*values):
        return torch.tensor(values)[torch.randint(len(values), (rows,))]

    logits = strided(rows, size) * 3
    logits[::3, 1::2] = -torch.inf
    settings = (
        pick(0, 1e-5, 0.7, 2),
        pick(0, 0.05, 1),
        pick(1, 5, size).clamp(max=size).int(),
        pick(1e-9, 0.5, 0.9, 1),
    )
    uniform = torch.rand(rows).where(torch.arange(rows) > 20, 0)
    assert torch.equal(ops.sample(logits, *settings, uniform), portable.sample(logits, *settings, uniform))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_sampling_from_broken_logits_stays_in_range(ops, portable, bad):
    logits = torch.randn(4, 600)
    logits[:2], logits[2:, 550] = bad, bad
    settings = (torch.tensor([0.0, 1, 0, 1]), torch.zeros(4), torch.full((4,), 9).int(), torch.full((4,), 0.5))
    for table in (ops, portable):
        assert set(table.sample(logits, *settings, torch.full((4,), 1 - 2**-24)).tolist()) <= set(range(600))
