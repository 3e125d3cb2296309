"""Quantised weights. Few tokens stream them through a kernel, and many go to the vendor's library."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hotshoe.plugin import EightBitWeight, FourBitWeight, PackedWeight
from hotshoe.portable import PortableMatrix
from hotshoe_triton._launch import fp8_kind, launch, launch_over_rows, packed_rows
from hotshoe_triton.chip import FEW_ROWS, FP8_DEPTH, Chip, Tiling
from hotshoe_triton.kernels import elementwise
from hotshoe_triton.kernels.matmul import matmul, widen

MOST_FUSED_TOKENS = 512
"""Past this, BLAS should gain more than writing and reading the widened weights costs."""
WIDENED_BYTES = 256 << 20

_WIDENED_TILE = (16, 128)
_PACKED_RUN = 32


def holds_fp8(weight: object) -> bool:
    return isinstance(weight, EightBitWeight) and weight.values.dtype != torch.int8


class KernelMatrix(PortableMatrix):
    """A weight on the card, as the kernels of `kernels.matmul` read it."""

    def __init__(
        self,
        weight: Tensor | EightBitWeight | FourBitWeight | PackedWeight,
        device: torch.device,
        activations: torch.dtype,
        chip: Chip,
        *,
        fp8_products: bool = True,
        scaled_mm: bool = False,
    ) -> None:
        is_fp8 = holds_fp8(weight)
        if is_fp8 and chip.fp8 == torch.float8_e4m3fnuz:
            assert isinstance(weight, EightBitWeight)
            weight = _as_fnuz(weight)
        super().__init__(weight, device, activations)
        self._chip = chip
        self._permutation = None
        self.tensors: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, tuple[Any, ...] | None]
        """The codes, scales, zeros, table and packing."""
        held = self.weight
        if isinstance(held, EightBitWeight):
            self._kind = fp8_kind(chip.fp8) if is_fp8 else "int8"
            self.tensors = (held.values.view(torch.uint8), held.scales, None, None, None)
            self._inputs, self._block = held.values.shape[1], held.block
        elif isinstance(held, FourBitWeight):
            self._kind = "4bit"
            self.tensors = (held.codes, held.scales, held.zeros, held.table, None)
            self._inputs, self._block = 2 * held.codes.shape[1], (1, held.group_size)
            self._permutation = held.permutation
        elif isinstance(held, PackedWeight):
            self._kind = "packed"
            packing = (held.zero, held.group_scales, held.offsets, held.group_offsets)
            self.tensors = (held.codes, held.scales, None, held.table, packing)
            self._inputs, self._block = 8 * held.codes.shape[1] // held.bits, (1, held.block_size)
        else:
            self._kind = "dense"
            self.tensors = (held, None, None, None, None)
            self._inputs, self._block = held.shape[1], (1, held.shape[1])
        self._bytes_per_weight = self.tensors[0][0].nbytes / self._inputs
        fits_fp8_units = is_fp8 and chip.fp8 is not None and self._run(FP8_DEPTH) == FP8_DEPTH
        self.takes_fp8 = fp8_products and fits_fp8_units and activations != torch.float32
        """Whether it multiplies more than a few tokens on the fp8 matrix units, which rounds them to fp8."""
        self._scales_by_output = self._scales_for_scaled_mm() if scaled_mm and self.takes_fp8 else None

    def tiling(self, tokens: int, dtype: torch.dtype) -> Tiling:
        return self._chip.matmul_tiling(tokens, dtype, self._bytes_per_weight, packed=self._kind == "packed")

    def constants(self, depth: int) -> dict[str, Any]:
        height, width = self._block
        return dict(
            KIND=self._kind,
            BITS=self.weight.bits if isinstance(self.weight, PackedWeight) else None,
            INPUTS=self._inputs,
            SCALE_HEIGHT=height,
            SCALE_WIDTH=width,
            RUN=self._run(depth),
        )

    def as_fp8(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Round activations for the fp8 units, with a scale for each token."""
        codes, scales = x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(len(x), dtype=torch.float32)
        unit = 2.0 if self._kind == "e4m3fnuz" else 1.0
        arguments = (codes, scales, x, x.stride(0), unit)
        launch_over_rows(elementwise.quantise, self._chip, (len(x), x.shape[1]), *arguments, whole_rows=True)
        return codes, scales

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._permutation is not None:
            x = x.index_select(1, self._permutation)
        x, tokens, outputs = packed_rows(x), len(x), len(self.tensors[0])
        in_fp8 = self.takes_fp8 and tokens > FEW_ROWS
        if not in_fp8 and tokens > MOST_FUSED_TOKENS:
            return self._through_blas(x, bias)
        if self._scales_by_output is not None and tokens > MOST_FUSED_TOKENS:
            return self._through_scaled_mm(x, self._scales_by_output, bias)
        source, source_scales = self.as_fp8(x) if in_fp8 else (x, None)
        tiling = self.tiling(tokens, source.dtype)
        tiles = (-(-tokens // tiling.rows), -(-outputs // tiling.columns))
        splits = self._chip.matmul_splits(math.prod(tiles), self._inputs // tiling.depth)
        result = x.new_empty((tokens, splits * outputs), dtype=x.dtype if splits == 1 else torch.float32)
        launch(
            matmul,
            (*tiles, splits),
            *(result, source, source_scales, *self.tensors, bias),
            *(source.stride(0), outputs, tokens),
            **self.constants(tiling.depth),
            **tiling.constants(),
        )
        return result if splits == 1 else sum_parts(result, splits, x.dtype, self._chip)

    def _through_blas(self, x: Tensor, bias: Tensor | None) -> Tensor:
        outputs = len(self.tensors[0])
        height = max(1, WIDENED_BYTES // (self._inputs * x.element_size()))
        columns, depth = _WIDENED_TILE
        band = x.new_empty((min(height, outputs), self._inputs))
        products = []
        for first in range(0, outputs, height):
            count = min(height, outputs - first)
            grid = (-(-count // columns), -(-self._inputs // depth))
            launch(
                widen, grid, band, *self.tensors, first, count, **self.constants(depth), COLUMNS=columns, DEPTH=depth
            )
            products.append(functional.linear(x, band[:count], None if bias is None else bias[first : first + count]))
        return products[0] if len(products) == 1 else torch.cat(products, dim=1)

    def _scales_for_scaled_mm(self) -> Tensor | None:
        """Return [1, outputs], if this is a product that torch has on every card with fp8 units."""
        assert isinstance(self.weight, EightBitWeight)
        outputs, inputs = self.weight.values.shape
        height, width = self._block
        if self.activations != torch.bfloat16 or width < inputs or outputs % 16 or inputs % 16:
            return None
        return self.weight.scales.expand(-1, height).contiguous().view(1, -1)[:, :outputs]

    def _through_scaled_mm(self, x: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        assert isinstance(self.weight, EightBitWeight)
        values, by_row = self.weight.values, functional.ScalingType.RowWise
        codes, token_scales = self.as_fp8(x)
        source = codes.view(values.dtype)
        return functional.scaled_mm(source, values.T, token_scales[:, None], by_row, scales, by_row, bias=bias)

    def _run(self, depth: int) -> int:
        if isinstance(self.weight, PackedWeight):
            return min(self.weight.group_size, _PACKED_RUN)
        width = self._block[1]
        return math.gcd(width, depth) if width < self._inputs else depth


def sum_parts(parts: Tensor, count: int, dtype: torch.dtype, chip: Chip) -> Tensor:
    """Add up the `count` equal parts of each row. Unlike atomic additions, that gives the same bits every time."""
    shape = (len(parts), parts.shape[1] // count)
    result = parts.new_empty(shape, dtype=dtype)
    launch_over_rows(elementwise.sum_parts, chip, shape, result, parts, count)
    return result


def _as_fnuz(weight: EightBitWeight) -> EightBitWeight:
    """The same bits mean half as much in fnuz. Its only NaN is 0x80, which in e4m3fn is minus zero."""
    codes = weight.values.view(torch.uint8)
    codes = codes.masked_fill(codes == 0x80, 0).masked_fill(codes & 0x7F == 0x7F, 0x80)
    return replace(weight, values=codes.view(torch.float8_e4m3fnuz), scales=weight.scales * 2)
