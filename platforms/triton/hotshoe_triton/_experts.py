"""Routed experts in three or four launches, however many experts there are."""

from typing import Any

import torch
from torch import Tensor

from hotshoe.plugin import ExpertsSpec, RoutingSpec, StackedExperts
from hotshoe_triton._launch import launch, packed_rows
from hotshoe_triton._matrices import KernelMatrix, sum_parts
from hotshoe_triton.chip import FEW_ROWS, Chip, power_of_two
from hotshoe_triton.kernels import routing
from hotshoe_triton.kernels.matmul import routed_matmul

_SORTED_AT_ONCE = 1024
# With this many experts to a visit, few visits share one, so sorting them would save less than it costs.
_SPARSE = 4
_NO_ACTIVATION: dict[str, Any] = dict(ACTIVATION=None, GATED=False, LIMIT=None, ALPHA=1.0, OFFSET=0.0)


def route(logits: Tensor, spec: RoutingSpec, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    logits, (tokens, count) = packed_rows(logits), logits.shape
    experts = logits.new_empty((tokens, spec.chosen), dtype=torch.int32)
    shares = logits.new_empty((tokens, spec.chosen), dtype=torch.float32)
    launch(
        routing.route,
        (tokens,),
        *(experts, shares, logits, bias, logits.stride(0), float(spec.scale)),
        EXPERTS=count,
        EXPERT_SLOTS=power_of_two(count),
        CHOSEN=spec.chosen,
        SOFTMAX=spec.scoring == "softmax",
        RENORMALIZE=spec.renormalize,
        GROUPS=spec.groups,
        CHOSEN_GROUPS=spec.chosen_groups,
        RANK_BY=spec.group_rank_by,
        num_warps=1,
    )
    return experts, shares


class KernelExperts:
    """The function that `TritonOps.routed_experts` returns. A visit is one token's to one of its experts."""

    def __init__(
        self,
        spec: ExpertsSpec,
        weights: StackedExperts,
        device: torch.device,
        activations: torch.dtype,
        chip: Chip,
        *,
        fp8_products: bool,
    ) -> None:
        self._spec = spec
        self._chip = chip
        self._up = KernelMatrix(weights.up, device, activations, chip, fp8_products=fp8_products)
        self._down = KernelMatrix(weights.down, device, activations, chip, fp8_products=fp8_products)
        self._up_bias, self._down_bias = (
            None if bias is None else bias.contiguous().to(device, copy=True)
            for bias in (weights.up_bias, weights.down_bias)
        )

    def __call__(self, x: Tensor, experts: Tensor, shares: Tensor) -> Tensor:
        spec = self._spec
        experts, shares = experts.contiguous(), shares.contiguous()
        order = counts = None
        if experts.numel() * _SPARSE > spec.count:
            order, counts = experts.new_empty(experts.numel()), experts.new_empty(spec.count)
            launch(routing.sort_visits, (spec.count,), order, counts, experts, experts.numel(), BLOCK=_SORTED_AT_ONCE)
        visits = (experts, order, counts)
        inner = self._project(
            *(packed_rows(x), self._up, self._up_bias, shares if spec.scales_input else None, visits),
            OUTPUTS=spec.inner_size,
            ACTIVATION=spec.activation,
            GATED=spec.gated,
            LIMIT=spec.limit,
            ALPHA=float(spec.alpha),
            OFFSET=float(spec.offset),
        )
        outputs = self._project(
            *(inner, self._down, self._down_bias, None if spec.scales_input else shares, visits),
            OUTPUTS=spec.size,
            **_NO_ACTIVATION,
        )
        return outputs if spec.chosen == 1 else sum_parts(outputs.view(len(x), -1), spec.chosen, x.dtype, self._chip)

    def _project(
        self,
        x: Tensor,
        matrix: KernelMatrix,
        bias: Tensor | None,
        shares: Tensor | None,
        visits: tuple[Tensor, Tensor | None, Tensor | None],
        **constants: Any,
    ) -> Tensor:
        spec = self._spec
        experts, order, _ = visits
        count = experts.numel()
        usual = -(-count // spec.count)
        source, source_scales = matrix.as_fp8(x) if matrix.takes_fp8 and usual > FEW_ROWS else (x, None)
        tiling = matrix.tiling(usual, source.dtype)
        # Room for any routing: only an expert's last tile has spare rows.
        tiles = count if order is None else (count + min(count, spec.count) * (tiling.rows - 1)) // tiling.rows
        across = -(-len(matrix.tensors[0]) // spec.count // tiling.columns)
        result = x.new_empty((count, constants["OUTPUTS"]))
        launch(
            routed_matmul,
            (tiles * across,),
            *(result, source, source_scales, *matrix.tensors, bias, shares, *visits, source.stride(0)),
            VISITS_PER_ROW=count // len(x),
            EXPERTS=spec.count,
            EXPERT_SLOTS=power_of_two(spec.count),
            SHARES_FIRST=spec.scales_input,
            **constants,
            **matrix.constants(tiling.depth),
            **tiling.constants(),
        )
        return result
