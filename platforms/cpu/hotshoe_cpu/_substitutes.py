"""Puts kernels in the place of the torch ops whose result for one row depends on the rows around it.

torch computes the end of an array by other code than the rest, and picks a matrix product's algorithm by its height.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from hotshoe.plugin import Batch
from hotshoe_cpu._kernels import ACTIVATION_CODES, Kernel, Kernels, output, rows
from hotshoe_cpu._matrices import PackedMatrix, Packer
from hotshoe_cpu._pages import map_bytes

_aten = torch.ops.aten
_ACTIVATIONS = {_aten.sigmoid.default: "sigmoid", _aten.silu.default: "silu", _aten.gelu.default: "gelu"}


class WithSubstitutes(TorchDispatchMode):
    """A model, to be called in its place. Such ops are mostly the gates and routers in transformers' code."""

    def __init__(self, model: Callable[[Batch], Tensor], kernels: Kernels) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model = model
        self._kernels = kernels
        self._matrices: dict[tuple[Any, ...], PackedMatrix] = {}
        self._has_work = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # as for the recorder

    def __call__(self, batch: Batch) -> Tensor:
        if not self._has_work:  # a mode slows every op, and most models have none to replace
            return self._model(batch)
        self._has_work = False
        with self:
            return self._model(batch)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ACTIVATIONS and _is_matrix_of_floats(args[0]):
            return self._activate(args[0], "gelu_tanh" if kwargs.get("approximate") == "tanh" else _ACTIVATIONS[func])
        if func in (_aten.mm.default, _aten.addmm.default) and not kwargs:
            *bias, x, weight = args
            if _is_matrix_of_floats(x) and weight.untyped_storage().data_ptr() in self._weight_addresses:
                product = self._matrix(weight).linear(x, None)
                return product + bias[0] if bias else product
        return func(*args, **kwargs)

    def _activate(self, x: Tensor, kind: str) -> Tensor:
        self._has_work = True
        size = x.shape[-1]
        count = x.numel() // size
        out = output(*x.shape)
        inputs = rows(x.reshape(count, size), count, size)
        self._kernels.call(Kernel.ACTIVATION, out, *inputs, count, size, ACTIVATION_CODES[kind], False)
        like_torchs = torch.empty_like(x)
        return out if like_torchs.is_contiguous() else like_torchs.copy_(out)

    @cached_property
    def _weight_addresses(self) -> set[int]:
        buffers = self._model.buffers() if isinstance(self._model, nn.Module) else ()
        return {each.untyped_storage().data_ptr() for each in buffers}

    def _matrix(self, weight: Tensor) -> PackedMatrix:
        self._has_work = True
        key = (weight.data_ptr(), weight.shape, weight.stride())
        if key not in self._matrices:
            listener = self._kernels.listener
            self._kernels.listener = None  # packing is no part of the step that is being recorded
            with _disable_current_modes():
                self._matrices[key] = PackedMatrix(self._kernels, Packer(self._kernels, map_bytes).dense(weight.T))
            self._kernels.listener = listener
        return self._matrices[key]


def _is_matrix_of_floats(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.ndim > 1 and x.numel() > 0
