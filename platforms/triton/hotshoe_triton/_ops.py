"""The op table. Dense products stay with the vendor's BLAS, and sampling with torch."""

import torch
from torch import Tensor

from hotshoe.plugin import ActivationKind, EightBitWeight, FourBitWeight, Matrix, Precision
from hotshoe.portable import PortableOps
from hotshoe_triton._launch import launch_over_rows, packed_rows
from hotshoe_triton._matrices import QuantisedMatrix
from hotshoe_triton.chip import Chip
from hotshoe_triton.kernels import elementwise


class TritonOps(PortableOps):
    def __init__(self, device: torch.device, precision: Precision, chip: Chip) -> None:
        super().__init__(device, precision)
        self._chip = chip

    def eight_bit(self, weight: EightBitWeight) -> Matrix:
        return QuantisedMatrix(weight, self.device, self.precision.activations, self._chip)

    def four_bit(self, weight: FourBitWeight) -> Matrix:
        return QuantisedMatrix(weight, self.device, self.precision.activations, self._chip)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(x, None, weight, None, eps)[0]

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        return self._norm(x, residual, weight, None, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._norm(x, None, weight, bias, eps)[0]

    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return self._norm(x, residual, weight, bias, eps)

    def rotary(self, x: Tensor, angles: Tensor) -> Tensor:
        x, (tokens, heads, size) = packed_rows(x), x.shape
        result = x.new_empty(x.shape)
        launch_over_rows(
            elementwise.rotary,
            self._chip,
            (tokens, heads * size),
            *(result, x, angles.contiguous(), x.stride(0)),
            HEAD_SIZE=size,
            HALF=angles.shape[1] // 2,
        )
        return result

    def activation(self, x: Tensor, kind: ActivationKind) -> Tensor:
        return self._activation(x, kind, gated=False)

    def gated_activation(self, x: Tensor, kind: ActivationKind) -> Tensor:
        return self._activation(x, kind, gated=True)

    def _norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        x, (tokens, width) = packed_rows(x), x.shape
        result, total, residual_stride = x.new_empty(x.shape), x, 0
        if residual is not None:
            residual = packed_rows(residual)
            total, residual_stride = x.new_empty(x.shape), residual.stride(0)
        arguments = (result, total, x, residual, weight, bias, x.stride(0), residual_stride, float(eps))
        launch_over_rows(elementwise.norm, self._chip, (tokens, width), *arguments, whole_rows=True)
        return result, total

    def _activation(self, x: Tensor, kind: ActivationKind, *, gated: bool) -> Tensor:
        x, shape = packed_rows(x), (len(x), x.shape[1] // 2 if gated else x.shape[1])
        result = x.new_empty(shape)
        launch_over_rows(elementwise.activation, self._chip, shape, result, x, x.stride(0), KIND=kind, GATED=gated)
        return result
