"""The op table, on the C++ kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotshoe.plugin import (
    ActivationKind,
    EightBitWeight,
    ExpertsSpec,
    ExpertWeights,
    FourBitWeight,
    Matrix,
    PackedWeight,
    Precision,
    RoutingSpec,
    StackedExperts,
)
from hotshoe_cpu._experts import CpuMixture, HeadProducts, route, unstack, workspace_bytes
from hotshoe_cpu._kernels import ACTIVATION_CODES, STORAGE_CODES, Kernel, Kernels, check, output, rows, vector
from hotshoe_cpu._matrices import PackedMatrix, Packer
from hotshoe_cpu._recurrent_ops import CpuRecurrentOps

_PAIRED_INPUTS = 32


class CpuOps(CpuRecurrentOps):
    """The ops that have a C++ kernel. The rest are the portable ones."""

    def __init__(self, kernels: Kernels, precision: Precision, allocate: Callable[[int], Tensor]) -> None:
        super().__init__(torch.device("cpu"), precision)
        self._kernels = kernels
        self._packer = Packer(kernels, allocate)
        self._lora_widths: dict[tuple[int, ...], Tensor] = {}

    def dense(self, weight: Tensor) -> Matrix:
        if weight.dtype == self.precision.products == torch.bfloat16 and not weight.shape[1] % _PAIRED_INPUTS:
            return PackedMatrix(self._kernels, self._packer.in_pairs(weight))
        if weight.dtype not in STORAGE_CODES:
            weight = weight.float()
        return PackedMatrix(self._kernels, self._packer.dense(weight))

    def eight_bit(self, weight: EightBitWeight) -> Matrix:
        return PackedMatrix(self._kernels, self._packer.eight_bit(weight))

    def four_bit(self, weight: FourBitWeight) -> Matrix:
        return PackedMatrix(self._kernels, self._packer.four_bit(weight))

    def packed(self, weight: PackedWeight) -> Matrix:
        panels = self._packer.packed(weight)
        return super().packed(weight) if panels is None else PackedMatrix(self._kernels, panels)

    def round_groups(self, groups: Tensor, levels: Tensor | None, peaks: Tensor) -> tuple[Tensor, Tensor]:
        count = len(groups)
        if groups.dtype not in STORAGE_CODES:
            groups = groups.float()
        check(groups, groups.dtype, (count, 32))
        stored = output(count, 32 if levels is None else 16, dtype=torch.uint8)
        scales = output(count, 1)
        grid = (None if levels is None else vector(levels, 16), vector(peaks, len(peaks)), len(peaks))
        self._kernels.call(
            Kernel.QUANTIZE, stored, scales, groups.contiguous(), STORAGE_CODES[groups.dtype], count, *grid
        )
        return stored, scales

    def experts(self, weights: ExpertWeights) -> Callable[[Tensor, Tensor], Tensor]:
        matrices = [each.packed for each in (*weights.gate_up, *weights.down) if isinstance(each, PackedMatrix)]
        experts = len(weights.down)
        if len(matrices) < 2 * experts:  # a fused layer whose parts differ in format is not one matrix
            return super().experts(weights)
        last = matrices[-1]
        spec = ExpertsSpec(
            count=experts,
            chosen=weights.chosen,
            size=last.outputs,
            inner_size=last.inputs,
            activation=weights.activation,
        )
        routing = RoutingSpec(chosen=weights.chosen, renormalize=weights.renormalize)
        mix = CpuMixture(self._kernels, spec, (matrices[:experts], matrices[experts:]))
        return lambda x, logits: mix(x, *self.route(logits, routing, None))

    def route(self, logits: Tensor, spec: RoutingSpec, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return route(self._kernels, logits, spec, bias)

    def routed_experts(self, spec: ExpertsSpec, weights: StackedExperts) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        up, down = (
            [each.packed for each in map(self._matrix, unstack(stack, spec.count)) if isinstance(each, PackedMatrix)]
            for stack in (weights.up, weights.down)
        )
        if len(up) + len(down) < 2 * spec.count:  # a layout that the kernels lack
            return super().routed_experts(spec, weights)
        return CpuMixture(self._kernels, spec, (up, down), (weights.up_bias, weights.down_bias))

    def experts_workspace_bytes(self, spec: ExpertsSpec, tokens: int) -> int:
        return workspace_bytes(spec, tokens, self._kernels.threads)

    def head_linear(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        if torch.equal(weight.bfloat16().to(weight.dtype), weight):  # as it was stored, and half the bytes to read
            weight = weight.bfloat16()
        return HeadProducts(self._kernels, [self._packer.dense(each) for each in weight])

    def add_lora(
        self, y: Tensor, x: Tensor, slots: Tensor, a: Tensor, b: Tensor, ranks: Tensor, outputs: tuple[int, ...]
    ) -> Tensor:
        count = x.shape[0]
        slot_count, _, rank, inputs = a.shape
        parts = len(outputs)
        check(a, torch.float32, (slot_count, parts, rank, inputs))
        check(b, torch.float32, (slot_count, rank, sum(outputs)))
        check(ranks, torch.int32, (slot_count, parts))
        if outputs not in self._lora_widths:
            # Through numpy, or a recording would take it for one of the step's temporaries.
            self._lora_widths[outputs] = torch.from_numpy(np.array(outputs, np.int32))
        y, stride = rows(y, count, sum(outputs))
        tokens = (y, stride, *rows(x, count, inputs), count, vector(slots, count, torch.int32))
        stacks = (a.contiguous(), b.contiguous(), ranks.contiguous(), slot_count, parts, rank, inputs, sum(outputs))
        self._kernels.call(Kernel.ADD_LORA, *tokens, *stacks, self._lora_widths[outputs])
        return y

    def _matrix(self, weight: Any) -> Matrix:
        if isinstance(weight, Tensor):
            return self.dense(weight)
        if isinstance(weight, PackedWeight):
            return self.packed(weight)
        return self.eight_bit(weight) if isinstance(weight, EightBitWeight) else self.four_bit(weight)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        shape = count, size = x.shape
        out = output(*shape)
        self._kernels.call(Kernel.ADD, out, *rows(x, *shape), *rows(y, *shape), count, size)
        return out

    def concat(self, x: Tensor, y: Tensor) -> Tensor:
        count, heads, _ = x.shape
        parts: list[Tensor | int] = []
        for part in (x, y):
            check(part, torch.float32, (count, heads, part.shape[-1]))
            parts += [part, *part.stride(), part.shape[-1]]
        out = output(count, heads, x.shape[-1] + y.shape[-1])
        self._kernels.call(Kernel.CONCAT, out, count, heads, *parts)
        return out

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

    def _norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor]:
        shape = count, size = x.shape
        out = output(*shape)
        total = None
        added: tuple[Tensor | None, int] = (None, 0)
        if residual is not None:
            total = output(*shape)
            added = rows(residual, *shape)
        affine = (vector(weight, size), None if bias is None else vector(bias, size))
        self._kernels.call(Kernel.NORM, out, total, *rows(x, *shape), *added, count, size, *affine, float(eps))
        return out, x if total is None else total

    def rotary_angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        count = positions.shape[0]
        pairs = frequencies.shape[0]
        out = output(count, 2 * pairs)
        inputs = (vector(positions, count, torch.int32), vector(frequencies, pairs))
        self._kernels.call(Kernel.ROTARY_ANGLES, out, *inputs, count, pairs, float(scale))
        return out

    def rotary(self, x: Tensor, angles: Tensor) -> Tensor:
        shape = count, _, size = x.shape
        pairs = min(angles.shape[1], size) // 2
        out = output(*shape)
        self._kernels.call(Kernel.ROTARY, out, *rows(x, *shape), *rows(angles, count, 2 * pairs), *shape, pairs)
        return out

    def activation(self, x: Tensor, kind: ActivationKind) -> Tensor:
        return self._activate(x, kind, parts=1)

    def gated_activation(self, x: Tensor, kind: ActivationKind) -> Tensor:
        return self._activate(x, kind, parts=2)

    def _activate(self, x: Tensor, kind: ActivationKind, parts: int) -> Tensor:
        count = x.shape[0]
        size = x.shape[1] // parts
        out = output(count, size)
        code = ACTIVATION_CODES[kind]
        self._kernels.call(Kernel.ACTIVATION, out, *rows(x, count, size * parts), count, size, code, parts == 2)
        return out

    def log_softmax(self, logits: Tensor) -> Tensor:
        shape = count, size = logits.shape
        out = output(*shape)
        self._kernels.call(Kernel.LOG_SOFTMAX, out, *rows(logits, *shape), count, size)
        return out

    def argmax(self, logits: Tensor) -> Tensor:
        return self._sample(logits)

    def sample(
        self, logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor, uniform: Tensor
    ) -> Tensor:
        count = logits.shape[0]
        return self._sample(
            logits,
            vector(temperature, count),
            vector(min_p, count),
            vector(top_k, count, torch.int32),
            vector(top_p, count),
            vector(uniform, count),
        )

    def _sample(self, logits: Tensor, *settings: Tensor) -> Tensor:
        shape = count, size = logits.shape
        out = output(count, dtype=torch.int32)
        self._kernels.call(Kernel.SAMPLE, out, *rows(logits, *shape), count, size, *settings)
        return out
