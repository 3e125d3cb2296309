"""Checking what a weight format decodes, cutting it, and making one `Matrix` out of a fused layer's parts."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hotshoe.checkpoint.layouts import as_slice, joined, layout_within
from hotshoe.checkpoint.packed import join_packed
from hotshoe.layers import ModelContext
from hotshoe.plugin import EightBitWeight, FourBitWeight, Matrix, PackedWeight, WeightKind, WeightLayout, WeightShard
from hotshoe.portable import PortableMatrix

Quantised = EightBitWeight | FourBitWeight
Weight = Tensor | Quantised | PackedWeight

KINDS_OF_EVERY_DEVICE: tuple[WeightKind, ...] = ("dense", "packed")


def kind_of(weight: Weight) -> WeightKind:
    if isinstance(weight, PackedWeight):
        return "packed"
    if isinstance(weight, EightBitWeight):
        return "int8" if weight.values.dtype == torch.int8 else "fp8"
    return "4bit" if isinstance(weight, FourBitWeight) else "dense"


def layout_of(weight: Quantised) -> WeightLayout:
    permuted = weight.permutation is not None
    if isinstance(weight, EightBitWeight):
        outputs, inputs = weight.values.shape
        return WeightLayout(kind=kind_of(weight), shape=(outputs, inputs), block=weight.block, permuted=permuted)
    return WeightLayout(
        kind="4bit",
        shape=(len(weight.codes), 2 * weight.codes.shape[1]),
        block=(1, weight.group_size),
        has_table=weight.table is not None,
        permuted=permuted,
    )


def is_finite(values: Tensor) -> bool:
    if not values.is_floating_point() or not values.numel():
        return True
    if values.dtype == torch.float8_e4m3fn:  # no infinities, and NaN is the highest code of either sign
        return bool(values.view(torch.int8).amax() < 0x7F and values.view(torch.uint8).amax() < 0xFF)
    if values.itemsize == 1:
        values = values.float()
    return all(extreme.isfinite() for extreme in values.aminmax())


def check_decoded(weight: Quantised, shape: tuple[int, int], all_inputs: int) -> None:
    """Raise ValueError unless the weight is as its class describes. Kernels index by these shapes unchecked.

    `all_inputs` is how many the weight had before any cut.
    """
    outputs, inputs = shape
    if weight.permutation is not None:
        _expect("permutation", weight.permutation, (inputs,), torch.int32)
        named = weight.permutation.unique()
        if len(named) != inputs or named[0] < 0 or named[-1] >= all_inputs:
            raise ValueError("its permutation does not name each input once")
    if isinstance(weight, EightBitWeight):
        _expect("values", weight.values, shape, torch.int8, torch.float8_e4m3fn)
        _expect("scales", weight.scales, layout_of(weight).grid, torch.float32)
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


def cut(weight: Quantised, rows: range, columns: range) -> Quantised:
    """Return a shard of a quantised weight."""
    shard = WeightShard(layout=layout_of(weight), rows=rows, columns=columns)
    if layout_within(shard).shape == shard.layout.shape:
        return weight
    scales = shard.per_block(weight.scales)
    permutation = None if weight.permutation is None else weight.permutation[as_slice(columns)]
    if isinstance(weight, EightBitWeight):
        values = weight.values[as_slice(rows), as_slice(columns)].contiguous()
        return replace(weight, values=values, scales=scales, block=shard.block, permutation=permutation)
    return replace(
        weight,
        codes=weight.codes[as_slice(rows), columns.start // 2 : columns.stop // 2].contiguous(),
        scales=scales,
        group_size=shard.block[1],
        zeros=None if weight.zeros is None else shard.per_block(weight.zeros),
        permutation=permutation,
    )


def to_matrix(parts: Sequence[Weight], context: ModelContext, *, inputs_are_cut: bool = False) -> Matrix:
    """Make one `Matrix` on the device out of a layer's parts.

    Parts that share a layout become one product. Others run side by side; none is ever requantised.
    """
    weight = parts[0] if len(parts) == 1 else join(parts)
    if weight is None:
        return _SideBySide([to_matrix([part], context, inputs_are_cut=inputs_are_cut) for part in parts])
    if isinstance(weight, Tensor):
        return context.ops.dense(weight)
    if isinstance(weight, PackedWeight):
        return context.ops.packed(weight) or PortableMatrix(weight, context.device, context.precision.activations)
    if weight.permutation is not None and (inputs_are_cut or isinstance(weight, EightBitWeight)):
        matrix = to_matrix([replace(weight, permutation=None)], context)
        inputs = weight.permutation.to(context.device, copy=True)
        return _PermutedInputs(matrix, inputs, context, are_cut=inputs_are_cut)
    if isinstance(weight, EightBitWeight):
        return context.ops.eight_bit(weight)
    return context.ops.four_bit(weight)


class _SideBySide(Matrix):
    """A fused layer whose parts differ in layout, and so are multiplied one by one."""

    def __init__(self, parts: Sequence[Matrix]) -> None:
        self._parts = parts

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        joined = torch.cat([part.linear(x, None) for part in self._parts], dim=-1)
        return joined if bias is None else joined + bias

    def rows(self, ids: Tensor) -> Tensor:
        raise TypeError("a fused layer is no embedding")


class _PermutedInputs(Matrix):
    """A permuted weight whose device does not pick its inputs: an 8-bit one, or a rank's share of any.

    A share holds whole groups, whose inputs lie on every rank. Holding its own inputs instead would break up every
    group, and take a scale for almost each weight.
    """

    def __init__(self, matrix: Matrix, inputs: Tensor, context: ModelContext, *, are_cut: bool) -> None:
        self._matrix = matrix
        self._inputs = inputs
        self._ranks = context.ranks
        self._are_cut = are_cut

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._are_cut:
            x = self._ranks.gather(x.contiguous())
        return self._matrix.linear(x.index_select(1, self._inputs), bias)

    def rows(self, ids: Tensor) -> Tensor:
        # An embedding is not cut along its features.
        permuted = self._matrix.rows(ids)
        return torch.empty_like(permuted).index_copy_(1, self._inputs.long(), permuted)


def join(parts: Sequence[Weight]) -> Weight | None:
    dense = [part for part in parts if isinstance(part, Tensor)]
    if dense:
        return torch.cat(dense) if len(dense) == len(parts) else None
    packed = [part for part in parts if isinstance(part, PackedWeight)]
    if packed:
        return join_packed(packed) if len(packed) == len(parts) else None
    quantised = [part for part in parts if isinstance(part, Quantised)]
    layout = joined([layout_of(part) for part in quantised])
    if layout is None or len({part.integer_products for part in quantised}) > 1:
        return None
    if not all(_same(part.permutation, quantised[0].permutation) for part in quantised):
        return None
    eight = [part for part in parts if isinstance(part, EightBitWeight)]
    if eight:
        height = layout.block[0]  # lower than a part's own, if a seam falls inside a block
        scales = [part.scales[torch.arange(0, len(part.values), height) // part.block[0]] for part in eight]
        values = torch.cat([part.values for part in eight])
        return replace(eight[0], values=values, scales=torch.cat(scales), block=layout.block)
    four = [part for part in parts if isinstance(part, FourBitWeight)]
    first = four[0]
    if not all(_same(part.table, first.table) for part in four):
        return None
    zeros = [part.zeros for part in four if part.zeros is not None]
    codes = [part.codes for part in four]
    scales = [part.scales for part in four]
    return replace(first, codes=torch.cat(codes), scales=torch.cat(scales), zeros=torch.cat(zeros) if zeros else None)


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None:
        return one is other
    return torch.equal(one, other)


def _expect(name: str, tensor: Tensor, shape: tuple[int, ...], *dtypes: torch.dtype) -> None:
    if tensor.shape != shape or tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise ValueError(f"its {name} are {tensor.dtype} {list(tensor.shape)}, not {wanted} {list(shape)}")
    if not is_finite(tensor):
        raise ValueError(f"its {name} hold NaN or infinite values")
