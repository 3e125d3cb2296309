"""Weights rearranged into column panels, in the layouts that csrc/calls.h lists under `Storage`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hotshoe.plugin import EightBitWeight, FourBitWeight, Matrix, PackedWeight
from hotshoe_cpu._kernels import STORAGE_CODES, Kernel, Kernels, check, output, rows, vector
from hotshoe_cpu._library import BFLOAT16_STORAGES
from hotshoe_cpu._packed import packed_format, packed_panels

_INT8, _FLOAT8, _ZEROED_4, _TABLED_4, _INTEGERS_8, _INTEGERS_4, _PACKED, _PACKED_INTEGERS = range(3, 11)
_INTEGER_GROUP = 32


class Panels(NamedTuple):
    """The fields of the C++ `PackedMatrix`."""

    panels: Tensor
    storage: int
    outputs: int
    inputs: int
    scales: Tensor | None = None
    group_size: int = 0
    levels: Tensor | None = None
    permutation: Tensor | None = None


class PackedMatrix(Matrix):
    """A weight in column panels, which the C++ kernels multiply by."""

    def __init__(self, kernels: Kernels, packed: Panels) -> None:
        self._kernels = kernels
        self.packed = packed

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        count = x.shape[0]
        packed = self.packed
        out = output(count, packed.outputs)
        bias = None if bias is None else vector(bias, packed.outputs)
        self._kernels.call(Kernel.LINEAR, out, *rows(x, count, packed.inputs), count, *packed, bias)
        return out

    def rows(self, ids: Tensor) -> Tensor:
        count = ids.shape[0]
        out = output(count, self.packed.inputs)
        self._kernels.call(Kernel.LOOKUP, out, vector(ids, count, torch.int32), count, *self.packed)
        return out


class Packer:
    """Rearranges each kind of weight into `Panels`."""

    def __init__(self, kernels: Kernels, allocate: Callable[[int], Tensor]) -> None:
        self._kernels = kernels
        self._allocate = allocate
        self._lanes = kernels.panel_columns // 2

    def dense(self, weight: Tensor) -> Panels:
        outputs, inputs = weight.shape
        memory = self._whole_panels(outputs, inputs * weight.element_size())
        packed = Panels(memory, STORAGE_CODES[weight.dtype], outputs, inputs)
        self._kernels.call(Kernel.PACK, *packed, weight.contiguous())
        return packed

    def in_pairs(self, weight: Tensor) -> Panels:
        """For bfloat16 products. Two neighbouring inputs move as one float32."""
        outputs, inputs = weight.shape
        pairs = weight.contiguous()
        if pairs.storage_offset() % 2:
            pairs = pairs.clone()
        panels = self.dense(pairs.view(torch.float32)).panels
        return Panels(panels, BFLOAT16_STORAGES[self._kernels.arithmetic], outputs, inputs)

    def eight_bit(self, weight: EightBitWeight) -> Panels:
        outputs, inputs = weight.values.shape
        height, group_size = weight.block
        scales = weight.scales.repeat_interleave(height, 0)[:outputs]
        is_int8 = weight.values.dtype == torch.int8
        if weight.integer_products and is_int8 and _suits_integers(scales, group_size, inputs):
            return self._integer_groups(weight.values.view(torch.uint8), scales, _INTEGERS_8)
        codes = self._halves(weight.values.view(torch.uint8))
        panels = self._keep(codes.permute(0, 3, 1, 2))
        storage = _INT8 if is_int8 else _FLOAT8
        return Panels(panels, storage, outputs, inputs, self._per_group(scales), group_size)

    def four_bit(self, weight: FourBitWeight) -> Panels:
        outputs = len(weight.codes)
        inputs = 2 * weight.codes.shape[1]
        table = weight.table
        if (
            weight.integer_products
            and weight.permutation is None
            and table is not None
            and torch.equal(table.to(torch.int8).float(), table)
            and _suits_integers(weight.scales, weight.group_size, inputs)
        ):
            groups = self._integer_groups(weight.codes, weight.scales, _INTEGERS_4)
            return groups._replace(levels=self._keep(table.to(torch.int8)))
        low, high = self._halves(weight.codes).unbind(1)
        # From two inputs to a byte, to two columns to a byte.
        codes = torch.stack((low & 15 | high << 4, low >> 4 | high & 0xF0), dim=-1).flatten(-2)[:, None]
        if table is None:
            assert weight.zeros is not None
            storage = _ZEROED_4
            levels = self._per_group(weight.zeros)
        else:
            storage = _TABLED_4
            levels = self._keep(table)
        panels = self._keep(codes.permute(0, 3, 1, 2))
        scales = self._per_group(weight.scales)
        permutation = None if weight.permutation is None else self._keep(weight.permutation)
        return Panels(panels, storage, outputs, inputs, scales, weight.group_size, levels, permutation)

    def packed(self, weight: PackedWeight) -> Panels | None:
        described = packed_format(weight)
        if described is None:
            return None
        panels = packed_panels(weight, self._kernels.panel_columns, self._allocate)
        outputs, blocks = weight.scales.shape
        storage = _PACKED_INTEGERS if weight.integer_products else _PACKED
        return Panels(panels, storage, outputs, blocks * weight.block_size, levels=self._keep(described))

    def _halves(self, per_output: Tensor) -> Tensor:
        """Regard [outputs, n] as [panels, 2, lanes, n], with zeros for the last panel's missing columns."""
        missing = -len(per_output) % (2 * self._lanes)
        if missing:
            per_output = functional.pad(per_output, (0, 0, 0, missing))
        return per_output.reshape(-1, 2, self._lanes, per_output.shape[1])

    def _per_group(self, values: Tensor) -> Tensor:
        return self._keep(self._halves(values).permute(0, 3, 1, 2))

    def _integer_groups(self, codes: Tensor, scales: Tensor, storage: int) -> Panels:
        """Lay the weight out as `WeightGroup`s, which have their scales in 16 bits."""
        outputs, groups = scales.shape
        group_bytes = _INTEGER_GROUP if storage == _INTEGERS_8 else _INTEGER_GROUP // 2
        check(codes, torch.uint8, (outputs, groups * group_bytes))
        memory = self._whole_panels(outputs, groups * (group_bytes + 2))
        packed = Panels(memory, storage, outputs, groups * _INTEGER_GROUP)
        self._kernels.call(Kernel.PACK, *packed, codes.contiguous(), scales.float().contiguous())
        return packed

    def _whole_panels(self, outputs: int, bytes_per_output: int) -> Tensor:
        """Allocate room for the outputs, and for the last panel's missing columns."""
        return self._allocate((outputs + -outputs % self._kernels.panel_columns) * bytes_per_output)

    def _keep(self, tensor: Tensor) -> Tensor:
        memory = self._allocate(tensor.numel() * tensor.element_size())
        return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _suits_integers(scales: Tensor, group_size: int, inputs: int) -> bool:
    return group_size == _INTEGER_GROUP and not inputs % group_size and torch.equal(scales.bfloat16().float(), scales)
