"""The reference for every op. Nothing here waits for the device or has a shape that depends on data."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from hotshoe.plugin import (
    ActivationKind,
    EightBitWeight,
    ExpertsSpec,
    ExpertWeights,
    FourBitWeight,
    Matrix,
    Ops,
    PackedWeight,
    Precision,
    StackedExperts,
)
from hotshoe.portable._draw import draw
from hotshoe.portable._experts import TiledExperts, experts_workspace_bytes
from hotshoe.portable._matrices import PortableMatrix

_ACTIVATIONS: dict[ActivationKind, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


class PortableOps(Ops):
    """Fused ops call their parts through `self`, so overriding a part speeds them up too."""

    def __init__(self, device: torch.device, precision: Precision) -> None:
        self.device = device
        self.precision = precision

    def dense(self, weight: Tensor) -> Matrix:
        return PortableMatrix(weight, self.device, self.precision.activations)

    def eight_bit(self, weight: EightBitWeight) -> Matrix:
        return PortableMatrix(weight, self.device, self.precision.activations)

    def four_bit(self, weight: FourBitWeight) -> Matrix:
        return PortableMatrix(weight, self.device, self.precision.activations)

    def packed(self, weight: PackedWeight) -> Matrix:
        return PortableMatrix(weight, self.device, self.precision.activations)

    def routed_experts(self, spec: ExpertsSpec, weights: StackedExperts) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        return TiledExperts(spec, weights, self, self.device, self.precision.activations)

    def experts_workspace_bytes(self, spec: ExpertsSpec, tokens: int) -> int:
        return experts_workspace_bytes(spec, tokens)

    def experts(self, weights: ExpertWeights) -> Callable[[Tensor, Tensor], Tensor]:
        return partial(self._mix_experts, weights)

    def _mix_experts(self, weights: ExpertWeights, x: Tensor, logits: Tensor) -> Tensor:
        # Every expert sees every token, so that no shape depends on the routing.
        shares = logits.float().softmax(-1)
        best = shares.topk(weights.chosen, dim=-1)
        kept = best.values / best.values.sum(-1, keepdim=True) if weights.renormalize else best.values
        shares = torch.zeros_like(shares).scatter(-1, best.indices, kept)
        total = torch.zeros_like(x, dtype=torch.float32)
        for share, gate_up, down in zip(shares.split(1, -1), weights.gate_up, weights.down, strict=True):
            output = down.linear(self.gated_activation(gate_up.linear(x, None), weights.activation), None)
            total = total + (output * share).masked_fill(share == 0, 0)  # an unchosen expert may overflow
        return total.to(x.dtype)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        total = self.add(x, residual)
        return self.rms_norm(total, weight, eps), total

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)

    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = self.add(x, residual)
        return self.layer_norm(total, weight, bias, eps), total

    def rotary_angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        angles = positions.float()[:, None] * frequencies
        return torch.cat((angles.cos(), angles.sin()), dim=-1) * scale

    def rotary(self, x: Tensor, angles: Tensor) -> Tensor:
        cos, sin = angles.to(x.dtype)[:, None].chunk(2, dim=-1)
        half = cos.shape[-1]
        first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
        return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), dim=-1)

    def activation(self, x: Tensor, kind: ActivationKind) -> Tensor:
        return _ACTIVATIONS[kind](x)

    def gated_activation(self, x: Tensor, kind: ActivationKind) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return self.activation(gate, kind) * up

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def argmax(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1).int()

    def sample(
        self, logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor, uniform: Tensor
    ) -> Tensor:
        return draw(logits, self.argmax, temperature, min_p, uniform, top_k, top_p)
