"""Attention, through the function that transformers lets an engine supply."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from hotshoe.layers import Attention, ModelContext
from hotshoe.plugin import AttentionSpec, ModelLoadError
from hotshoe_models.fallback._adapters.base import Adapter, BoundLayer
from hotshoe_models.fallback._skeleton import OURS, PROBE, Skeleton

_FEATURES = {"s_aux": "sinks", "position_bias": "a position bias"}


class AttentionAdapter(Adapter):
    """Any module that has a config may call the attention function. The trial run shows which do."""

    layer_types = ("full_attention", "sliding_attention")
    spec: AttentionSpec | None = None

    @classmethod
    def recognises(cls, module: Any, skeleton: Skeleton) -> bool:
        return hasattr(module, "config")

    def stand_in(self, module: Any, skeleton: Skeleton) -> None:
        def reset(*_: Any) -> None:
            self._calls = 0

        vars(module)[PROBE] = self._observe
        skeleton.body.register_forward_pre_hook(reset)

    def install(self, module: Any, skeleton: Skeleton, context: ModelContext) -> None:
        if self.spec:
            module.add_module(OURS, _BoundAttention(context, self.spec))

    def _observe(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> None:
        _, heads, tokens, size = query.shape
        kv_heads = key.shape[1]
        self._calls += 1
        if self._calls > 1:
            raise ModelLoadError("its layers attend more than once")
        for name, option in options.items():
            if isinstance(option, Tensor) and name not in ("position_ids", "cache_position"):
                raise ModelLoadError(f"its attention has {_FEATURES.get(name, name)}")
        if not hasattr(mask, "hotshoe_window"):
            raise ModelLoadError("it has an attention mask of its own")
        if not getattr(module, "is_causal", True) or options.get("is_causal") is False:
            raise ModelLoadError("its attention is not causal")
        if key.shape != value.shape or key.shape != (1, kv_heads, tokens, size):
            raise ModelLoadError("its queries, keys and values differ in size")
        scale = options.get("scaling")
        self.mixes_tokens = True
        self.spec = AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            scale=size**-0.5 if scale is None else float(scale),
            window=mask.hotshoe_window,
            soft_cap=options.get("softcap"),
        )


class _BoundAttention(BoundLayer):
    def __init__(self, context: ModelContext, spec: AttentionSpec) -> None:
        super().__init__()
        self.attention = Attention(context, spec)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.attention.forward(query, key, value, self.inputs)


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    query, key, value = (each[0].transpose(0, 1).contiguous() for each in (query, key, value))
    return getattr(module, OURS)(query, key, value).view(1, *query.shape), None


def _attend_in_trial(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    vars(module)[PROBE](module, query, key, value, attention_mask, **options)
    groups = query.shape[1] // key.shape[1]
    return (query + (key + value).repeat_interleave(groups, dim=1)).transpose(1, 2).contiguous(), None


def _mask_in_trial(*, q_length: int, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Tensor:
    if use_vmap:
        raise ModelLoadError("it has an attention mask of its own")
    mask = torch.zeros(1, 1, q_length, q_length)
    mask.hotshoe_window = local_size  # type: ignore[attr-defined]  # lost if the model does anything to the mask
    return mask


AttentionInterface.register(OURS, _attend)
AttentionInterface.register(PROBE, _attend_in_trial)
AttentionMaskInterface.register(PROBE, _mask_in_trial)
