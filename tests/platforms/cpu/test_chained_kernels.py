"""A list of calls may be run a block of rows at a time, and gives what the calls give one by one."""

import numpy as np
import pytest
import torch

from hotshoe_cpu._kernels import Kernel, to_word
from tests.platforms.cpu.emulated import EmulatedKernels

SIZE = 32


def layer(ops, x):
    up, down = ops.dense(torch.randn(4 * SIZE, SIZE)), ops.dense(torch.randn(SIZE, 2 * SIZE))
    normed, residual = ops.add_rms_norm(x, x.flip(0), torch.randn(SIZE), 1e-5)
    inner = ops.gated_activation(up.linear(normed, torch.randn(4 * SIZE)), "silu")
    ops.layer_norm(ops.add(down.linear(inner, None), residual), torch.randn(SIZE), torch.randn(SIZE), 1e-5)


def reads_the_next_row(ops, x):
    with_spare_row = torch.zeros(len(x) + 1, SIZE)
    ops._kernels.call(Kernel.ADD, with_spare_row, x, SIZE, x, SIZE, len(x), SIZE)
    ops.activation(with_spare_row[1:], "relu")


def reads_other_rows(ops, x):
    ops.activation(ops.add(x, x).view(-1, SIZE // 2)[len(x) :], "relu")


def takes_a_row_as_a_bias(ops, x):
    matrix = ops.dense(torch.randn(SIZE, SIZE))
    matrix.linear(x, ops.add(x, x)[-1])


def overwrites_what_other_rows_read(ops, x):
    narrow = x[:, : SIZE // 2].contiguous()
    ops.activation(x, "relu")
    ops._kernels.call(Kernel.ADD, x, narrow, SIZE // 2, narrow, SIZE // 2, len(x), SIZE // 2)
    ops.activation(narrow, "relu")


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("rows", [5, 97, 500])
@pytest.mark.parametrize(
    "model", [layer, reads_the_next_row, reads_other_rows, takes_a_row_as_a_bias, overwrites_what_other_rows_read]
)
def test_together_as_one_by_one(make_kernels, make_ops, threads, rows, model):
    kernels = make_kernels(threads)
    if isinstance(kernels, EmulatedKernels):
        pytest.skip("the emulator takes one call at a time")
    calls, before = [], {}

    def hear(call):
        if call[0] != Kernel.PACK:
            calls.append(call)
        for tensor in filter(torch.is_tensor, call):
            storage = tensor.untyped_storage()
            before.setdefault(storage.data_ptr(), (storage, storage.clone()))

    kernels.listener = hear
    model(make_ops(kernels), torch.randn(rows, SIZE))
    outputs = [call[1] for call in calls]
    expected = [output.clone() for output in outputs]
    for output in outputs:
        storage, original = before[output.untyped_storage().data_ptr()]
        storage.copy_(original)

    words = np.array([[to_word(argument) for argument in call] for call in calls], np.int64)
    kernels.run(words.ctypes.data, len(calls))
    assert all(map(torch.equal, outputs, expected))
