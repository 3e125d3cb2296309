"""The two parts of Llama 4 that transformers offers no interface for."""

from typing import Any

import torch
from torch import Tensor, nn

from hotshoe.layers import ExpertNames, ModelContext
from hotshoe.plugin import ExpertsSpec, ModelLoadError, RoutingSpec
from hotshoe_models.fallback._adapters import trials
from hotshoe_models.fallback._adapters.base import Adapter, delegate_whole, override_forward
from hotshoe_models.fallback._adapters.experts import ExpertsStandIn, find_activation, install_experts
from hotshoe_models.fallback._skeleton import OURS, Skeleton


class QueryTemperatureAdapter(Adapter):
    """Layers without RoPE scale each query by its position, which transformers takes to be its row."""

    @classmethod
    def recognises(cls, module: Any, skeleton: Skeleton) -> bool:
        return bool(getattr(module, "attn_temperature_tuning", False)) and not module.use_rope

    def stand_in(self, module: Any, skeleton: Skeleton) -> None:
        if hasattr(module, "qk_norm"):
            raise ModelLoadError("it scales its queries after a norm")

    def install(self, module: Any, skeleton: Skeleton, context: ModelContext) -> None:
        temperature = _Temperature(module.floor_scale, module.attn_scale)
        module.attn_temperature_tuning = False
        skeleton.body.register_forward_pre_hook(temperature.note_positions, with_kwargs=True)
        module.q_proj.register_forward_hook(temperature.scale)


class _Temperature:
    def __init__(self, period: int, strength: float) -> None:
        self._period = period
        self._strength = strength

    def note_positions(self, _: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        periods = ((kwargs["position_ids"].float() + 1) / self._period).floor()
        self._scales: Tensor = (torch.log1p(periods) * self._strength + 1)[..., None]

    def scale(self, _: nn.Module, __: Any, queries: Tensor) -> Tensor:
        return (queries * self._scales).to(queries.dtype)


class Llama4MixtureAdapter(Adapter):
    """transformers runs every expert on every token, with inputs of zero for those not chosen."""

    @classmethod
    def recognises(cls, module: Any, skeleton: Skeleton) -> bool:
        return type(module).__name__ == "Llama4TextMoe" and not hasattr(module.experts, OURS)

    def stand_in(self, module: Any, skeleton: Skeleton) -> None:
        experts = module.experts
        count, inner_size, size = experts.down_proj.shape
        sizes = ExpertsSpec(count=count, chosen=module.top_k, size=size, inner_size=inner_size, scales_input=True)
        self._spec, _ = find_activation(experts, lambda x: experts.act_fn(x[:, :inner_size]) * x[:, inner_size:], sizes)
        delegate_whole(experts, ExpertsStandIn(), skeleton)
        module.route = trials.OPS.route
        override_forward(module, _mix)

    def install(self, module: Any, skeleton: Skeleton, context: ModelContext) -> None:
        install_experts(f"{self.path}.experts", self._spec, ExpertNames(transposed=True), skeleton, context, bias=False)
        module.route = context.ops.route
        override_forward(module, _mix)


def _mix(module: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden.reshape(-1, hidden.shape[-1])
    logits = getattr(module.router, OURS)(x)
    chosen = module.route(logits, RoutingSpec(chosen=module.top_k, scoring="sigmoid"), None)
    return module.shared_expert(x) + module.experts(x, *chosen), logits
