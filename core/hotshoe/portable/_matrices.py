"""The reference for each kind of weight. Quantised ones stay compressed, and are widened a band at a time."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional

from hotshoe.plugin import EightBitWeight, FourBitWeight, Matrix, PackedWeight

WeightT = TypeVar("WeightT")
_Quantised = EightBitWeight | FourBitWeight | PackedWeight

_WIDENED_AT_ONCE = 1 << 21


class PortableMatrix(Matrix):
    """Holds any kind of weight on the device. A subclass that has a faster `linear` keeps `rows` for free."""

    def __init__(self, weight: Tensor | _Quantised, device: torch.device, activations: torch.dtype):
        self.weight = _copy(weight, device)
        self.activations = activations

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = self.weight
        if isinstance(weight, Tensor) and weight.dtype == x.dtype:
            return functional.linear(x, weight, bias)
        if isinstance(weight, EightBitWeight | FourBitWeight) and weight.permutation is not None:
            x, weight = x.index_select(-1, weight.permutation), replace(weight, permutation=None)
        outputs, height = _outputs(weight), max(1, _WIDENED_AT_ONCE // x.shape[-1])
        bands = [slice(first, min(first + height, outputs)) for first in range(0, outputs, height)]
        products = [
            functional.linear(x, _widened(weight, band).to(x.dtype), None if bias is None else bias[band])
            for band in bands
        ]
        return products[0] if len(products) == 1 else torch.cat(products, dim=-1)

    def rows(self, ids: Tensor) -> Tensor:
        return _widened(self.weight, ids).to(self.activations)


def _outputs(weight: Tensor | _Quantised) -> int:
    if isinstance(weight, Tensor):
        return len(weight)
    return len(weight.values if isinstance(weight, EightBitWeight) else weight.codes)


def _widened(weight: Tensor | _Quantised, rows: slice | Tensor) -> Tensor:
    """Return some of a weight's rows in floating point, and touch no other."""

    def take(tensor: Tensor) -> Tensor:
        return tensor[rows] if isinstance(rows, slice) else functional.embedding(rows, tensor)

    if isinstance(weight, Tensor):
        return take(weight)
    if isinstance(weight, PackedWeight):
        return _unpacked(weight, take)
    if isinstance(weight, FourBitWeight):
        zeros = None if weight.zeros is None else take(weight.zeros)
        return dequantize(replace(weight, codes=take(weight.codes), scales=take(weight.scales), zeros=zeros))
    height, width = weight.block
    if isinstance(rows, slice):
        covering = weight.scales[rows.start // height : -(-rows.stop // height), None]
        scales = covering.expand(-1, height, -1).flatten(0, 1)[rows.start % height :][: rows.stop - rows.start]
    else:
        scales = functional.embedding(rows // height, weight.scales)
    values = take(weight.values.view(torch.uint8)).view(weight.values.dtype)  # few devices can index fp8
    return dequantize(replace(weight, values=values, scales=scales, block=(1, width)))


def dequantize(weight: _Quantised) -> Tensor:
    """Return the float32 matrix that a quantised weight stands for."""
    if isinstance(weight, PackedWeight):
        return _unpacked(weight, lambda tensor: tensor)
    if isinstance(weight, EightBitWeight):
        (outputs, inputs), (height, width) = weight.values.shape, weight.block
        down, across = weight.scales.shape
        scales = weight.scales[:, None, :, None].expand(down, height, across, width).reshape(down * height, -1)
        return _in_order(weight.values.float() * scales[:outputs, :inputs], weight.permutation)

    codes = torch.stack((weight.codes & 15, weight.codes >> 4), dim=-1).view(len(weight.codes), -1, weight.group_size)
    if weight.table is not None:
        levels = weight.table[codes.int()]
    else:
        assert weight.zeros is not None
        levels = codes.float() - weight.zeros.float()[..., None]
    return _in_order((levels * weight.scales[..., None]).flatten(1), weight.permutation)


def _in_order(matrix: Tensor, permutation: Tensor | None) -> Tensor:
    if permutation is None:
        return matrix
    return torch.empty_like(matrix).index_copy_(1, permutation.long(), matrix)


def _unpacked(weight: PackedWeight, take: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the rows that `take` picks, in float32."""

    def plane(packed: Tensor, width: int) -> Tensor:
        return torch.cat([packed >> shift & 2**width - 1 for shift in range(0, 8, width)], dim=-1)

    def per_group(of_blocks: Tensor, of_groups: Tensor | None) -> Tensor:
        values = take(of_blocks).float()[..., None]
        if of_groups is not None:
            values = values * take(of_groups).unflatten(1, (values.shape[1], -1)).float()
        return values.flatten(1)[..., None]

    runs = take(weight.codes).unflatten(1, (-1, 4 * weight.bits))
    low = max(width for width in (2, 4, 8) if width <= weight.bits)
    codes = plane(runs[..., : 4 * low], low)
    if weight.bits > low:
        codes = codes | plane(runs[..., 4 * low :], weight.bits - low) << low
    levels = codes.float() - weight.zero if weight.table is None else weight.table.float()[codes.int()]
    grouped: Tensor = levels.flatten(1).unflatten(1, (-1, weight.group_size))
    matrix = grouped * per_group(weight.scales, weight.group_scales)
    if weight.offsets is not None:
        matrix = matrix + per_group(weight.offsets, weight.group_offsets)
    return matrix.flatten(1)


def _copy(weight: WeightT, device: torch.device) -> WeightT:
    """Always a copy, which lets go of the checkpoint file that the weight may be mapped from."""
    copied: Any = weight
    if isinstance(copied, Tensor):
        copied = copied.contiguous().to(device, copy=True)
    elif isinstance(copied, _Quantised):
        copied = replace(copied, **{field.name: _copy(getattr(copied, field.name), device) for field in fields(copied)})
    return cast(WeightT, copied)
