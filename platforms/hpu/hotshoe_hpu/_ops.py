"""The ops that Gaudi has fused kernels for. Its compiler does well enough with the portable rest."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hotshoe.plugin import EightBitWeight, ExpertsSpec, FourBitWeight, Matrix, Precision, StackedExperts
from hotshoe.portable import PortableOps
from hotshoe_hpu._bridge import FusedRMSNorm, RotaryPosEmbeddingMode, apply_rotary_pos_emb
from hotshoe_hpu._matrices import FP8, Fp8Matrix, FusedExperts, Int4Matrix, WidenedMatrix

_FP8_LARGEST = 448.0
_GAUDI2_FP8_LARGEST = 240.0  # it has the same type, but reads the top exponent as infinity and NaN


class HpuOps(PortableOps):
    def __init__(self, device: torch.device, precision: Precision, chip: str) -> None:
        super().__init__(device, precision)
        self._chip = chip

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        normed: Tensor = FusedRMSNorm.apply(x[None], weight, eps)
        return normed[0]

    def rotary(self, x: Tensor, angles: Tensor) -> Tensor:
        # In x's type, since one float32 argument would make the whole call float32.
        cos, sin = (half.repeat(1, 1, 2) for half in angles.to(x.dtype)[:, None].chunk(2, dim=-1))
        size = cos.shape[-1]
        rotated: Tensor = apply_rotary_pos_emb(x[..., :size], cos, sin, None, 0, RotaryPosEmbeddingMode.BLOCKWISE)
        return rotated if size == x.shape[-1] else torch.cat((rotated, x[..., size:]), dim=-1)

    def eight_bit(self, weight: EightBitWeight) -> Matrix:
        if weight.values.dtype != FP8:
            return WidenedMatrix(weight, self.device, self.precision.activations)
        largest = _GAUDI2_FP8_LARGEST if self._chip == "GAUDI2" else _FP8_LARGEST
        if largest < _FP8_LARGEST:
            weight = replace(weight, values=(weight.values.float() / 2).to(FP8), scales=weight.scales * 2)
        has_row_scales = weight.block[0] == 1 and weight.scales.shape[1] == 1
        if has_row_scales and self.precision.activations != torch.float32:
            return Fp8Matrix(weight, self.device, self.precision.activations, largest)
        return WidenedMatrix(weight, self.device, self.precision.activations)

    def four_bit(self, weight: FourBitWeight) -> Matrix:
        if Int4Matrix.takes(weight, self.precision.activations):
            return Int4Matrix(weight, self.device)
        return WidenedMatrix(weight, self.device, self.precision.activations)

    def routed_experts(self, spec: ExpertsSpec, weights: StackedExperts) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        if self._chip != "GAUDI" and FusedExperts.takes(spec, weights):
            return FusedExperts(spec, weights, self.device, self.precision.activations)
        return super().routed_experts(spec, weights)
