"""The ops that Gaudi has fused kernels for. Its compiler does well enough with the portable rest."""

from dataclasses import replace

import torch
from torch import Tensor

from hotshoe.plugin import EightBitWeight, Matrix, Precision
from hotshoe.portable import PortableMatrix, PortableOps
from hotshoe_hpu._bridge import FusedRMSNorm, RotaryPosEmbeddingMode, apply_rotary_pos_emb

_FP8 = torch.float8_e4m3fn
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
        if weight.values.dtype != _FP8:
            return super().eight_bit(weight)
        largest = _GAUDI2_FP8_LARGEST if self._chip == "GAUDI2" else _FP8_LARGEST
        if largest < _FP8_LARGEST:
            weight = replace(weight, values=(weight.values.float() / 2).to(_FP8), scales=weight.scales * 2)
        has_row_scales = weight.block[0] == 1 and weight.scales.shape[1] == 1
        if has_row_scales and self.precision.activations != torch.float32:
            return _Fp8Matrix(weight, self.device, self.precision.activations, largest)
        return super().eight_bit(weight)


class _Fp8Matrix(PortableMatrix):
    """Multiplies on the fp8 units, with each token's activations scaled to their range."""

    weight: EightBitWeight

    def __init__(self, weight: EightBitWeight, device: torch.device, activations: torch.dtype, largest: float) -> None:
        super().__init__(weight, device, activations)
        self._largest = largest

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / self._largest
        narrow = torch.ops.hpu.cast_to_fp8_v2(x, 1 / scales, False, False, _FP8)[0]
        product: Tensor = torch.ops.hpu.fp8_gemm_v2(
            narrow, False, self.weight.values, True, None, x.dtype, scales, self.weight.scales[:, 0], bias, False
        )
        return product
