"""The reference for each kind of weight. Quantised ones stay compressed, and are widened afresh for each product."""

from dataclasses import fields, replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional

from hotshoe.plugin import EightBitWeight, FourBitWeight, Matrix

WeightT = TypeVar("WeightT")


class PortableMatrix(Matrix):
    """Holds any kind of weight on the device. A subclass that has a faster `linear` keeps `rows` for free."""

    def __init__(self, weight: Tensor | EightBitWeight | FourBitWeight, device: torch.device, activations: torch.dtype):
        self.weight = _copy(weight, device)
        self.activations = activations

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, self._widened().to(x.dtype), bias)

    def rows(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self._widened()).to(self.activations)

    def _widened(self) -> Tensor:
        return self.weight if isinstance(self.weight, Tensor) else dequantize(self.weight)


def dequantize(weight: EightBitWeight | FourBitWeight) -> Tensor:
    """Return the float32 matrix that a quantised weight stands for."""
    if isinstance(weight, EightBitWeight):
        (outputs, inputs), (height, width) = weight.values.shape, weight.block
        down, across = weight.scales.shape
        scales = weight.scales[:, None, :, None].expand(down, height, across, width).reshape(down * height, -1)
        return weight.values.float() * scales[:outputs, :inputs]

    codes = torch.stack((weight.codes & 15, weight.codes >> 4), dim=-1).view(len(weight.codes), -1, weight.group_size)
    if weight.table is not None:
        levels = weight.table[codes.int()]
    else:
        assert weight.zeros is not None
        levels = codes.float() - weight.zeros.float()[..., None]
    matrix = (levels * weight.scales[..., None]).flatten(1)
    if weight.permutation is None:
        return matrix
    return torch.empty_like(matrix).index_copy_(1, weight.permutation.long(), matrix)


def _copy(weight: WeightT, device: torch.device) -> WeightT:
    """Always a copy, which lets go of the checkpoint file that the weight may be mapped from."""
    copied: Any = weight
    if isinstance(copied, Tensor):
        copied = copied.contiguous().to(device, copy=True)
    elif isinstance(copied, EightBitWeight | FourBitWeight):
        copied = replace(copied, **{field.name: _copy(getattr(copied, field.name), device) for field in fields(copied)})
    return cast(WeightT, copied)
