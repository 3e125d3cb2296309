"""Mixtures of experts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from hotshoe.layers._linear import Linear
from hotshoe.layers._mlp import activation_kind
from hotshoe.layers._model import Cut, ModelContext, WeightedLayer, WeightSpec
from hotshoe.plugin import ExpertsSpec, ExpertWeights, Matrix, RoutingSpec, StackedExperts
from hotshoe.plugin._experts import Mixture


class Router(Linear):
    """Scores the experts. It is never quantised on load, since a small error would change the routing."""


@dataclass(frozen=True, kw_only=True)
class ExpertNames:
    """How checkpoints hold a layer's experts. The loader takes whichever of the two forms it finds.

    One by one, the third expert's matrices are `2.gate_proj.weight` and so on, under the layer's own path.
    Stacked, they are `gate_up_proj` (or `gate_proj` and `up_proj`) and `down_proj`, each [experts, outputs, inputs],
    with `gate_up_proj_bias` and a format's tensors beside them.
    """

    gate: str | None = "gate_proj"
    """None if `up` names a fused matrix that begins with the gate."""
    up: str = "up_proj"
    down: str = "down_proj"
    transposed: bool = False
    """Whether a square stack is [experts, inputs, outputs]. Of any other, its shape tells."""
    interleaved: bool = False
    """Whether the outputs of a stacked `gate_up_proj` alternate between the two, and are not one after the other."""


class RoutedExperts(WeightedLayer):
    """MLPs, of which each token goes to those that the model has chosen. Each rank has a share of every one."""

    def __init__(
        self, context: ModelContext, spec: ExpertsSpec, *, bias: bool = False, names: ExpertNames | None = None
    ) -> None:
        super().__init__(context)
        if not 1 <= spec.chosen <= spec.count:
            raise ValueError(f"a token cannot go to {spec.chosen} of {spec.count} experts")
        self.names = names or ExpertNames()
        self._whole = spec
        self._share = context.ranks.share(spec.inner_size, "features")
        self.spec = replace(spec, inner_size=len(self._share))
        """With only this rank's inner features."""
        self._has_bias = bias
        self._stacks = True
        self._mixture: Mixture = self._run_one_by_one
        self._weights: Mapping[str, Tensor | Matrix] = {}

    def weight_specs(self) -> Sequence[WeightSpec]:
        """List each expert's tensors in turn: those of `up`, with the gate first, and then those of `down`."""
        size, inner_size = self._whole.size, self._whole.inner_size
        is_cut = self.context.ranks.count > 1
        parts = self._whole.up_size // inner_size // len(self._up_names())
        outputs = Cut(0, (self._share,) * parts) if is_cut else None
        inputs = Cut(1, (self._share,)) if is_cut else None
        specs = []
        for name in self._up_names():
            specs.append(WeightSpec(f"{name}.weight", ((inner_size, size),) * parts, is_matrix=True, cut=outputs))
            if self._has_bias:
                specs.append(WeightSpec(f"{name}.bias", ((inner_size,),) * parts, cut=outputs))
        specs.append(WeightSpec(f"{self.names.down}.weight", ((size, inner_size),), is_matrix=True, cut=inputs))
        if self._has_bias:
            specs.append(WeightSpec(f"{self.names.down}.bias", ((size,),)))
        return [replace(spec, name=f"{index}.{spec.name}") for index in range(self.spec.count) for spec in specs]

    def load(self, weights: Mapping[str, Tensor | Matrix]) -> None:
        """Keep a matrix for each expert. The loader does this only if they cannot be stacked."""
        self._weights = weights

    def forward(self, x: Tensor, experts: Tensor, shares: Tensor) -> Tensor:
        """Sum the outputs of each token's `experts`, times their `shares`. Both are [tokens, chosen]."""
        return self.context.ranks.sum(self._mixture(x, experts.int(), shares.float()))

    def _up_names(self) -> list[str]:
        if self.spec.gated and self.names.gate:
            return [self.names.gate, self.names.up]
        return [self.names.up]

    def _load_stacked(self, weights: StackedExperts, input_orders: Tensor | None = None) -> bool:
        """Hand the stacks to the device, and say whether it took them.

        `input_orders` is [count, size]: the order in which each expert takes its inputs, as with GPTQ's act-order.
        """
        if self.context.ranks.index:
            weights = replace(weights, down_bias=None)  # the ranks' results are summed
        spec = self.spec if input_orders is None else replace(self.spec, chosen=1)
        mixture = self.context.ops.routed_experts(spec, weights)
        if mixture is None:
            return False
        self._mixture = mixture
        if input_orders is not None:
            self._mixture = partial(_mix_reordered, mixture, input_orders.long().to(self.context.device))
        return True

    def _matrix(self, index: int, name: str) -> Matrix:
        matrix = self._weights[f"{index}.{name}.weight"]
        assert isinstance(matrix, Matrix)
        return matrix

    def _project(self, x: Tensor, index: int, name: str, *, with_bias: bool = True) -> Tensor:
        bias = self._weights.get(f"{index}.{name}.bias") if with_bias else None
        assert not isinstance(bias, Matrix)
        return self._matrix(index, name).linear(x, bias)

    def _run_one_by_one(self, x: Tensor, experts: Tensor, shares: Tensor) -> Tensor:
        """Run every expert on every token, which is all that separate matrices allow at fixed shapes."""
        spec = self.spec
        total = torch.zeros_like(x, dtype=torch.float32)
        for index in range(spec.count):
            is_chosen = experts == index
            share = shares.masked_fill(~is_chosen, 0).sum(-1, keepdim=True)
            inputs = x * share.to(x.dtype) if spec.scales_input else x
            up = torch.cat([self._project(inputs, index, name) for name in self._up_names()], dim=-1)
            inner = spec.activate(up, self.context.ops)
            output = self._project(inner, index, self.names.down, with_bias=not self.context.ranks.index)
            if not spec.scales_input:
                output = output * share
            total = total + output.masked_fill(~is_chosen.any(-1, keepdim=True), 0)  # an unchosen one may overflow
        return total.to(x.dtype)


