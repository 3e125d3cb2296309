"""Linear and embedding modules. What a subclass does around its product stays."""

from functools import cache
from typing import Any

from torch import Tensor, nn

from hotshoe.layers import Embedding, Linear, ModelContext, OutputHead
from hotshoe_models.fallback._adapters.base import Adapter, StandIn
from hotshoe_models.fallback._skeleton import OURS, Skeleton


class EmbeddingAdapter(Adapter):
    @classmethod
    def recognises(cls, module: Any, skeleton: Skeleton) -> bool:
        return isinstance(module, nn.Embedding) and not hasattr(module, OURS)

    def stand_in(self, module: Any, skeleton: Skeleton) -> None:
        delegate(module, StandIn(module.embedding_dim), skeleton)

    def install(self, module: Any, skeleton: Skeleton, context: ModelContext) -> None:
        delegate(module, Embedding(context, *module.weight.shape), skeleton)


class LinearAdapter(Adapter):
    @classmethod
    def recognises(cls, module: Any, skeleton: Skeleton) -> bool:
        return isinstance(module, nn.Linear) and not hasattr(module, OURS)

    def stand_in(self, module: Any, skeleton: Skeleton) -> None:
        delegate(module, StandIn(module.out_features), skeleton, keep_bias=module is skeleton.output_projection)

    def install(self, module: Any, skeleton: Skeleton, context: ModelContext) -> None:
        if module is skeleton.output_projection and skeleton.ties_words:
            head = OutputHead(context, getattr(skeleton.words, OURS), tied=True)
            delegate(module, head, skeleton, keep_bias=True)
            return
        keep_bias = module is skeleton.output_projection
        bias = module.bias is not None and not keep_bias
        linear = Linear(context, module.in_features, module.out_features, bias=bias)
        delegate(module, linear, skeleton, keep_bias=keep_bias)


def delegate(module: nn.Module, layer: nn.Module, skeleton: Skeleton, *, keep_bias: bool = False) -> None:
    """Have `layer` do a linear or embedding module's product."""
    delegator = _DelegatingLinear if isinstance(module, nn.Linear) else _DelegatingEmbedding
    kind: type = type(module)
    module.__class__ = _beneath(kind, delegator)
    module.add_module(OURS, layer)
    del module.weight
    module.weight = skeleton.placeholder()
    if isinstance(module, nn.Linear) and not keep_bias:
        module.register_parameter("bias", None)


class _DelegatingLinear(nn.Linear):
    """A linear module whose product is done by one of our layers."""

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = getattr(self, OURS)(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)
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
