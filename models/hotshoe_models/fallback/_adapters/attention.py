"""Attention, through the function that transformers lets an engine supply."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from hotshoe.layers import Attention, ModelContext, Ranks
from hotshoe.plugin import AttentionSpec, ModelLoadError
from hotshoe_models.fallback._adapters.base import Adapter, BoundLayer, unloaded
from hotshoe_models.fallback._adapters.projections import Projections
from hotshoe_models.fallback._skeleton import OURS, PROBE, Skeleton

_FEATURES = {"s_aux": "sinks that are not its weights", "position_bias": "a position bias"}


class AttentionAdapter(Adapter):
    """Any module that has a config may call the attention function. The trial run shows which do."""

    layer_types = ("full_attention", "sliding_attention", "chunked_attention")
    spec: AttentionSpec | None = None
    _key_owner: "AttentionAdapter | None" = None
    """The earlier layer whose keys and values this one uses."""
    _lends_keys = False
    _is_first_run = True

    @classmethod
    def recognises(cls, module: Any, skeleton: Skeleton) -> bool:
        return hasattr(module, "config")

    def stand_in(self, module: Any, skeleton: Skeleton) -> None:
        def end_first_run(*_: Any) -> None:
            self._is_first_run = False

        vars(module)[PROBE] = self._observe
        skeleton.body.register_forward_hook(end_first_run)
        self._projections = Projections(self.path, module, skeleton)
        self._has_sinks = _give_up_sinks(module, skeleton)

    def install(self, module: Any, skeleton: Skeleton, context: ModelContext) -> None:
        if self.spec is None:
            return
        _give_up_sinks(module, skeleton)
        shares_keys = self._key_owner is not None or self._lends_keys
        if context.ranks.count == 1 or shares_keys or not self._projections.can_split(self.spec, context.ranks.count):
            context = replace(context, ranks=Ranks())
        if self._key_owner:
            # It writes the same keys to the owner's cache again, which asks nothing new of a backend.
            vars(module)[OURS] = getattr(skeleton.whole.get_submodule(self._key_owner.path), OURS)
        else:
            module.add_module(OURS, _BoundAttention(Attention(context, self.spec, sinks=self._has_sinks)))
        self._projections.install(module, self.spec, skeleton, context)

    def _observe(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> None:
        _, heads, tokens, size = query.shape
        kv_heads = key.shape[1]
        value_size = value.shape[-1]
        if self.spec and self._is_first_run:
            raise ModelLoadError("its layers attend more than once")
        if self._has_sinks and options.pop("s_aux", None) is not module.sinks:
            raise ModelLoadError("it applies its attention sinks in a way of its own")
        for name, option in options.items():
            if isinstance(option, Tensor) and name not in ("position_ids", "cache_position"):
                raise ModelLoadError(f"its attention has {_FEATURES.get(name, name)}")
        if not isinstance(mask, _Mask):
            raise ModelLoadError("it has an attention mask of its own")
        is_causal = getattr(module, "is_causal", True) and options.get("is_causal") is not False
        if not self.spec and is_causal == mask.sees(0, 1):  # later runs shuffle positions, which packs the mask
            raise ModelLoadError("its attention and its mask disagree on whether it is causal")
        if key.shape != (1, kv_heads, tokens, size) or value.shape[:3] != key.shape[:3] or value_size > size:
            raise ModelLoadError("its queries, keys and values differ in size")
        if self.spec:
            return
        scale = options.get("scaling")
        is_chunked = mask.is_chunked()
        self.mixes_tokens = True
        self.spec = AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            scale=size**-0.5 if scale is None else float(scale),
            causal=bool(is_causal),
            window=None if is_chunked else mask.window(),
            chunk=mask.local_size if is_chunked else None,
            soft_cap=options.get("softcap"),
            value_size=value_size if value_size < size else None,
        )
        owner = vars(key).setdefault(PROBE, self)
        is_alike = vars(value).setdefault(PROBE, self) is owner and owner.spec == self.spec
        if owner is not self and is_alike and not (self._has_sinks or owner._has_sinks):
            self._key_owner = owner
            owner._lends_keys = True


def _give_up_sinks(module: Any, skeleton: Skeleton) -> bool:
    if "sinks" not in unloaded(module):
        return False
    del module.sinks
    module.sinks = skeleton.placeholder()
    return True


class _BoundAttention(BoundLayer):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.add_module(OURS, attention)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mixed: Tensor = getattr(self, OURS).forward(query, key, value, self.inputs)
        return mixed


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    query, key, value = (_by_token(each) for each in (query, key, value))
    return getattr(module, OURS)(query, key, value).view(1, *query.shape[:2], -1), None


def _by_token(heads: Tensor) -> Tensor:
    """Map [1, heads, tokens, size] to [tokens, heads, size], with no gaps inside a token."""
    heads = heads[0].transpose(0, 1)
    return heads if heads.stride(2) == 1 and heads.stride(1) == heads.shape[2] else heads.contiguous()


def _attend_in_trial(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    vars(module)[PROBE](module, query, key, value, attention_mask, **options)
    groups = query.shape[1] // key.shape[1]
    mixed = (query + key.repeat_interleave(groups, dim=1))[..., : value.shape[-1]]
    return (mixed + value.repeat_interleave(groups, dim=1)).transpose(1, 2).contiguous(), None


class _Mask(Tensor):
    """A mask of transformers' making. Whatever a model does to it, but to slice all of it, gives a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    local_size: int | None
    allows: Callable[..., Any]

    def __getitem__(self, index: Any) -> Tensor:
        part = super().__getitem__(index)
        return self if part.shape == self.shape and part.data_ptr() == self.data_ptr() else part

    def is_chunked(self) -> bool:
        """Whether `local_size` is a chunk's, so that the token which starts the second cannot see the one before."""
        size = self.local_size or 0
        return size > 1 and not self.sees(size, size - 1)

    def sees(self, query: int, key: int) -> bool:
        return bool(self.allows(*torch.tensor([0, 0, query, key])))

    def window(self) -> int | None:
        """Return `AttentionSpec.window`. A two-sided mask also lets in the key that is just `local_size` away."""
        return self.local_size and self.local_size + self.sees(0, self.local_size)


def _mask_in_trial(
    *, q_length: int, mask_function: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> Tensor:
    if use_vmap:
        raise ModelLoadError("it has an attention mask of its own")
    mask = torch.zeros(1, 1, q_length, q_length).as_subclass(_Mask)
    mask.local_size = local_size
    mask.allows = mask_function
    return mask


AttentionInterface.register(OURS, _attend)
AttentionInterface.register(PROBE, _attend_in_trial)
AttentionMaskInterface.register(PROBE, _mask_in_trial)
