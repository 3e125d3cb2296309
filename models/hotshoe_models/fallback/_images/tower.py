"""A wrapper's image tower and projector, run by transformers' code on our matrices and attention."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from hotshoe.layers import Linear, ModelContext, WholeImageEncoder
from hotshoe.plugin import AttentionBackend, AttentionSpec, ModelLoadError, StepSize
from hotshoe.portable import blank_pooling_step
from hotshoe_models.fallback._adapters.matrices import delegate
from hotshoe_models.fallback._adapters.other_weights import OtherWeightsAdapter
from hotshoe_models.fallback._images.processor import TransformersProcessor
from hotshoe_models.fallback._skeleton import OURS, Skeleton

_TOWER = f"{OURS}_tower"
# Beside a layer's widest product, and a copy of it: positions, norms, queries, keys and values at the tower's width.
_HIDDEN_STATES_ALIVE = 12
# Towers that make masks have images of no more patches than this. The others' masks would dwarf all else.
_MOST_MASKED_PATCHES = 12_100


def tower_owner(skeleton: Skeleton) -> tuple[str, Any]:
    """Return the path and the module of the innermost model that turns images into features."""
    owners = [(path, each) for path, each in skeleton.whole.named_modules() if hasattr(each, "get_image_features")]
    owners = [(path, each) for path, each in owners if skeleton.body in each.modules()]
    if not owners:
        raise ModelLoadError("transformers does not let its tower run by itself")
    return owners[-1]


class Tower(WholeImageEncoder):
    """Gives each feature for the decoder's input, followed by those for its first `deepstack_levels` layers."""

    def __init__(
        self,
        skeleton: Skeleton,
        context: ModelContext,
        processor: TransformersProcessor,
        *,
        deepstack_levels: int,
        values_per_feature: float,
    ) -> None:
        super().__init__(context, processor, hidden_size=(1 + deepstack_levels) * skeleton.config.hidden_size)
        self._deepstack_levels = deepstack_levels
        self._values_per_feature = values_per_feature
        self._most_features = processor.most_features()
        path, owner = tower_owner(skeleton)
        self._tower = _without_decoder(owner, skeleton)
        self._measure(owner.config)
        skeleton.renames["_tower"] = path
        names = [*self._tower._modules, *self._tower._parameters]
        self.paths = [f"{path}.{name}".lstrip(".") for name in names]
        """What it holds of the whole model."""
        self._attention = _TowerAttention(context.attention)
        for part in self._tower.children():
            if isinstance(part, PreTrainedModel):
                skeleton.compute_constants(part)
        for module in list(self._tower.modules()):
            self._install(module, skeleton)

    def encode(self, inputs: Mapping[str, Tensor]) -> Tensor:
        dtype = self.context.precision.activations
        typed = {name: each.to(dtype) if each.is_floating_point() else each for name, each in inputs.items()}
        try:
            with self.context.device:  # for the indices that some towers would make on the host
                output = self._tower.get_image_features(**typed, return_dict=True)
        finally:
            self._attention.forget()
        levels = [output.pooler_output]
        if self._deepstack_levels:
            levels += output.deepstack_features
        features = [torch.cat([each.reshape(-1, each.shape[-1]) for each in level]) for level in levels]
        return torch.cat(features, dim=1).to(dtype)

    def workspace_bytes(self, size: StepSize) -> int:
        features = min(self._most_features, size.context)
        values = math.ceil(features * self._values_per_feature)
        patches = values // self._values_per_patch
        largest = StepSize(tokens=patches, sequences=1, context=patches)
        attention = self.context.attention.workspace_bytes(self._spec, largest)
        mask = 2 * min(patches, _MOST_MASKED_PATCHES) ** 2
        activations = patches * self._activations_per_patch + mask + 3 * features * self.hidden_size
        return attention + 2 * 4 * values + activations * self.context.precision.activations.itemsize

    def _measure(self, config: Any) -> None:
        """Find the sizes that the memory plan needs."""
        vision = config.vision_config
        width = getattr(vision, "embed_dim", None) or vision.hidden_size
        heads = vision.num_attention_heads
        self._spec = AttentionSpec(heads=heads, kv_heads=heads, head_size=width // heads, scale=1.0)
        sides = vision.patch_size if isinstance(vision.patch_size, list | tuple) else [vision.patch_size] * 2
        self._values_per_patch: int = 3 * math.prod(sides) * getattr(vision, "temporal_patch_size", 1)
        linears = [each for each in self._tower.modules() if isinstance(each, nn.Linear) and each.in_features == width]
        widest = width + max((each.out_features for each in linears), default=0)
        self._activations_per_patch: int = 2 * widest + _HIDDEN_STATES_ALIVE * width
        if getattr(config, "vision_feature_layer", None) is not None:  # every layer's result is kept
            self._activations_per_patch += vision.num_hidden_layers * width

    def _install(self, module: Any, skeleton: Skeleton) -> None:
        # Subclasses, embeddings and convolutions keep plain weights, since towers read those directly.
        if type(module) is nn.Linear:
            linear = Linear(self.context, module.in_features, module.out_features, bias=module.bias is not None)
            delegate(module, linear, skeleton)
        if OtherWeightsAdapter.recognises(module, skeleton):
            OtherWeightsAdapter("").install(module, skeleton, self.context)
        if isinstance(module, PreTrainedModel):  # which asks its first parameter for its type and device
            module.register_parameter(_TOWER + "_type", nn.Parameter(skeleton.placeholder(), requires_grad=False))
        config = getattr(module, "config", None)
        if config is not None and config is not self._tower.config and config is not skeleton.config:
            config._attn_implementation = _TOWER
            vars(module)[_TOWER] = self._attention


def _without_decoder(owner: Any, skeleton: Skeleton) -> Any:
    """Return a copy of a model that has only its parts for images."""

    def is_for_images(name: str, part: nn.Module) -> bool:
        return "audio" not in name and not {skeleton.body, skeleton.output_projection} & set(part.modules())

    shell = copy.copy(owner)
    shell._modules = {name: part for name, part in owner.named_children() if is_for_images(name, part)}
    shell._parameters = dict(owner._parameters)
    shell._buffers = dict(owner._buffers)
    return shell


class _TowerAttention:
    """Attends by the platform's `cacheless`, a sequence at a time. Only where some keys are masked, it uses torch's."""

    def __init__(self, backend: AttentionBackend[Any]) -> None:
        self._backend = backend
        self.forget()

    def forget(self) -> None:
        self._prepared: tuple[int, Any] = (0, None)
        self._last_mask: tuple[Tensor | None, bool] = (None, False)

    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
    ) -> Tensor:
        if unknown := [name for name in ("softcap", "s_aux", "position_bias") if options.get(name) is not None]:
            raise NotImplementedError(f"an image tower's attention cannot have {unknown[0]}")
        causal = options.get("is_causal", getattr(module, "is_causal", False))
        is_plain = query.shape[2:] == key.shape[2:] == value.shape[2:] and not causal and not self._hides_keys(mask)
        if not is_plain:
            return sdpa_attention_forward(module, query, key, value, mask, **{**options, "is_causal": causal})[0]
        _, heads, tokens, size = query.shape
        scale = options.get("scaling") or size**-0.5
        spec = AttentionSpec(heads=heads, kv_heads=key.shape[1], head_size=size, scale=float(scale), causal=False)
        if tokens != self._prepared[0]:
            self._prepared = tokens, self._backend.prepare(blank_pooling_step([tokens]))
        mixed = []
        for sequence in zip(query, key, value, strict=True):
            queries, keys, values = (each.transpose(0, 1).contiguous() for each in sequence)
            mixed.append(self._backend.cacheless(queries, keys, values, self._prepared[1], spec))
        return torch.stack(mixed)

    def _hides_keys(self, mask: Tensor | None) -> bool:
        if mask is not None and mask is not self._last_mask[0]:  # all layers get the same one
            self._last_mask = mask, bool(not mask.all() if mask.dtype == torch.bool else mask.any())
        return mask is not None and self._last_mask[1]


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    return vars(module)[_TOWER](module, query, key, value, attention_mask, **options), None


AttentionInterface.register(_TOWER, _attend)
AttentionMaskInterface.register(_TOWER, sdpa_mask)
