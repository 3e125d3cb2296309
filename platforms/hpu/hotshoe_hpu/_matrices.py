"""Quantised weights and experts, on the bridge's own ops."""

import torch
from torch import Tensor
from torch.nn import functional

from hotshoe.plugin import EightBitWeight, ExpertsSpec, FourBitWeight, Matrix, StackedExperts
from hotshoe.portable import PortableMatrix, dequantize

FP8 = torch.float8_e4m3fn

_CODES_IN_A_WORD = 8
_INT4_GROUP_SIZES = (32, 64, 128)


class WidenedMatrix(PortableMatrix):
    """Widens a whole weight for each product. In bands, as the portable one does, it would swell every graph."""

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        assert not isinstance(self.weight, Tensor)
        return functional.linear(x, dequantize(self.weight).to(x.dtype), bias)


class Fp8Matrix(PortableMatrix):
    """Multiplies on the fp8 units, with each token's activations scaled to their range."""

    weight: EightBitWeight

    def __init__(self, weight: EightBitWeight, device: torch.device, activations: torch.dtype, largest: float) -> None:
        super().__init__(weight, device, activations)
        self._largest = largest

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / self._largest
        narrow = torch.ops.hpu.cast_to_fp8_v2(x, 1 / scales, False, False, FP8)[0]
        product: Tensor = torch.ops.hpu.fp8_gemm_v2(
            narrow, False, self.weight.values, True, None, x.dtype, scales, self.weight.scales[:, 0], bias, False
        )
        return product


class Int4Matrix(Matrix):
    """A weight as `convert_from_uint4` takes it: [inputs, outputs], eight outputs to an int32, the first lowest."""

    @staticmethod
    def takes(weight: FourBitWeight, activations: torch.dtype) -> bool:
        fits = len(weight.codes) % _CODES_IN_A_WORD == 0 and weight.group_size in _INT4_GROUP_SIZES
        return fits and weight.zeros is not None and int(weight.zeros.max()) < 16 and activations == torch.bfloat16

    def __init__(self, weight: FourBitWeight, device: torch.device) -> None:
        assert weight.zeros is not None
        codes = torch.stack((weight.codes & 15, weight.codes >> 4), dim=-1).flatten(1)
        self._codes = _packed(codes).to(device)
        self._zeros = _packed(weight.zeros).to(device)
        self._scales = weight.scales.T.contiguous().to(device, torch.bfloat16)
        self._permutation = None if weight.permutation is None else weight.permutation.to(device, copy=True)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._permutation is not None:
            x = x.index_select(-1, self._permutation)
        product: Tensor = x @ torch.ops.hpu.convert_from_uint4(self._codes, self._scales, self._zeros, x.dtype)
        return product if bias is None else product + bias

    def rows(self, ids: Tensor) -> Tensor:
        def codes_of(words: Tensor) -> Tensor:
            return words.index_select(1, ids // _CODES_IN_A_WORD) >> 4 * (ids % _CODES_IN_A_WORD) & 15

        levels = codes_of(self._codes).unflatten(0, (len(self._zeros), -1)) - codes_of(self._zeros)[:, None]
        rows: Tensor = (levels * self._scales.index_select(1, ids)[:, None]).flatten(0, 1).T
        if self._permutation is None:
            return rows.contiguous()
        return rows.new_empty(rows.shape).index_copy_(1, self._permutation.long(), rows)


def _packed(codes: Tensor) -> Tensor:
    """Turn uint8 [outputs, n] into int32 [n, outputs / 8]."""
    return (codes[::2] | codes[1::2] << 4).T.reshape(-1).view(torch.int32).view(codes.shape[1], -1)


class FusedExperts:
    """The bridge's mixture of experts, which runs each expert on its own tokens alone."""

    @staticmethod
    def takes(spec: ExpertsSpec, weights: StackedExperts) -> bool:
        plain = ExpertsSpec(count=spec.count, chosen=spec.chosen, size=spec.size, inner_size=spec.inner_size)
        is_dense = isinstance(weights.up, Tensor) and isinstance(weights.down, Tensor)
        return spec == plain and is_dense and weights.up_bias is None and weights.down_bias is None

    def __init__(self, spec: ExpertsSpec, weights: StackedExperts, device: torch.device, dtype: torch.dtype) -> None:
        assert isinstance(weights.up, Tensor)
        assert isinstance(weights.down, Tensor)
        self._up = [each.to(device, dtype) for each in weights.up.chunk(spec.count)]
        self._down = [each.to(device, dtype) for each in weights.down.chunk(spec.count)]

    def __call__(self, x: Tensor, experts: Tensor, shares: Tensor) -> Tensor:
        # By its overload's name: trying the others first would print, and so wait for, the tensors.
        mixed: Tensor = torch.ops.hpu.mixture_of_experts.fused_weights(
            x, experts.long(), shares.to(x.dtype), self._up, self._down, True, "silu", 0, len(self._up) - 1
        )
        return mixed
