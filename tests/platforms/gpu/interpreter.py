"""Runs kernels in Triton's interpreter.

TRITON_INTERPRET is read when triton is first imported, which torch may have done already, so launches are redirected.
"""

import functools
import warnings
from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_interpreted = functools.cache(interpreter.InterpretedFunction)
_numpy_type_of_number = functools.cache(interpreter._get_np_dtype)
_patched = set()


def run(kernel, *args, **options):
    _patched.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # numpy's, of overflow and NaN, where a card is silent
        _interpreted(kernel.fn).run(*args, **options)


def call(helper, *args, **options):
    function = _interpreted(helper.fn)
    # A call patches the language anew, which is slow, and needed only for the first of Triton's own helpers.
    if helper.fn.__module__.startswith("triton.") and helper.fn.__module__ not in _patched:
        _patched.add(helper.fn.__module__)
        return function(*args, **options)
    return function.rewrite()(*args, **options)


def install(monkeypatch):
    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(JITFunction, "__call__", call)
    _mend_bfloat16(monkeypatch)
    _mend_scalar_masks(monkeypatch)
    _skip_needless_work(monkeypatch)


def _skip_needless_work(monkeypatch):
    """The interpreter works out whether each integer sum overflows, and drops the answer."""
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    # It also builds a table of all types to look one up.
    monkeypatch.setattr(interpreter, "_get_np_dtype", lambda dtype: _numpy_type(dtype.scalar))


def _numpy_type(scalar):
    return np.dtype(np.uint64) if scalar.is_ptr() else _numpy_type_of_number(scalar)


def _mend_scalar_masks(monkeypatch):
    """The interpreter gives a comparison the type of its operands, so a scalar's is no mask once it is broadcast."""
    splat = interpreter.InterpreterBuilder.create_splat

    def keeping_truth(self, target, scalar):
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(self, target, scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_splat", keeping_truth)


def _mend_bfloat16(monkeypatch):
    """The interpreter multiplies bfloat16's bits as integers, and truncates where a card rounds."""
    builder = interpreter.InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot

    def rounding_cast(self, source, target):
        if (source.dtype.scalar, target.scalar) != (tl.float32, tl.bfloat16):
            return cast(self, source, target)
        with torch._C.DisableTorchFunction():
            bits = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(bits, tl.bfloat16)

    def widening_dot(self, a, b, *rest):
        return dot(self, *(cast(self, x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (a, b)), *rest)

    monkeypatch.setattr(builder, "cast_impl", rounding_cast)
    monkeypatch.setattr(builder, "create_dot", widening_dot)
