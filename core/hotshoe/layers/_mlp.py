from torch import Tensor, nn

from hotshoe.layers._linear import Linear
from hotshoe.layers._model import ModelContext
from hotshoe.plugin import ActivationKind, ModelLoadError

_KINDS: dict[str, ActivationKind] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "tanh": "tanh",
    "sigmoid": "sigmoid",
}


def activation_kind(name: str) -> ActivationKind:
    """Return the kind of the activation function that transformers configs give this name."""
    if name not in _KINDS:
        raise ModelLoadError(f"the activation function {name!r} is not supported; these are: {', '.join(_KINDS)}")
    return _KINDS[name]


class Activation(nn.Module):
    """An activation function, by the name that transformers configs give it."""

    def __init__(self, context: ModelContext, name: str, *, gated: bool = False) -> None:
        super().__init__()
        self._kind = activation_kind(name)
        self._op = context.ops.gated_activation if gated else context.ops.activation

    def forward(self, x: Tensor) -> Tensor:
        return self._op(x, self._kind)


class MLP(nn.Module):
    def __init__(self, context: ModelContext, size: int, inner_size: int, activation: str, *, bias: bool) -> None:
        super().__init__()
        self.up_proj = Linear(context, size, inner_size, bias=bias, split="outputs")
        self.activation = Activation(context, activation)
        self.down_proj = Linear(context, inner_size, size, bias=bias, split="inputs")

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down_proj(self.activation(self.up_proj(x)))
        return result


class GatedMLP(nn.Module):
    def __init__(self, context: ModelContext, size: int, inner_size: int, activation: str, *, bias: bool) -> None:
        super().__init__()
        self.gate_up_proj = Linear(context, size, (inner_size, inner_size), bias=bias, split="outputs")
        self.activation = Activation(context, activation, gated=True)
        self.down_proj = Linear(context, inner_size, size, bias=bias, split="inputs")

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down_proj(self.activation(self.gate_up_proj(x)))
        return result
