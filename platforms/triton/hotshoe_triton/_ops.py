"""The op table, on the kernels. Dense products stay with the vendor's BLAS."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from hotshoe.plugin import (
    ActivationKind,
    EightBitWeight,
    ExpertsSpec,
    FourBitWeight,
    Matrix,
    PackedWeight,
    Precision,
    RoutingSpec,
    StackedExperts,
)
from hotshoe_triton import _experts
from hotshoe_triton._launch import launch, launch_over_rows, packed_rows
from hotshoe_triton._matrices import KernelMatrix
from hotshoe_triton._recurrent_ops import RecurrentKernels
from hotshoe_triton.chip import FEW_ROWS, Chip, power_of_two
from hotshoe_triton.kernels import elementwise, lora, sampling

_LOGITS_AT_ONCE = 8192
_LORA_INPUTS_IN_A_SPLIT = 1024
_MOST_LORA_SPLITS = 4


class TritonOps(RecurrentKernels):
    def __init__(
        self,
        device: torch.device,
        precision: Precision,
        chip: Chip,
        *,
        fp8_products: bool = True,
        scaled_mm: bool = True,
    ) -> None:
        super().__init__(device, precision)
        self._chip = chip
        self._fp8_products = fp8_products
        self._scaled_mm = scaled_mm

    def eight_bit(self, weight: EightBitWeight) -> Matrix:
        return KernelMatrix(
            weight,
            self.device,
            self.precision.activations,
            self._chip,
            fp8_products=self._fp8_products,
            scaled_mm=self._scaled_mm,
        )

    def four_bit(self, weight: FourBitWeight) -> Matrix:
        return KernelMatrix(weight, self.device, self.precision.activations, self._chip)

    def packed(self, weight: PackedWeight) -> Matrix:
        return KernelMatrix(weight, self.device, self.precision.activations, self._chip)

    def route(self, logits: Tensor, spec: RoutingSpec, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return _experts.route(logits, spec, bias)

    def routed_experts(self, spec: ExpertsSpec, weights: StackedExperts) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        activations = self.precision.activations
        return _experts.KernelExperts(
            spec, weights, self.device, activations, self._chip, fp8_products=self._fp8_products
        )

    def experts_workspace_bytes(self, spec: ExpertsSpec, tokens: int) -> int:
        with_fp8_copy = self.precision.activations.itemsize + 1
        return tokens * (spec.chosen + 1) * (spec.size + spec.inner_size) * with_fp8_copy

    def add_lora(
        self, y: Tensor, x: Tensor, slots: Tensor, a: Tensor, b: Tensor, ranks: Tensor, outputs: tuple[int, ...]
    ) -> Tensor:
        y, x, slots, tokens = packed_rows(y), packed_rows(x), slots.contiguous(), len(x)
        _, parts, rank, inputs = a.shape
        splits = min(_MOST_LORA_SPLITS, -(-inputs // _LORA_INPUTS_IN_A_SPLIT))
        narrow = x.new_empty((tokens, splits, parts * rank), dtype=torch.float32)
        short, long = 16, 128 if self._chip.has_units(x.dtype) else 32
        tiles = -(-tokens // FEW_ROWS)
        common = dict(SPLITS=splits, ROWS=FEW_ROWS, num_stages=2)
        launch(
            lora.lora_narrow,
            (tiles, splits, -(-parts * rank // short)),
            *(narrow, x, slots, a, x.stride(0), tokens),
            INPUTS=inputs,
            WIDTH=parts * rank,
            COLUMNS=short,
            DEPTH=long,
            **common,
        )
        launch(
            lora.lora_widen,
            (tiles, -(-sum(outputs) // long)),
            *(y, narrow, slots, b, ranks, y.stride(0), tokens),
            ENDS=tuple(accumulate(outputs)),
            RANK=rank,
            COLUMNS=long,
            DEPTH=short,
            **common,
        )
        return y

    def sample(
        self, logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor, uniform: Tensor
    ) -> Tensor:
        logits, (rows, size) = packed_rows(logits), logits.shape
        result, block = top_k.new_empty(rows), min(_LOGITS_AT_ONCE, power_of_two(size))
        launch(
            sampling.sample,
            (rows,),
            *(result, logits.new_empty(logits.shape), logits),
            *(each.contiguous() for each in (temperature, min_p, top_k, top_p, uniform)),
            logits.stride(0),
            VOCABULARY=size,
            BLOCK=block,
            num_warps=self._chip.warps(block),
        )
        return result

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
        return self._rotate(x, None, angles)[0]

    def rotary_pair(self, query: Tensor, key: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        return self._rotate(query, key, angles)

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

    def _rotate(self, x: Tensor, key: Tensor | None, angles: Tensor) -> tuple[Tensor, Tensor]:
        x, (tokens, heads, size) = packed_rows(x), x.shape
        result = key_result = x.new_empty(x.shape)
        key_stride = 0
        if key is not None:
            key = packed_rows(key)
            key_result, key_stride = key.new_empty(key.shape), key.stride(0)
        launch_over_rows(
            elementwise.rotary,
            self._chip,
            (tokens, heads * size),
            *(result, key_result, x, key, angles.contiguous(), x.stride(0), key_stride),
            HEAD_SIZE=size,
            HALF=angles.shape[1] // 2,
            KEY_WIDTH=key_result.shape[1] * size,
        )
        return result, key_result

    def _activation(self, x: Tensor, kind: ActivationKind, *, gated: bool) -> Tensor:
        x, shape = packed_rows(x), (len(x), x.shape[1] // 2 if gated else x.shape[1])
        result = x.new_empty(shape)
        launch_over_rows(elementwise.activation, self._chip, shape, result, x, x.stride(0), KIND=kind, GATED=gated)
        return result
