"""Routing, and the products that have a matrix for each expert or each head (csrc/experts.cpp)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from hotshoe.plugin import ExpertsSpec, RoutingSpec
from hotshoe_cpu._kernels import ACTIVATION_CODES, Kernel, Kernels, check, output, rows, to_word, vector
from hotshoe_cpu._matrices import Panels

_BATCH_ROWS = 96
_TASKS_PER_THREAD = 3


def route(kernels: Kernels, logits: Tensor, spec: RoutingSpec, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    count, experts = logits.shape
    if experts % spec.groups or not 1 <= spec.chosen <= experts // spec.groups * spec.chosen_groups:
        raise ValueError(f"{experts} experts cannot be chosen from as {spec} says")
    chosen = output(count, spec.chosen, dtype=torch.int32)
    shares = output(count, spec.chosen)
    kernels.call(
        Kernel.ROUTE,
        *(chosen, shares, *rows(logits, count, experts), count, experts, spec.chosen),
        None if bias is None else vector(bias, experts),
        *(spec.scoring == "sigmoid", spec.renormalize, float(spec.scale)),
        *(spec.groups, spec.chosen_groups, spec.group_rank_by),
    )
    return chosen, shares


def unstack(stack: Any, count: int) -> Iterator[Any]:
    """Yield each expert's rows of a weight of any kind."""
    for index in range(count):
        if isinstance(stack, Tensor):
            yield stack.unflatten(0, (count, -1))[index]
            continue
        # Whatever has two axes has a row for each output, or for each block of outputs.
        tensors = {field.name: getattr(stack, field.name) for field in fields(stack)}
        matrices = {name: each for name, each in tensors.items() if isinstance(each, Tensor) and each.ndim == 2}
        yield replace(stack, **{name: each.unflatten(0, (count, -1))[index] for name, each in matrices.items()})


def workspace_bytes(spec: ExpertsSpec, tokens: int, threads: int) -> int:
    visits = tokens * spec.chosen
    widest = max(spec.size, spec.inner_size)
    per_thread = min(visits, _BATCH_ROWS) * (2 * widest + _TASKS_PER_THREAD * spec.up_size)
    return 4 * ((visits + tokens) * spec.size + threads * per_thread)


class _Matrices:
    """An array of the C++ `PackedMatrix`, which keeps alive what it points to."""

    def __init__(self, matrices: Sequence[Panels]) -> None:
        self._matrices = matrices
        self.table = torch.tensor([[to_word(field) for field in matrix] for matrix in matrices])


class CpuMixture:
    """The function that `CpuOps.routed_experts` returns."""

    def __init__(
        self,
        kernels: Kernels,
        spec: ExpertsSpec,
        matrices: tuple[Sequence[Panels], Sequence[Panels]],
        biases: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> None:
        self._kernels = kernels
        self._spec = spec
        self._up, self._down = map(_Matrices, matrices)
        self._biases = [
            None if bias is None else vector(bias.flatten().clone(), spec.count * size)
            for bias, size in zip(biases, (spec.up_size, spec.size), strict=True)
        ]
        self._adjustments = None
        if spec.limit is not None or spec.alpha != 1 or spec.offset:
            limit = math.inf if spec.limit is None else spec.limit
            self._adjustments = torch.tensor([limit, spec.alpha, spec.offset], dtype=torch.float32)

    def __call__(self, x: Tensor, experts: Tensor, shares: Tensor) -> Tensor:
        spec = self._spec
        count = x.shape[0]
        visits = count * spec.chosen
        out = output(count, spec.size)
        self._kernels.call(
            Kernel.EXPERTS,
            *(out, output(visits, spec.size), *rows(x, count, spec.size), count, spec.chosen),
            *(vector(experts.flatten(), visits, torch.int32), vector(shares.flatten(), visits)),
            *(self._up.table, self._down.table, *self._biases, spec.count),
            *(ACTIVATION_CODES[spec.activation], self._adjustments, spec.scales_input),
        )
        return out


class HeadProducts:
    """The function that `CpuOps.head_linear` returns."""

    def __init__(self, kernels: Kernels, matrices: Sequence[Panels]) -> None:
        self._kernels = kernels
        self._matrices = _Matrices(matrices)
        self._heads = len(matrices)
        self._inputs = matrices[0].inputs
        self._outputs = matrices[0].outputs

    def __call__(self, x: Tensor) -> Tensor:
        count = x.shape[0]
        check(x, torch.float32, (count, self._heads, self._inputs))
        if x.stride(2) != 1:
            x = x.contiguous()
        out = output(count, self._heads, self._outputs)
        self._kernels.call(Kernel.HEAD_LINEAR, out, x, *x.stride()[:2], count, self._heads, self._matrices.table)
        return out
