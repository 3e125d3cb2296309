"""Routed experts, behind transformers' experts interface. Routing and shared experts stay in the model's code."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hotshoe.layers import ExpertNames, ModelContext, Ranks, RoutedExperts, Router
from hotshoe.plugin import ExpertsSpec, ModelLoadError
from hotshoe_models.fallback._adapters import trials
from hotshoe_models.fallback._adapters.base import Adapter, delegate_whole, unloaded
from hotshoe_models.fallback._adapters.matrices import delegate
from hotshoe_models.fallback._skeleton import OURS, Skeleton


class ExpertsAdapter(Adapter):
    @classmethod
    def recognises(cls, module: Any, skeleton: Skeleton) -> bool:
        return hasattr(module, "is_concatenated")

    def stand_in(self, module: Any, skeleton: Skeleton) -> None:
        up = "gate_up_proj" if module.has_gate else "up_proj"
        known = {up, "down_proj", f"{up}_bias", "down_proj_bias"}
        if module.state_dict().keys() - known or getattr(module, "has_post_expert_norm", False):
            raise ModelLoadError("its experts are more than two matrices and an activation")
        count, size, inner_size = module.down_proj.shape
        if module.is_transposed:
            size, inner_size = inner_size, size
        sizes = ExpertsSpec(count=count, chosen=1, size=size, inner_size=inner_size, gated=module.has_gate)
        activate = module._apply_gate if module.has_gate else module.act_fn
        self._spec, self._interleaved = find_activation(module, activate, sizes)
        self._trial = ExpertsStandIn()
        delegate_whole(module, self._trial, skeleton)

    def install(self, module: Any, skeleton: Skeleton, context: ModelContext) -> None:
        spec = replace(self._spec, chosen=self._trial.chosen)
        names = ExpertNames(transposed=module.is_transposed, interleaved=self._interleaved)
        install_experts(self.path, spec, names, skeleton, context, bias=module.has_bias)


def install_experts(
    path: str, spec: ExpertsSpec, names: ExpertNames, skeleton: Skeleton, context: ModelContext, *, bias: bool
) -> None:
    """Give the work of the module at `path` to our experts, and keep the matrix that scores them from being rounded."""
    if spec.inner_size % context.ranks.count:
        context = replace(context, ranks=Ranks())
    experts = _Experts(RoutedExperts(context, spec, bias=bias, names=names))
    delegate_whole(skeleton.whole.get_submodule(path), experts, skeleton)
    for each in list(skeleton.whole.get_submodule(path.rpartition(".")[0]).modules()):
        if isinstance(each, nn.Linear) and each.out_features == spec.count and unloaded(each):
            delegate(each, Router(context, each.in_features, spec.count, bias=each.bias is not None), skeleton)


def find_activation(module: Any, activate: Callable[[Tensor], Tensor], sizes: ExpertsSpec) -> tuple[ExpertsSpec, bool]:
    """Return the spec that computes what `activate` does, and whether gate and up alternate in its input."""
    numbers = {name: value for name, value in vars(module).items() if isinstance(value, int | float)}
    limits = [None, *(value for name, value in numbers.items() if "limit" in name)]
    alphas = [1.0, *(value for name, value in numbers.items() if "alpha" in name)]
    kinds: list[Any] = [*trials.ACTIVATIONS, "relu2"]
    x = trials.samples(sizes.up_size)
    found = trials.attempt(activate, x.clone())
    for kind, limit, alpha, offset, interleaved in itertools.product(kinds, limits, alphas, (0.0, 1.0), (False, True)):
        spec = replace(sizes, activation=kind, limit=limit, alpha=alpha, offset=offset)
        in_halves = torch.cat((x[:, ::2], x[:, 1::2]), dim=-1) if interleaved else x
        if trials.same(found, spec.activate(in_halves, trials.OPS)):
            return spec, interleaved
    raise ModelLoadError("its experts have an activation function of their own")


class ExpertsStandIn(nn.Module):
    """Notes how many experts a token goes to."""

    chosen = 1

    def forward(self, x: Tensor, experts: Tensor, shares: Tensor) -> Tensor:
        if x.ndim != 2 or experts.shape != shares.shape or experts.is_floating_point() or len(experts) != len(x):
            raise ModelLoadError("it calls its experts in a way of its own")
        self.chosen = experts.shape[1]
        return x.tanh() * shares.sum(-1, keepdim=True).tanh()  # not by `experts`, since stand-ins' scores may tie


class _Experts(nn.Module):
    def __init__(self, experts: RoutedExperts) -> None:
        super().__init__()
        self.add_module(OURS, experts)
        self._dtype = experts.context.precision.activations

    def forward(self, x: Tensor, experts: Tensor, shares: Tensor) -> Tensor:
        result: Tensor = getattr(self, OURS)(x.to(self._dtype), experts, shares)
        return result.to(x.dtype)
