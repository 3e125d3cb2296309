"""The recurrent kernels against the portable ops, and their promise of the same bits however a sequence is cut."""

import pytest
import torch
from torch.testing import assert_close

TOKENS = 41


def strided(*shape):
    return torch.randn(TOKENS, shape[0] + 3, *shape[1:])[:, 3:]


def case(op, key_size, value_size):
    """Return the arguments with a row for each token, the weights, and the shape of a state."""
    if op == "causal_conv":
        channels = 16 * value_size + 1
        return [strided(channels)], [torch.randn(4, channels), torch.randn(channels), "silu"], (3, channels)
    rows = [strided(2, key_size), strided(2, key_size), strided(4, value_size), strided(4)]
    weights = [torch.randn(4), torch.logspace(-2, 1, 4)]
    if op == "gated_delta_rule":
        return [*rows, strided(4)], weights, (4, key_size, value_size)
    return rows, [(0.1, 2.0), *weights, torch.randn(4)], (4, key_size, value_size)


def in_chunks(op, rows, weights, shape, lengths):
    states = torch.full((2, *shape), torch.nan)
    results, start = [], 0
    for length in lengths:
        routes = torch.tensor([(start > 0, row, row == length - 1) for row in range(length)], dtype=torch.int32)
        results.append(op(*(each[start : start + length] for each in rows), *weights, states, routes))
        start += length
    return torch.cat(results)


@pytest.mark.parametrize("op", ["causal_conv", "gated_delta_rule", "selective_scan"])
@pytest.mark.parametrize(("key_size", "value_size"), [(1, 1), (7, 21), (16, 64)])
def test_any_chunks_and_threads_give_the_same_bits(make_kernels, make_ops, portable, op, key_size, value_size):
    arguments = case(op, key_size, value_size)
    alone, together = (getattr(make_ops(make_kernels(threads)), op) for threads in (1, 3))
    whole = in_chunks(alone, *arguments, [TOKENS])
    assert_close(whole, in_chunks(getattr(portable, op), *arguments, [TOKENS]), atol=1e-4, rtol=1e-4)
    assert torch.equal(in_chunks(together, *arguments, [1, 2, 1, 30, 1, 6]), whole)


@pytest.mark.parametrize(
    ("route", "words"), [((2, 0, 0), "outside"), ((0, 0, -1), "outside"), ((0, 1, 0), "consecutive")]
)
def test_bad_routes_are_refused(ops, route, words):
    routes = torch.tensor([route], dtype=torch.int32)
    with pytest.raises(RuntimeError, match=words):
        ops.causal_conv(torch.ones(1, 4), torch.ones(2, 4), None, None, torch.zeros(2, 1, 4), routes)


@pytest.mark.parametrize("gate_first", [False, True])
def test_gated_norm(ops, portable, gate_first):
    arguments = (strided(39), strided(39), torch.randn(39), 0.01, 13, gate_first)
    assert_close(ops.gated_rms_norm(*arguments), portable.gated_rms_norm(*arguments))
