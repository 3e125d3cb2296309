"""Finds out what a wrapper does between its image tower and its decoder, and whether we can do the same.

The wrapper runs one prompt with made-up features in place of the tower's, and is stopped as it calls the decoder.
"""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from hotshoe.plugin import ModelLoadError
from hotshoe_models.fallback._images.processor import TransformersProcessor
from hotshoe_models.fallback._images.tower import tower_owner
from hotshoe_models.fallback._skeleton import Skeleton

_IMAGE_SIZE = (180, 120)
_UNDERSTOOD = ("inputs_embeds", "attention_mask", "position_ids", "cache_position", "per_layer_inputs")
_DEEPSTACK = ("visual_pos_masks", "deepstack_visual_embeds")
ANY_LAYER = "any"


class ImageFindings(NamedTuple):
    """What the probe has learnt about a wrapper."""

    position_axes: int
    """0 for ordinary positions."""
    deepstack_levels: int
    """How many of the decoder's first layers have features from inside the tower added to their results."""
    per_layer_inputs: bool
    """Whether each layer has an embedding of its own, as in Gemma 4."""
    two_sided_layers: set[str]
    """The layer types in which an image's tokens all see each other, or `ANY_LAYER`."""
    values_per_feature: float
    """How many numbers go into the tower for each feature that comes out."""


@torch.no_grad()
def probe_images(config: Any, processor: TransformersProcessor) -> ImageFindings:
    """Raise ModelLoadError, with the reason as a clause, unless `ImageInputs` would do what the wrapper does."""
    skeleton = _hollow(config)
    from PIL import Image

    batch = processor.process(Image.new("RGB", _IMAGE_SIZE, "grey"))
    del batch["text_replacement_offsets"]
    is_image = batch["input_ids"][0] == processor.placeholder_id
    levels = len(getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", None) or ())
    features = torch.linspace(2, 3, (1 + levels) * int(is_image.sum()) * skeleton.config.hidden_size)
    features = features.view(1 + levels, -1, skeleton.config.hidden_size)
    try:
        given = _decoder_arguments(skeleton, processor, batch, features, as_list=True)
    except (TypeError, AttributeError):  # its tower gives one tensor for all images
        given = _decoder_arguments(skeleton, processor, batch, features, as_list=False)

    if unknown := sorted(given.keys() - {*_UNDERSTOOD, *_DEEPSTACK}):
        raise ModelLoadError(f"its decoder takes {unknown[0]} with an image")
    text_ids = batch["input_ids"].masked_fill(is_image, filler_id(skeleton.config))
    embeddings = skeleton.words(text_ids).masked_scatter(is_image[None, :, None], features[0])
    _require_equal(given.get("inputs_embeds"), embeddings, "embeddings")
    if "per_layer_inputs" in given:
        body: Any = skeleton.body
        _require_equal(given["per_layer_inputs"], body.get_per_layer_inputs(text_ids, None), "embeddings")
    if deepstack := given.get("deepstack_visual_embeds", ()):
        _require_equal(torch.stack(deepstack), features[1:], "features for later layers")
    return ImageFindings(
        position_axes=_position_axes(given.get("position_ids"), processor, batch, is_image),
        deepstack_levels=len(deepstack),
        per_layer_inputs="per_layer_inputs" in given,
        two_sided_layers=_two_sided_layers(given.get("attention_mask"), is_image, skeleton.config),
        values_per_feature=max(map(torch.numel, processor.tower_inputs(batch).values())) / int(is_image.sum()),
    )


def filler_id(text_config: Any) -> int:
    """Return the token that is looked up in place of an image's."""
    return max(0, getattr(text_config, "pad_token_id", None) or 0)


def _hollow(config: Any) -> Skeleton:
    """Build the model on the host, with weights that take no memory and embeddings that are a formula."""

    def embed(width: int, ids: Tensor) -> Tensor:
        return (ids[..., None] + torch.arange(width)).sin()

    skeleton = Skeleton(config, torch.device("cpu"), torch.float32, "eager")
    for module in skeleton.whole.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.zeros(()).expand(weight.shape), requires_grad=False))
        if isinstance(module, nn.Embedding):
            vars(module)["forward"] = partial(embed, module.embedding_dim)
    return skeleton


class _ReachedDecoderError(Exception):
    """Stops the wrapper. Its argument is the decoder's keywords."""


def _decoder_arguments(
    skeleton: Skeleton, processor: TransformersProcessor, batch: Mapping[str, Any], features: Tensor, *, as_list: bool
) -> dict[str, Any]:
    """Return the tensors that the wrapper passes to its decoder, by name."""

    def tower(*args: Any, **kwargs: Any) -> Any:
        passed = {id(each) for each in (*args, *kwargs.values()) if isinstance(each, Tensor)}
        if passed != set(map(id, processor.tower_inputs(batch).values())):
            raise ModelLoadError("its tower takes other inputs than its processor makes")
        first, *deeper = ([level] if as_list else level[None] for level in features.clone())
        output: Any = BaseModelOutputWithPooling(pooler_output=first)  # type: ignore[arg-type]
        output.deepstack_features = deeper
        return output

    def decoder(**kwargs: Any) -> None:
        raise _ReachedDecoderError(kwargs)

    _, owner = tower_owner(skeleton)
    named = inspect.signature(type(skeleton.body).forward).parameters
    vars(owner)["get_image_features"] = tower
    vars(skeleton.body)["forward"] = decoder
    try:
        owner(**batch, use_cache=False)
    except _ReachedDecoderError as reached:
        given = reached.args[0].items()
        return {name: each for name, each in given if name in named and isinstance(each, Tensor | list | dict)}
    raise ModelLoadError("it never calls its decoder")


def _require_equal(found: Tensor | None, expected: Tensor, what: str) -> None:
    if found is None or not torch.equal(found, expected):
        raise ModelLoadError(f"it has its own way of making {what} from an image")


def _position_axes(
    found: Tensor | None, processor: TransformersProcessor, batch: Mapping[str, Any], is_image: Tensor
) -> int:
    positions = torch.arange(len(is_image))
    shifts = processor.position_shifts(batch)
    if shifts is None:
        _require_equal(positions[None] if found is None else found, positions[None], "positions")
        return 0
    offsets = positions - is_image.int().argmax()
    added = torch.from_numpy(shifts)[offsets.clamp(0, len(shifts) - 1)] * (offsets >= 0)[:, None]
    _require_equal(found, (positions + added.T)[:, None], "positions")
    return int(shifts.shape[1])


def _two_sided_layers(masks: Tensor | Mapping[str, Tensor] | None, is_image: Tensor, text_config: Any) -> set[str]:
    positions = torch.arange(len(is_image))
    distances = positions[:, None] - positions
    runs = (~is_image).cumsum(0)
    in_one_run = (runs[:, None] == runs) & is_image[:, None] & is_image
    found = set()
    for layer_type, mask in (masks if isinstance(masks, Mapping) else {ANY_LAYER: masks}).items():
        # Where no token sees ahead, the mask is the decoder's own, which the probe for text has checked.
        if mask is None or mask.ndim != 4 or not (mask[0, 0] == 0).triu(1).any():
            continue
        expected = (distances >= 0) | in_one_run
        if layer_type == "sliding_attention":
            expected &= distances < text_config.sliding_window
        _require_equal(mask[0, 0] == 0, expected, "an attention mask")
        found.add(layer_type)
    return found
