import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hotshoe.layers import ModelContext
from hotshoe.plugin import AttentionInputs
from hotshoe_models.fallback._skeleton import OURS, Skeleton


class Adapter:
    """Hands the work of one transformers module to our layers.

    A model is built twice. On the first copy the probe calls `stand_in` and runs a few tokens, during which an adapter
    may note what its module does. On the second, the same adapter's `install` is called. Either may raise
    ModelLoadError, with the reason as a clause.

    One that is only there for speed recognises a module by testing it, and leaves any other to transformers' code.
    """

    layer_types: ClassVar[tuple[str, ...]] = ()
    """The entries of a config's `layer_types` that this kind of adapter serves."""
    mixes_tokens = False
    """Whether the module is one through which a token sees others. Every layer must have one."""

    def __init__(self, path: str) -> None:
        self.path = path

    @classmethod
    def recognises(cls, module: Any, skeleton: Skeleton) -> bool:
        raise NotImplementedError

    def stand_in(self, module: Any, skeleton: Skeleton) -> None:
        """Make the module run with no weights. Each token's result must depend on that token alone."""

    def install(self, module: Any, skeleton: Skeleton, context: ModelContext) -> None:
        """Give the module's work to our layers, by `skeleton.replace` or as its child named `OURS`."""
        raise NotImplementedError


class BoundLayer(nn.Module):
    """A module that is handed its share of each step, because transformers passes all layers the same arguments.

    It holds one layer of ours that has a cache. Picking that by a layer's number would keep the layers from sharing a
    compiled graph.
    """

    inputs: AttentionInputs


class StandIn(nn.Module):
    """Stands in for a matrix: some function of each row, tame enough that rounding does not grow with depth."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self._columns = torch.arange(outputs)

    def forward(self, x: Tensor) -> Tensor:
        picked = x[:, self._columns % x.shape[1]] / 4 if x.ndim == 2 else x[:, None] * self._columns.cos()
        return (picked + self._columns.sin()).tanh()


def delegate_whole(module: nn.Module, layer: nn.Module, skeleton: Skeleton) -> None:
    """Have `layer` do all of a module's work. The module stays, since its parent may read its attributes."""
    for each in module.modules():
        give_up_weights(each, skeleton)
    module.add_module(OURS, layer)
    override_forward(module, _call_ours)


def give_up_weights(module: nn.Module, skeleton: Skeleton) -> None:
    """Put placeholders for a module's own weights, so that no later adapter takes them."""
    for name in unloaded(module):
        delattr(module, name)
        setattr(module, name, skeleton.placeholder())


def unloaded(module: nn.Module) -> dict[str, Tensor]:
    """Return those of a module's own weights that no adapter has taken."""
    own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return {name: tensor for name, tensor in own if tensor.is_meta}


def override_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    kind: type = type(module)
    module.__class__ = _with_forward(kind, forward)


@cache
def _with_forward(kind: type, forward: Callable[..., Any]) -> type:
    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})


def _call_ours(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, OURS)(*args, *kwargs.values())


def takes_one_tensor(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1
