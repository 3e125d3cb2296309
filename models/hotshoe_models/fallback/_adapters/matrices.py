"""Linear and embedding modules. What a subclass does around its product stays."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hotshoe.layers import Embedding, Linear, ModelContext, OutputHead
from hotshoe_models.fallback._adapters import trials
from hotshoe_models.fallback._adapters.base import Adapter, StandIn, takes_one_tensor, unloaded
from hotshoe_models.fallback._skeleton import OURS, Skeleton


class EmbeddingAdapter(Adapter):
    @classmethod
    def recognises(cls, module: Any, skeleton: Skeleton) -> bool:
        return isinstance(module, nn.Embedding) and "weight" in unloaded(module)

    def stand_in(self, module: Any, skeleton: Skeleton) -> None:
        delegate(module, StandIn(module.embedding_dim), skeleton)

    def install(self, module: Any, skeleton: Skeleton, context: ModelContext) -> None:
        delegate(module, Embedding(context, *module.weight.shape, split=module is skeleton.words), skeleton)


class LinearAdapter(Adapter):
    """Every rank holds the whole of a matrix that no earlier adapter has split."""

    @classmethod
    def recognises(cls, module: Any, skeleton: Skeleton) -> bool:
        return isinstance(module, nn.Linear) and "weight" in unloaded(module)

    def stand_in(self, module: Any, skeleton: Skeleton) -> None:
        delegate(module, StandIn(module.out_features), skeleton, keep_bias=module is skeleton.output_projection)

    def install(self, module: Any, skeleton: Skeleton, context: ModelContext) -> None:
        if "weight" not in unloaded(module):
            return  # taken by an adapter that made up its mind after the trial run
        sizes = (module.in_features, module.out_features)
        words = getattr(skeleton.words, OURS, None)
        if module is not skeleton.output_projection:
            delegate(module, Linear(context, *sizes, bias=module.bias is not None), skeleton)
        elif isinstance(words, Embedding) and words.shape == sizes[::-1]:
            delegate(module, OutputHead(context, words, tied=skeleton.ties_words), skeleton, keep_bias=True)
        else:
            delegate(module, Linear(context, *sizes, bias=False), skeleton, keep_bias=True)


def delegate(module: nn.Module, layer: nn.Module, skeleton: Skeleton, *, keep_bias: bool = False) -> None:
    """Have `layer` do a linear or embedding module's product."""
    delegator = _DelegatingLinear if isinstance(module, nn.Linear) else _DelegatingEmbedding
    kind: type = type(module)
    module.__class__ = delegator if _only_respells_linear(module) else _beneath(kind, delegator)
    module.add_module(OURS, layer)
    del module.weight
    module.weight = skeleton.placeholder()
    vars(module)["hotshoe_dtype"] = skeleton.dtype
    if isinstance(module, nn.Linear) and not keep_bias:
        module.register_parameter("bias", None)


def _only_respells_linear(module: nn.Module) -> bool:
    """Whether it is a subclass that multiplies by its weight itself, to the same result, as Falcon's does."""
    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward or not takes_one_tensor(module):
        return False
    x = trials.samples(8)
    weights = {name: trials.noise(*(8,) * each.ndim, seed=1) for name, each in unloaded(module).items()}
    found = trials.call_with(module, weights, x)
    return trials.same(found, nn.functional.linear(x, weights["weight"], weights.get("bias")))


class _DelegatingLinear(nn.Linear):
    """A linear module whose product is done by one of our layers."""

    hotshoe_dtype: torch.dtype

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self.hotshoe_dtype)  # a model may keep a few of its layers in float32
        result: Tensor = getattr(self, OURS)(rows).view(*x.shape[:-1], -1).to(x.dtype)
        return result if self.bias is None else result + self.bias


class _DelegatingEmbedding(nn.Embedding):
    """An embedding whose lookup is done by one of our layers."""

    def forward(self, ids: Tensor) -> Tensor:
        result: Tensor = getattr(self, OURS)(ids.flatten().int()).view(*ids.shape, -1)
        return result


@cache
def _beneath(kind: type, delegator: type) -> type:
    """Return `kind`, with its `super().forward` leading to the delegator's."""
    return delegator if issubclass(delegator, kind) else type(kind.__name__, (kind, delegator), {})
