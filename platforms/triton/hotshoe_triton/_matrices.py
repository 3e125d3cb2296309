"""Quantised weights that are never widened in memory."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from hotshoe.plugin import EightBitWeight, FourBitWeight
from hotshoe.portable import PortableMatrix
from hotshoe_triton._launch import launch, packed_rows
from hotshoe_triton.chip import Chip
from hotshoe_triton.kernels.matmul import matmul

_FP8_KINDS = {None: "e4m3fn bytes", torch.float8_e4m3fn: "e4m3fn", torch.float8_e4m3fnuz: "e4m3fnuz"}


class QuantisedMatrix(PortableMatrix):
    weight: EightBitWeight | FourBitWeight

    def __init__(
        self, weight: EightBitWeight | FourBitWeight, device: torch.device, activations: torch.dtype, chip: Chip
    ) -> None:
        if isinstance(weight, FourBitWeight):
            self._kind = "4bit"
        else:
            self._kind = "int8" if weight.values.dtype == torch.int8 else _FP8_KINDS[chip.fp8]
            if self._kind == "e4m3fnuz":
                weight = _as_fnuz(weight)
        super().__init__(weight, device, activations)
        self._chip = chip

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = self.weight
        if isinstance(weight, EightBitWeight):
            codes, zeros, table, (height, width) = weight.values.view(torch.uint8), None, None, weight.block
        else:
            codes, zeros, table, height, width = weight.codes, weight.zeros, weight.table, 1, weight.group_size
            if weight.permutation is not None:
                x = x.index_select(1, weight.permutation)
        x, (tokens, inputs), outputs = packed_rows(x), x.shape, len(codes)
        result = x.new_empty((tokens, outputs))
        tiling = self._chip.matmul_tiling(tokens, x.dtype)
        launch(
            matmul,
            (-(-tokens // tiling.rows), -(-outputs // tiling.columns)),
            *(result, x, codes, weight.scales, zeros, table, bias),
            *(x.stride(0), tokens, outputs, inputs),
            KIND=self._kind,
            SCALE_HEIGHT=height,
            SCALE_WIDTH=width,
            RUN=math.gcd(width, tiling.depth) if width < inputs else tiling.depth,
            **tiling.constants(),
        )
        return result


def _as_fnuz(weight: EightBitWeight) -> EightBitWeight:
    """The same bits mean half as much in fnuz. Its only NaN is 0x80, which in e4m3fn is minus zero."""
    codes = weight.values.view(torch.uint8)
    codes = codes.masked_fill(codes == 0x80, 0).masked_fill(codes & 0x7F == 0x7F, 0x80)
    return replace(weight, values=codes.view(torch.float8_e4m3fnuz), scales=weight.scales * 2)