def _mix_reordered(mixture: Mixture, input_orders: Tensor, x: Tensor, experts: Tensor, shares: Tensor) -> Tensor:
    """Give each of a token's experts a row of its own, whose features are in that expert's order."""
    tokens, chosen = experts.shape
    orders = input_orders.index_select(0, experts.flatten())
    rows = x.gather(1, orders.view(tokens, -1)).view(tokens * chosen, -1)
    outputs = mixture(rows, experts.reshape(-1, 1), shares.reshape(-1, 1))
    return outputs.view(tokens, chosen, -1).sum(1)


class Experts(WeightedLayer):
    """A router, `gate`, that sends each token to `chosen` of `count` gated MLPs by the softmax of its logits."""

    def __init__(
        self,
        context: ModelContext,
        size: int,
        inner_size: int,
        activation: str,
        *,
        count: int,
        chosen: int,
        renormalize: bool,
    ) -> None:
        super().__init__(context)
        self._kind = activation_kind(activation)
        spec = ExpertsSpec(count=count, chosen=chosen, size=size, inner_size=inner_size, activation=self._kind)
        self.gate = Router(context, size, count, bias=False)
        self.experts = RoutedExperts(context, spec, names=ExpertNames(gate=None, up="gate_up_proj"))
        self.experts._stacks = not context.ops._prefers_separate_experts
        self._routing = RoutingSpec(chosen=chosen, renormalize=renormalize)

    def weight_specs(self) -> tuple[()]:
        return ()

    def after_loading(self) -> None:
        experts = self.experts
        self._separate = None
        if experts._weights:
            indices = range(experts.spec.count)
            weights = ExpertWeights(
                gate_up=tuple(experts._matrix(index, "gate_up_proj") for index in indices),
                down=tuple(experts._matrix(index, "down_proj") for index in indices),
                activation=self._kind,
                chosen=self._routing.chosen,
                renormalize=self._routing.renormalize,
            )
            self._separate = self.context.ops.experts(weights)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.gate(x)
        if self._separate is not None:
            return self.context.ranks.sum(self._separate(x, logits))
        result: Tensor = self.experts(x, *self.context.ops.route(logits, self._routing, None))
        return result
