from collections.abc import Sequence

from torch import Tensor

from hotshoe.layers._model import ModelContext, WeightedLayer, WeightSpec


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
