"""Calls into the compiled kernels. The numbers and the order of arguments follow csrc/calls.h."""

import array
import ctypes
import struct
import weakref
from collections.abc import Callable, Sequence
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CALL_WORDS = 32
STORAGE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
ACTIVATION_CODES = {"silu": 0, "gelu": 1, "gelu_tanh": 2, "relu": 3, "tanh": 4, "sigmoid": 5, "relu2": 6}

Argument = Tensor | int | float | None


class Kernel(IntEnum):
    """The number by which the library knows each kernel."""

    PACK = 0
    LINEAR = 1
    LOOKUP = 2
    ADD = 3
    NORM = 4
    ROTARY_ANGLES = 5
    ROTARY = 6
    ACTIVATION = 7
    ATTENTION = 8
    LOG_SOFTMAX = 9
    SAMPLE = 10
    EXPERTS = 11
    ROUTE = 12
    HEAD_LINEAR = 13
    CAUSAL_CONV = 14
    DELTA_RULE = 15
    SELECTIVE_SCAN = 16
    GATED_NORM = 17
    CONCAT = 18
    QUANTIZE = 19
    ADD_LORA = 20


class Kernels:
    """One engine's handle on the library."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self.threads = threads
        self.panel_columns: int = library.hotshoe_panel_columns()
        self.has_arithmetic: Callable[[int], int] = library.hotshoe_has_arithmetic
        self.arithmetic = "float32"
        """Or the name of the instructions to use where a `Precision` has bfloat16 products."""
        self.listener: Callable[[Sequence[Argument]], None] | None = None
        self.replace_threads: Callable[[], None] = library.hotshoe_replace_threads
        self._run = library.hotshoe_run
        self._context = library.hotshoe_open(threads)
        if not self._context:
            raise MemoryError("could not create the CPU kernels' context")
        # At exit a daemon thread may still be inside a kernel.
        weakref.finalize(self, library.hotshoe_close, self._context).atexit = False

    def call(self, kernel: Kernel, *arguments: Argument) -> None:
        """Run one kernel now. A tensor stands for its address, None for a null pointer."""
        padding = [0] * (CALL_WORDS - 1 - len(arguments))
        if self.listener:
            self.listener((kernel, *arguments, *padding))
        words = array.array(
            "q", [kernel, *[each if type(each) is int else to_word(each) for each in arguments], *padding]
        )
        self.run(words.buffer_info()[0], 1)

    def run(self, address: int, calls: int, wanted: int | None = None) -> None:
        """Run an array of encoded calls."""
        if message := self._run(self._context, address, calls, wanted):
            raise RuntimeError(f"a CPU kernel failed: {message.decode()}")

    def run_for_rows(self, address: int, calls: int, result: Tensor, rows: NDArray[np.int32]) -> None:
        """As `run`, where nothing that the calls write is read afterwards but these rows of `result`."""
        rows = np.unique(rows).astype(np.int32)
        wanted = array.array("q", [result.data_ptr(), result.stride(0), len(result), rows.ctypes.data, len(rows)])
        self.run(address, calls, wanted.buffer_info()[0])


def to_word(argument: Argument) -> int:
    if isinstance(argument, int):
        return argument
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<d", argument), "little", signed=True)
    return 0 if argument is None else argument.data_ptr()


def rows(tensor: Tensor, *shape: int) -> tuple[Tensor, int]:
    """Pass a float32 tensor of this shape as a pointer and a row stride, copying it only if its rows have gaps."""
    check(tensor, torch.float32, shape)
    if tensor.stride(-1) != 1 or (tensor.ndim == 3 and tensor.stride(1) != shape[2]):
        tensor = tensor.contiguous()
    return tensor, tensor.stride(0)


def vector(tensor: Tensor, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Pass `size` adjacent values."""
    check(tensor, dtype, (size,))
    return tensor.contiguous()


def output(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def check(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    # The kernels trust their pointers, so this is all that stands between a model's mistake and a crash.
    if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_cpu:
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"a CPU kernel expected {dtype} {list(shape)} but was given {found}")
