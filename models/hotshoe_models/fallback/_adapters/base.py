from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hotshoe.layers import ModelContext
from hotshoe.plugin import AttentionInputs
from hotshoe_models.fallback._skeleton import Skeleton


class Adapter:
    """Hands the work of one transformers module to our layers.

    A model is built twice. On the first copy the probe calls `stand_in` and runs a few tokens, during which an adapter
    may note what its module does. On the second, the same adapter's `install` is called. Either may raise
    ModelLoadError, with the reason as a clause.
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
