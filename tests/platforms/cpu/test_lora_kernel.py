"""The LoRA kernel, on every instruction set that this processor has."""

import pytest
import torch
from torch.testing import assert_close

from hotshoe.conformance._lora_checks import _random_adapters


@pytest.mark.parametrize(("rank", "inputs", "outputs"), [(16, 64, (64, 32, 32)), (5, 37, (3, 1061)), (1, 2, (17,))])
def test_rows_match_the_portable_op_and_do_not_depend_on_each_other(ops, portable, rank, inputs, outputs):
    stacks = (*_random_adapters(3, rank, inputs, outputs, torch.float32), outputs)
    x = torch.randn(50, inputs + 3)[:, 3:]
    y = torch.randn(50, sum(outputs))
    slots = torch.randint(-1, 3, (50,), dtype=torch.int32)
    together = ops.add_lora(y.clone(), x, slots, *stacks)
    assert_close(together, portable.add_lora(y, x, slots, *stacks), atol=1e-4, rtol=0)
    for rows in (slice(0, 1), slice(1, 4), slice(4, 15)):
        assert torch.equal(ops.add_lora(y[rows].clone(), x[rows], slots[rows], *stacks), together[rows])
