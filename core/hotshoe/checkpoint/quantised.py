"""Checking what a weight format decodes, and making one `Matrix` out of a fused layer's parts."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hotshoe.plugin import EightBitWeight, FourBitWeight, Matrix, Ops, WeightKind

Weight = Tensor | EightBitWeight | FourBitWeight


def kind_of(weight: Weight) -> WeightKind:
    if isinstance(weight, EightBitWeight):
        return "int8" if weight.values.dtype == torch.int8 else "fp8"
    return "4bit" if isinstance(weight, FourBitWeight) else "dense"


def check_decoded(weight: EightBitWeight | FourBitWeight, shape: tuple[int, int]) -> None:
    """Raise ValueError unless the weight is as its class describes. Kernels index by these shapes unchecked."""
    outputs, inputs = shape
    if isinstance(weight, EightBitWeight):
        _expect("values", weight.values, shape, torch.int8, torch.float8_e4m3fn)
        _expect("scales", weight.scales, (-(-outputs // weight.block[0]), -(-inputs // weight.block[1])), torch.float32)
        if kind_of(weight) == "fp8" and (weight.values.view(torch.uint8) & 0x7F == 0x7F).any():
            raise ValueError("its values hold NaN")
        return
    if inputs % 2 or inputs % weight.group_size:
        raise ValueError(f"{inputs} inputs do not make whole bytes and groups of {weight.group_size}")
    groups = (outputs, inputs // weight.group_size)
    _expect("codes", weight.codes, (outputs, inputs // 2), torch.uint8)
    _expect("scales", weight.scales, groups, torch.float32)
    if weight.zeros is not None and weight.table is None:
        _expect("zeros", weight.zeros, groups, torch.uint8)
    elif weight.table is not None and weight.zeros is None:
        _expect("table", weight.table, (16,), torch.float32)
    else:
        raise ValueError("it needs either zeros or a table")
    if weight.permutation is not None:
        _expect("permutation", weight.permutation, (inputs,), torch.int32)
        if not torch.equal(weight.permutation.sort().values, torch.arange(inputs, dtype=torch.int32)):
            raise ValueError("its permutation does not name each input once")


def to_matrix(parts: Sequence[Weight], ops: Ops) -> Matrix:
    """Parts that share a layout become one product. Others run side by side; none is ever requantised."""
    joined = parts[0] if len(parts) == 1 else _join(parts)
    if joined is None:
        return _SideBySide([to_matrix([part], ops) for part in parts])
    if isinstance(joined, Tensor):
        return ops.dense(joined)
    return ops.eight_bit(joined) if isinstance(joined, EightBitWeight) else ops.four_bit(joined)


class _SideBySide(Matrix):
    def __init__(self, parts: Sequence[Matrix]) -> None:
        self._parts = parts

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        joined = torch.cat([part.linear(x, None) for part in self._parts], dim=-1)
        return joined if bias is None else joined + bias

    def rows(self, ids: Tensor) -> Tensor:
        raise TypeError("a fused layer is no embedding")


def _join(parts: Sequence[Weight]) -> Weight | None:
    if len({kind_of(part) for part in parts}) > 1:
        return None
    if dense := [part for part in parts if isinstance(part, Tensor)]:
        return torch.cat(dense)
    if eight := [part for part in parts if isinstance(part, EightBitWeight)]:
        if len({part.block[1] for part in eight}) > 1:
            return None
        # A seam may fall inside a block, so each row gets its own scales.
        scales = [part.scales.repeat_interleave(part.block[0], 0)[: len(part.values)] for part in eight]
        values = torch.cat([part.values for part in eight])
        return EightBitWeight(values=values, scales=torch.cat(scales), block=(1, eight[0].block[1]))
    first, *_ = four = [part for part in parts if isinstance(part, FourBitWeight)]
    for part in four:
        if (
            part.group_size != first.group_size
            or not _same(part.table, first.table)
            or not _same(part.permutation, first.permutation)
        ):
            return None
    zeros = [part.zeros for part in four if part.zeros is not None]
    codes, scales = [part.codes for part in four], [part.scales for part in four]
    return replace(first, codes=torch.cat(codes), scales=torch.cat(scales), zeros=torch.cat(zeros) if zeros else None)


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other if one is None or other is None else torch.equal(one, other)


def _expect(name: str, tensor: Tensor, shape: tuple[int, ...], *dtypes: torch.dtype) -> None:
    if tensor.shape != shape or tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise ValueError(f"its {name} are {tensor.dtype} {list(tensor.shape)}, not {wanted} {list(shape)}")
    if tensor.dtype == torch.float32 and not tensor.isfinite().all():
        raise ValueError(f"its {name} hold NaN or infinite values")
