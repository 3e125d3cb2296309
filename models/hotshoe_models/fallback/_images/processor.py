"""The host's side of images, by the checkpoint's transformers processor on Pillow."""

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from transformers.models.auto import processing_auto
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from hotshoe.layers import ImageProcessor, ProcessedImage
from hotshoe.plugin import ConfigurationError, ModelLoadError
from hotshoe_models.fallback._images.pixtral import PixtralProcessor

if TYPE_CHECKING:
    from PIL.Image import Image

_LARGEST_SIDE = 8192


@dataclass(frozen=True, kw_only=True)
class TransformersProcessor(ImageProcessor):
    """Makes an image into the text and the arrays that a transformers model expects."""

    marker: str
    placeholder: str
    placeholder_id: int
    processor: Any = field(compare=False, repr=False)  # ranks compare theirs, and it has no equality
    options: Mapping[str, Any]
    model_class: Any
    """The class that has `get_image_features`, and for positions with several axes `get_rope_index`."""
    config: Any = field(compare=False, repr=False)
    two_sided: bool = False

    @classmethod
    def load(cls, folder: Path, options: Mapping[str, Any], model_class: Any, config: Any) -> "TransformersProcessor":
        processor = _load_processor(folder, options, config)
        return cls(
            marker=processor.image_token,
            placeholder=processor.tokenizer.convert_ids_to_tokens(config.image_token_id),
            placeholder_id=config.image_token_id,
            processor=processor,
            # The image processor has them all. These are the ones that the processor's defaults would override.
            options={name: options[name] for name in options.keys() & getattr(processor, "images_kwargs", {}).keys()},
            model_class=model_class,
            config=config,
        )

    def expand(self, image: "Image", index: int) -> ProcessedImage:
        batch = self.process(image)
        (replaced,) = batch.pop("text_replacement_offsets")[0]
        if self.placeholder not in replaced["replacement"]:
            raise ValueError(f"at {image.width} by {image.height} it is too small or too narrow for this model")
        return ProcessedImage(
            text=replaced["replacement"],
            inputs={name: tensor.numpy() for name, tensor in self.tower_inputs(batch).items()},
            position_shifts=self.position_shifts(batch),
            two_sided=self.two_sided,
        )

    def process(self, image: "Image") -> dict[str, Any]:
        """Return the model's arguments for a prompt of this image between two words."""
        batch = self.processor(
            text=f"a {self.marker} b",
            images=[image],
            images_kwargs=dict(self.options),
            add_special_tokens=False,
            return_text_replacement_offsets=True,
            return_tensors="pt",
        )
        return dict(batch)

    def tower_inputs(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        return _arguments_of(self.model_class.get_image_features, batch)

    def position_shifts(self, batch: Mapping[str, Any]) -> NDArray[np.int32] | None:
        if not hasattr(self.model_class, "get_rope_index"):
            return None
        # It reads only the config, so the model needs no layers.
        model = self.model_class.__new__(self.model_class)
        vars(model)["config"] = self.config
        positions, _ = model.get_rope_index(**_arguments_of(model.get_rope_index, batch))
        (places,) = torch.where(batch["input_ids"][0] == self.placeholder_id)
        shifts: Tensor = positions[:, 0] - torch.arange(positions.shape[-1])
        return shifts[:, places[0] : places[-1] + 2].T.int().numpy()

    def most_features(self) -> int:
        """Say how many placeholders the largest image gets."""
        sizes = [(_LARGEST_SIDE, _LARGEST_SIDE)]
        return int(self.processor._get_num_multimodal_tokens(image_sizes=sizes, **self.options).num_image_tokens[0])


def _arguments_of(function: Any, batch: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: batch[name] for name in inspect.signature(function).parameters if name in batch}


def _load_processor(folder: Path, options: Mapping[str, Any], config: Any) -> Any:
    """Load a processor without its parts for video and audio, which would need torchvision and more."""
    if not any((folder / name).is_file() for name in ("processor_config.json", "preprocessor_config.json")):
        raise ModelLoadError("it has no preprocessor_config.json")
    kind = _processor_class(folder, config)
    files: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
    images = AutoImageProcessor.from_pretrained(folder, backend="pil", **files, **options)
    if unknown := sorted(options.keys() - images.valid_kwargs.__annotations__.keys()):
        raise ConfigurationError(f"mm_processor_kwargs has {unknown[0]!r}, which {type(images).__name__} does not take")
    absent = {name: "absent" for name in kind.get_attributes() if name not in ("image_processor", "tokenizer")}
    unchecked: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    processor = unchecked.from_pretrained(folder, image_processor=images, **absent, **files)
    processor.__class__ = kind  # which can be pickled
    return processor


def _processor_class(folder: Path, config: Any) -> Any:
    """Return the class that the files name. One model class may go with several, as LLaVA's does with Pixtral's."""
    for name in ("processor_config.json", "preprocessor_config.json"):
        file = folder / name
        if file.is_file() and (named := json.loads(file.read_bytes()).get("processor_class")):
            break
    else:
        named = processing_auto.PROCESSOR_MAPPING_NAMES[config.model_type]  # type: ignore[attr-defined]
    return PixtralProcessor if named == "PixtralProcessor" else getattr(transformers, named)
