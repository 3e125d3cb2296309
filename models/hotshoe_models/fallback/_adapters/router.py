"""Routers that hold their own matrix, and choose experts in a way that `Ops.route` can."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hotshoe.layers import ModelContext, Router, WeightedLayer, WeightSpec
from hotshoe.plugin import RoutingSpec
from hotshoe_models.fallback._adapters import trials
from hotshoe_models.fallback._adapters.base import Adapter, delegate_whole, takes_one_tensor, unloaded
from hotshoe_models.fallback._skeleton import OURS, Skeleton

_SELECTION_BIAS = "e_score_correction_bias"
_TOKENS = 64


class _Routing(NamedTuple):
    spec: RoutingSpec
    results: tuple[str, ...]
    """What the module returns, in order: "logits", "scores", "experts" or "shares"."""


class RouterAdapter(Adapter):
    """With 16-bit activations it stays in transformers' code, which may widen them, lest rounding change a choice."""

    @classmethod
    def recognises(cls, module: Any, skeleton: Skeleton) -> bool:
        own = unloaded(module)
        if "weight" not in own or own["weight"].ndim != 2 or not hasattr(module, "top_k"):
            return False
        return module.state_dict().keys() <= {"weight", "bias", _SELECTION_BIAS} and takes_one_tensor(module)

    def stand_in(self, module: Any, skeleton: Skeleton) -> None:
        self._routing = _find_routing(module)

    def install(self, module: Any, skeleton: Skeleton, context: ModelContext) -> None:
        own = unloaded(module)
        if self._routing and own and context.precision.activations == torch.float32:
            delegate_whole(module, _Router(context, own, self._routing), skeleton)


def _find_routing(module: Any) -> _Routing | None:
    weights = {name: trials.noise(*each.shape, seed=len(name)) / 2 for name, each in unloaded(module).items()}
    size = weights["weight"].shape[1]
    x = trials.noise(_TOKENS, size) * torch.linspace(1, 6, _TOKENS)[:, None] / size**0.5
    found = trials.call_with(module, weights, x)
    if not isinstance(found, tuple) or not all(isinstance(each, Tensor) for each in found):
        return None
    chosen = [each for each in found if not each.is_floating_point()]
    if len(chosen) != 1 or chosen[0].shape != (_TOKENS, module.top_k):
        return None
    logits = nn.functional.linear(x, weights["weight"], weights.get("bias"))
    for spec in _candidates(module):
        routed = trials.attempt(trials.OPS.route, logits, spec, weights.get(_SELECTION_BIAS))
        if routed is None or not torch.equal(routed[0].sort().values.long(), chosen[0].sort().values):
            continue
        shares = torch.zeros_like(logits).scatter(-1, routed[0].long(), routed[1]).gather(-1, chosen[0])
        known = {"experts": chosen[0], "shares": shares, "logits": logits, "scores": logits.softmax(-1)}
        results = [next((name for name in known if trials.same(each, known[name])), "") for each in found]
        if all(results):
            return _Routing(spec, tuple(results))
    return None


def _candidates(module: Any) -> Iterator[RoutingSpec]:
    groups = getattr(module, "num_group", None) or getattr(module, "n_group", None) or 1
    plain = RoutingSpec(chosen=module.top_k, scale=float(getattr(module, "routed_scaling_factor", 1.0)))
    grouped = replace(plain, groups=groups, chosen_groups=getattr(module, "topk_group", None) or groups)
    # Grouped ones come first, as a few tokens may choose the same with groups and without.
    bases = (replace(grouped, group_rank_by=2), grouped, plain)
    if getattr(module, "topk_method", None) == "greedy":
        bases = bases[::-1]
    for base, renormalize in itertools.product(bases, (True, False)):
        yield replace(base, scoring="softmax", renormalize=renormalize)
        yield replace(base, scoring="sigmoid", renormalize=renormalize)


class _Router(WeightedLayer):
    def __init__(self, context: ModelContext, weights: dict[str, Tensor], routing: _Routing) -> None:
        super().__init__(context)
        self._count, self._size = weights["weight"].shape
        self.add_module(OURS, Router(context, self._size, self._count, bias="bias" in weights))
        self._has_selection_bias = _SELECTION_BIAS in weights
        self._routing = routing

    def weight_specs(self) -> Sequence[WeightSpec]:
        return [WeightSpec(_SELECTION_BIAS, ((self._count,),))] if self._has_selection_bias else []

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        logits = getattr(self, OURS)(x.reshape(-1, self._size))
        experts, shares = self.context.ops.route(logits, self._routing.spec, getattr(self, _SELECTION_BIAS, None))
        results = {"logits": logits, "experts": experts, "shares": shares}
        return tuple(logits.softmax(-1) if name == "scores" else results[name] for name in self._routing.results)
