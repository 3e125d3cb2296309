from torch import Tensor, nn

from hotshoe.layers._linear import Linear
from hotshoe.layers._mlp import activation_kind
from hotshoe.layers._model import ModelContext, WeightedLayer
from hotshoe.plugin import ExpertWeights


class Router(Linear):
    """Scores the experts. It is never quantised on load, since a small error would change the routing."""


class _Expert(nn.Module):
    def __init__(self, context: ModelContext, size: int, inner_size: int) -> None:
        super().__init__()
        self.gate_up_proj = Linear(context, size, (inner_size, inner_size), bias=False, split="outputs")
        self.down_proj = Linear(context, inner_size, size, bias=False, split="inputs")


class Experts(WeightedLayer):
    """A router, `gate`, that sends each token to `chosen` of `count` gated MLPs. Each rank has a share of every one."""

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
        if not 1 <= chosen <= count:
            raise ValueError(f"a token cannot go to {chosen} of {count} experts")
        self.gate = Router(context, size, count, bias=False)
        self._members = [_Expert(context, size, inner_size) for _ in range(count)]
        self.experts = nn.ModuleList(self._members)
        self._kind, self._chosen, self._renormalize = activation_kind(activation), chosen, renormalize

    def weight_specs(self) -> tuple[()]:
        return ()

    def after_loading(self) -> None:
        self._mixture = self.context.ops.experts(
            ExpertWeights(
                gate_up=tuple(each.gate_up_proj.weight for each in self._members),
                down=tuple(each.down_proj.weight for each in self._members),
                activation=self._kind,
                chosen=self._chosen,
                renormalize=self._renormalize,
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.context.ranks.sum(self._mixture(x, self.gate(x)))
