"""The weights that no other adapter has taken, such as a layer's scale. They stay plain tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hotshoe.layers import ModelContext, WeightedLayer, WeightSpec
from hotshoe.plugin import Matrix, ModelLoadError
from hotshoe_models.fallback._adapters.base import Adapter, unloaded
from hotshoe_models.fallback._skeleton import OURS, Skeleton


class OtherWeightsAdapter(Adapter):
    @classmethod
    def recognises(cls, module: Any, skeleton: Skeleton) -> bool:
        return bool(unloaded(module))

    def stand_in(self, module: Any, skeleton: Skeleton) -> None:
        if isinstance(module, nn.Conv1d) and module.kernel_size[0] > 1:  # which no recurrent adapter has taken
            mixer = type(skeleton.whole.get_submodule(self.path.rpartition(".")[0])).__name__
            raise ModelLoadError(f"it has a recurrent layer of a kind that Hotshoe lacks ({mixer})")
        for name, tensor in unloaded(module).items():
            if sum(size > 1 for size in tensor.shape) > 2:
                raise ModelLoadError(f"{self.path}.{name} is a stack of matrices that no layer of ours takes")
            if not tensor.is_floating_point():
                raise ModelLoadError(f"{self.path}.{name} does not hold floats")
            delattr(module, name)
            module.register_buffer(name, torch.tensor(0.5).expand(tensor.shape))

    def install(self, module: Any, skeleton: Skeleton, context: ModelContext) -> None:
        shapes = {name: tuple(tensor.shape) for name, tensor in unloaded(module).items()}
        if shapes:
            module.add_module(f"{OURS}_others", _OtherWeights(context, module, shapes))
            skeleton.renames[f"{OURS}_others"] = ""


class _OtherWeights(WeightedLayer):
    """Loads a transformers module's tensors, and hands them over."""

    def __init__(self, context: ModelContext, owner: nn.Module, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__(context)
        self._owner = (owner,)  # in a tuple, or torch would adopt it as a child
        self._shapes = shapes

    def weight_specs(self) -> Sequence[WeightSpec]:
        return [WeightSpec(name, (shape,)) for name, shape in self._shapes.items()]

    def load(self, weights: Mapping[str, Tensor | Matrix]) -> None:
        for name, weight in weights.items():
            assert isinstance(weight, Tensor)
            delattr(self._owner[0], name)
            self._owner[0].register_buffer(name, weight)
