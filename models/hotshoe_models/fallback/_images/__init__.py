"""Images for any wrapper whose tower's features take the place of tokens in its decoder."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from hotshoe.layers import Attention, ModelContext, SideBuffer
from hotshoe.plugin import Batch, ConfigurationError, GenerationStep, ModelLoadError, Step
from hotshoe_models.fallback._images.probe import ANY_LAYER, ImageFindings, filler_id, probe_images
from hotshoe_models.fallback._images.processor import TransformersProcessor
from hotshoe_models.fallback._images.tower import Tower, tower_owner
from hotshoe_models.fallback._skeleton import OURS, Skeleton

_logger = logging.getLogger("hotshoe")


def image_inputs(config: Any, skeleton: Skeleton, context: ModelContext) -> "ImageInputs | None":
    """Set up a wrapper's images, once its decoder has our layers. A model whose images cannot run still serves text."""
    if context.image_options is None or context.folder is None or getattr(config, "vision_config", None) is None:
        return None
    try:
        _, owner = tower_owner(skeleton)
        processor = TransformersProcessor.load(context.folder, context.image_options, type(owner), config)
        findings = probe_images(config, processor)
        return ImageInputs(skeleton, context, replace(processor, two_sided=bool(findings.two_sided_layers)), findings)
    except ConfigurationError:
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, ModelLoadError) else f"of {type(error).__name__}: {error}"
        _logger.warning("this %s takes only text, because %s", config.architectures[0], " ".join(reason.split()))
        return None


class ImageInputs(nn.Module):
    """Makes the decoder's arguments as the wrapper would, with the same operations whether a step has images or not."""

    def __init__(
        self, skeleton: Skeleton, context: ModelContext, processor: TransformersProcessor, findings: ImageFindings
    ) -> None:
        super().__init__()
        self._findings = findings
        self._decoder: tuple[Any, Any] = (skeleton.body, skeleton.words)  # a tuple, or torch would adopt them
        self._width: int = skeleton.config.hidden_size
        self._filler_id = filler_id(skeleton.config)
        self._encoder = Tower(
            skeleton,
            context,
            processor,
            deepstack_levels=findings.deepstack_levels,
            values_per_feature=findings.values_per_feature,
        )
        self.paths = self._encoder.paths
        skeleton.renames.update(_images="", _encoder="")
        if axes := findings.position_axes:
            self._position_shifts = SideBuffer(context, partial(_position_shifts, axes), row_shape=(axes,))
        if findings.deepstack_levels:
            # Its own method picks the images' rows by a mask. Ours are zero elsewhere.
            vars(skeleton.body)["_deepstack_process"] = lambda hidden, _, features: hidden + features
        if findings.two_sided_layers:
            self._lookahead = SideBuffer(context, _lookahead)
            for attention in _attention_layers(skeleton, findings.two_sided_layers):
                attention.look_ahead(self._lookahead.forward)

    def forward(self, batch: Batch) -> dict[str, Any]:
        body, words = self._decoder
        is_image = batch.token_ids < 0
        text_ids = batch.token_ids.masked_fill(is_image, self._filler_id)[None]
        features = self._encoder.table.index_select(0, (-batch.token_ids).clamp(min=0))
        arguments: dict[str, Any] = {
            "inputs_embeds": torch.where(is_image[:, None], features[:, : self._width], words(text_ids)),
            "position_ids": batch.positions.long()[None],
        }
        if self._findings.position_axes:
            shifted = batch.positions[:, None] + self._position_shifts(batch.positions)
            arguments["position_ids"] = shifted.long().T[:, None]
        if self._findings.per_layer_inputs:
            arguments["per_layer_inputs"] = body.get_per_layer_inputs(text_ids, None)
        if self._findings.deepstack_levels:
            deeper = torch.where(is_image[:, None], features[:, self._width :], 0)
            arguments["deepstack_visual_embeds"] = deeper.split(self._width, dim=1)
        return arguments


def _attention_layers(skeleton: Skeleton, layer_types: set[str]) -> list[Attention]:
    found = []
    for path, layer in skeleton.body.named_modules():
        if isinstance(layer, Attention):
            owner = skeleton.body.get_submodule(path.partition(f".{OURS}")[0])
            if ANY_LAYER in layer_types or skeleton.config.layer_types[owner.layer_idx] in layer_types:
                found.append(layer)
    if not found:
        raise ModelLoadError("the layers in which its images attend in both directions cannot be found")
    return found


def _position_shifts(axes: int, step: Step) -> NDArray[np.int32]:
    shifts = step.position_shifts if isinstance(step, GenerationStep) else None
    return np.empty((0, axes), np.int32) if shifts is None else shifts


def _lookahead(step: Step) -> NDArray[np.int32]:
    """Count, for each token of an image, those of the same image that follow it without a break."""
    rows = np.arange(len(step.token_ids), dtype=np.int32)
    is_image = step.token_ids < 0
    goes_on = is_image & np.append(is_image[1:], False)
    goes_on[np.cumsum(step.query_lens) - 1] = False
    (last_rows,) = np.nonzero(~goes_on)
    counts: NDArray[np.int32] = (last_rows[np.searchsorted(last_rows, rows)] - rows).astype(np.int32)
    return counts
