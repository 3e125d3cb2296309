"""MLPs, which are fused and split among ranks, and activation functions elsewhere."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hotshoe.layers import Linear, ModelContext
from hotshoe.plugin import ActivationKind
from hotshoe_models.fallback._adapters import trials
from hotshoe_models.fallback._adapters.base import Adapter, delegate_whole, takes_one_tensor, unloaded
from hotshoe_models.fallback._skeleton import Skeleton

_FUNCTIONS = ("transformers.activations", "torch.nn.modules.activation")


class _Layout(NamedTuple):
    up: tuple[str, ...]
    """The first matrices: one, or the gate and then what it multiplies."""
    down: str
    activation: ActivationKind
    gated: bool


class MLPAdapter(Adapter):
    """A module that is `down(act(up(x)))` or `down(act(gate(x)) * up(x))`, with gate and up apart or fused."""

    @classmethod
    def recognises(cls, module: Any, skeleton: Skeleton) -> bool:
        holders = [each for each in module.children() if next(each.parameters(), None) is not None]
        if len(holders) not in (2, 3) or any(type(each) is not nn.Linear or not unloaded(each) for each in holders):
            return False
        return not unloaded(module) and takes_one_tensor(module)

    def stand_in(self, module: Any, skeleton: Skeleton) -> None:
        self._layout = _find_layout(module)

    def install(self, module: Any, skeleton: Skeleton, context: ModelContext) -> None:
        if self._layout is None or not unloaded(getattr(module, self._layout.down)):
            return
        mlp = _MLP(context, module, self._layout)
        skeleton.renames[mlp.up_name] = self._layout.up
        delegate_whole(module, mlp, skeleton)


def _find_layout(module: nn.Module) -> _Layout | None:
    """Run the module with matrices whose results are known, and see what it passes from one to the next."""
    linears = {name: each for name, each in module.named_children() if isinstance(each, nn.Linear)}
    calls: list[tuple[str, Tensor, Tensor]] = []

    def fake(name: str, x: Tensor) -> Tensor:
        calls.append((name, x.clone(), trials.samples(linears[name].out_features, seed=len(calls))[None]))
        return calls[-1][2].clone()

    twin = copy.copy(module)
    fakes: dict[str, Any] = {name: lambda x, name=name: fake(name, x) for name in linears}
    twin._modules = {**module._modules, **fakes}
    for size in {each.in_features for each in linears.values()} & {each.out_features for each in linears.values()}:
        calls.clear()
        x = trials.samples(size, seed=9)[None]
        result = trials.attempt(twin.forward, x.clone())
        if sorted(name for name, _, _ in calls) != sorted(linears) or linears[calls[0][0]].in_features != size:
            continue
        *first, (down, inner, output) = calls
        alike = len({(linears[name].bias is None, linears[name].out_features) for name, _, _ in first}) == 1
        if not alike or not trials.same(result, output) or not all(torch.equal(seen, x) for _, seen, _ in first):
            continue
        for ordered in (first, first[::-1]):
            up = torch.cat([each[0] for _, _, each in ordered], dim=-1)
            gated = up.shape[-1] == 2 * inner.shape[-1]
            for kind in trials.ACTIVATIONS:
                expected = trials.OPS.gated_activation(up, kind) if gated else trials.OPS.activation(up, kind)
                if trials.same(inner, expected[None]):
                    return _Layout(tuple(name for name, _, _ in ordered), down, kind, gated)
    return None


class _MLP(nn.Module):
    def __init__(self, context: ModelContext, module: nn.Module, layout: _Layout) -> None:
        super().__init__()
        up, down = getattr(module, layout.up[0]), getattr(module, layout.down)
        inner = down.in_features
        splits = inner % context.ranks.count == 0
        outputs = (inner, inner) if layout.gated else (inner,)
        self.up_name = "+".join(layout.up)
        self._layout = layout
        self._dtype = context.precision.activations
        self._activate = context.ops.gated_activation if layout.gated else context.ops.activation
        self.add_module(
            self.up_name,
            Linear(context, up.in_features, outputs, bias=up.bias is not None, split="outputs" if splits else None),
        )
        self.add_module(
            layout.down,
            Linear(context, inner, down.out_features, bias=down.bias is not None, split="inputs" if splits else None),
        )

    def forward(self, x: Tensor) -> Tensor:
        up = getattr(self, self.up_name)(x.reshape(-1, x.shape[-1]).to(self._dtype))
        result: Tensor = getattr(self, self._layout.down)(self._activate(up, self._layout.activation))
        return result.view(*x.shape[:-1], -1).to(x.dtype)


class ActivationAdapter(Adapter):
    @classmethod
    def recognises(cls, module: Any, skeleton: Skeleton) -> bool:
        return type(module).__module__ in _FUNCTIONS and _activation_kind(module) is not None

    def install(self, module: Any, skeleton: Skeleton, context: ModelContext) -> None:
        if kind := _activation_kind(module):
            delegate_whole(module, _Activation(context, kind), skeleton)


def _activation_kind(module: nn.Module) -> ActivationKind | None:
    x = trials.samples(64)
    found = None if getattr(module, "inplace", False) else trials.attempt(module, x)
    return next((kind for kind in trials.ACTIVATIONS if trials.same(found, trials.OPS.activation(x, kind))), None)


class _Activation(nn.Module):
    def __init__(self, context: ModelContext, kind: ActivationKind) -> None:
        super().__init__()
        self._op = context.ops.activation
        self._dtype = context.precision.activations
        self._kind = kind

    def forward(self, x: Tensor) -> Tensor:
        return self._op(x.reshape(-1, x.shape[-1]).to(self._dtype), self._kind).view(x.shape).to(x.dtype)
