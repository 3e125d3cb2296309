from collections.abc import Sequence

from torch import Tensor

from hotshoe.layers._model import Cut, ModelContext, WeightedLayer, WeightSpec


class RMSNorm(WeightedLayer):
    weight: Tensor

    def __init__(self, context: ModelContext, size: int, eps: float) -> None:
        super().__init__(context)
        self.size = size
        self.eps = eps

    def weight_specs(self) -> Sequence[WeightSpec]:
        return (WeightSpec("weight", ((self.size,),)),)

    def forward(self, x: Tensor) -> Tensor:
        return self.context.ops.rms_norm(x, self.weight, self.eps)

    def after_adding(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the norm of `x + residual`, and that sum: the next residual."""
        if residual is None:
            return self.forward(x), x
        return self.context.ops.add_rms_norm(x, residual, self.weight, self.eps)


class AcrossHeadsRMSNorm(WeightedLayer):
    """Normalises all of a token's query or key heads as one vector, though each rank holds only its own."""

    weight: Tensor

    def __init__(self, context: ModelContext, heads: int, head_size: int, eps: float) -> None:
        super().__init__(context)
        self.size = heads * head_size
        self.eps = eps
        own = context.ranks.heads(heads)
        self._cut = Cut(0, (range(own.start * head_size, own.stop * head_size),)) if context.ranks.count > 1 else None

    def weight_specs(self) -> Sequence[WeightSpec]:
        return (WeightSpec("weight", ((self.size,),), cut=self._cut),)

    def forward(self, heads: Tensor) -> Tensor:
        """Take and return [tokens, this rank's heads, head size]."""
        x, ranks = heads.flatten(1), self.context.ranks
        if ranks.count == 1:
            return self.context.ops.rms_norm(x, self.weight, self.eps).view_as(heads)
        # Every head is on equally many ranks, so the mean of their means holds for repeated key heads too.
        wide = x.float()
        mean_square = ranks.sum(wide.square().mean(-1, keepdim=True)) / ranks.count
        return ((wide * (mean_square + self.eps).rsqrt()).to(x.dtype) * self.weight).view_as(heads)


class LayerNorm(WeightedLayer):
    weight: Tensor
    bias: Tensor

    def __init__(self, context: ModelContext, size: int, eps: float) -> None:
        super().__init__(context)
        self.size = size
        self.eps = eps

    def weight_specs(self) -> Sequence[WeightSpec]:
        return [WeightSpec(name, ((self.size,),)) for name in ("weight", "bias")]

    def forward(self, x: Tensor) -> Tensor:
        return self.context.ops.layer_norm(x, self.weight, self.bias, self.eps)

    def after_adding(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Return the norm of `x + residual`, and that sum: the next residual."""
        return self.context.ops.add_layer_norm(x, residual, self.weight, self.bias, self.eps)
