"""RMS and layer norms over the last axis."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotshoe.layers import ModelContext, WeightedLayer, WeightSpec
from hotshoe_models.fallback._adapters import trials
from hotshoe_models.fallback._adapters.base import Adapter, delegate_whole, takes_one_tensor, unloaded
from hotshoe_models.fallback._skeleton import Skeleton


class _Formula(NamedTuple):
    centres: bool
    eps: float
    offset: float
    """Added to the stored scale, as in Gemma."""


class NormAdapter(Adapter):
    """The trial run shows a norm's size, which one without weights does not state."""

    _sizes: set[int]

    @classmethod
    def recognises(cls, module: Any, skeleton: Skeleton) -> bool:
        is_leaf = next(module.children(), None) is None
        is_whole = module.state_dict().keys() == unloaded(module).keys() <= {"weight", "bias"} if is_leaf else False
        return is_whole and "Norm" in type(module).__name__ and takes_one_tensor(module)

    def stand_in(self, module: Any, skeleton: Skeleton) -> None:
        self._shapes = {name: tuple(tensor.shape) for name, tensor in unloaded(module).items()}
        self._trial_module = module
        self._sizes = set()
        module.register_forward_hook(lambda _, __, output: self._sizes.add(output.shape[-1]))

    def install(self, module: Any, skeleton: Skeleton, context: ModelContext) -> None:
        if len(self._sizes) != 1 or unloaded(module).keys() != self._shapes.keys():
            return
        (size,) = self._sizes
        if all(shape == (size,) for shape in self._shapes.values()) and (formula := self._find_formula(size)):
            delegate_whole(module, _Norm(context, size, formula, list(self._shapes)), skeleton)

    def _find_formula(self, size: int) -> _Formula | None:
        module = self._trial_module
        weights = {name: trials.noise(size, seed=seed) for seed, name in enumerate(self._shapes, 1)}
        x = trials.samples(size)
        found = trials.call_with(module, weights, x[None])
        epsilons = [value for name, value in vars(module).items() if "eps" in name and isinstance(value, float)]
        for formula in (_Formula(each, eps, offset) for eps in epsilons for each in (False, True) for offset in (0, 1)):
            scale = weights.get("weight", torch.ones(size)) + formula.offset
            if formula.centres:
                expected = trials.OPS.layer_norm(x, scale, weights.get("bias", torch.zeros(size)), formula.eps)
            else:
                expected = trials.OPS.rms_norm(x, scale, formula.eps)
            if trials.same(found, expected[None]):
                return formula
        return None


class _Norm(WeightedLayer):
    weight: Tensor
    bias: Tensor

    def __init__(self, context: ModelContext, size: int, formula: _Formula, stored: Sequence[str]) -> None:
        super().__init__(context)
        self._size = size
        self._formula = formula
        self._stored = stored

    def weight_specs(self) -> Sequence[WeightSpec]:
        return [WeightSpec(name, ((self._size,),)) for name in self._stored]

    def after_loading(self) -> None:
        zeros = torch.zeros(self._size, dtype=self.context.precision.activations).to(self.context.device)
        self.load({"weight": getattr(self, "weight", zeros + 1) + self._formula.offset})
        if self._formula.centres and "bias" not in self._stored:
            self.load({"bias": zeros})

    def forward(self, x: Tensor) -> Tensor:
        # Heads often come before tokens in shape but not in memory, and flattening them so would copy them.
        if x.ndim == 4 and x.stride(1) < x.stride(2):
            return self.forward(x.transpose(1, 2)).transpose(1, 2)
        rows = x.reshape(-1, self._size).to(self.weight.dtype)
        if self._formula.centres:
            normed = self.context.ops.layer_norm(rows, self.weight, self.bias, self._formula.eps)
        else:
            normed = self.context.ops.rms_norm(rows, self.weight, self._formula.eps)
        return normed.view(x.shape).to(x.dtype)
