"""What a model that takes images is made of. Runners need to know nothing about them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotshoe.layers._model import ModelContext, WeightedLayer, WeightSpec
from hotshoe.layers._ranks import Ranks
from hotshoe.plugin import AttentionInputs, StepSize

if TYPE_CHECKING:
    from PIL.Image import Image


class ImagePiece(NamedTuple):
    """What the encoder takes at one time: a whole image, or a slice of one."""

    pixels: NDArray[np.uint8]
    """[height, width, 3]"""
    features: int
    """How many tokens it becomes."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ProcessedImage:
    """What `ImageProcessor.expand` gives for a `WholeImageEncoder`."""

    text: str
    """Replaces the marker, and has a placeholder for each feature. The prompt is then tokenised as one text."""
    inputs: Mapping[str, NDArray[Any]]
    """What `WholeImageEncoder.encode` gets, once on the device."""
    position_shifts: NDArray[np.int32] | None = None
    """For rotary positions with several axes, what each axis adds to a token's position: [tokens + 1, axes].

    The tokens are those from the first placeholder to the last, and the last line is for all the text that follows.
    They come back as `GenerationStep.position_shifts`, added up over a prompt's images.
    """
    two_sided: bool = False
    """Whether placeholders in a row attend to each other in both directions. A step then never ends among them."""


class ImageProcessor(ABC):
    """The host's side of a model's images. It crosses processes, so make it a frozen dataclass."""

    marker: str
    """The text that stands for an image in a prompt."""
    placeholder: str
    """The token that holds the place of each feature."""

    @abstractmethod
    def expand(self, image: Image, index: int) -> Sequence[str | ImagePiece] | ProcessedImage:
        """Say what replaces the marker of a prompt's `index`-th image, which is upright and RGB.

        Each text in a sequence is tokenised by itself. A `ValueError` refuses the image.
        """


class ImageEncoder(WeightedLayer):
    """Turns a piece into features. Every rank holds all of it, so build its layers with its own `context`.

    The core runs it before a step and leaves the features in `table`. The model's forward pass then reads them
    through `embed`, with the same operations whether a batch has images or not, so it can be captured as ever.
    The table's values change between steps, so a runner must not compile it in as a constant, as it may a weight.
    """

    table: Tensor

    def __init__(self, context: ModelContext, processor: ImageProcessor, *, hidden_size: int, most_patches: int):
        super().__init__(replace(context, task="embed", ranks=Ranks()))
        self.processor = processor
        self.hidden_size = hidden_size
        self.most_patches = most_patches
        """A bound for any piece that the processor makes."""

    def patches(self, pixels: NDArray[np.uint8]) -> Sequence[NDArray[Any]]:
        """Cut a piece into the inputs of `forward`: arrays with a row for each patch, and no fewer than features."""
        raise NotImplementedError

    def blank_piece(self) -> ImagePiece:
        """Return the smallest piece that can be encoded, to warm up with."""
        raise NotImplementedError

    def forward(self, patches: Sequence[Tensor], inputs: AttentionInputs) -> Tensor:
        """Return [features, hidden size]. The patches may be padded with zeros, which attention does not see."""
        raise NotImplementedError

    def embed(self, token_ids: Tensor, embedding: Callable[[Tensor], Tensor]) -> Tensor:
        """Look up a batch's tokens in `embedding`, and its images' features in the table."""
        text_ids = token_ids.clamp(min=0)
        features = self.table.index_select(0, text_ids - token_ids)
        return torch.where((token_ids < 0)[:, None], features, embedding(text_ids))

    def allocate(self, tokens: int) -> None:
        """Make room for steps of so many tokens. Row 0 is for features that fall outside the step."""
        shape, dtype = (1 + tokens, self.hidden_size), self.context.precision.activations
        self.register_buffer("table", torch.zeros(shape, dtype=dtype, device=self.context.device))

    def weight_specs(self) -> Sequence[WeightSpec]:
        return ()

    def after_loading(self) -> None:
        self.allocate(0)


class WholeImageEncoder(ImageEncoder):
    """Turns a `ProcessedImage` into features, in whatever shapes it has. Nothing is padded or warmed up."""

    def __init__(self, context: ModelContext, processor: ImageProcessor, *, hidden_size: int):
        super().__init__(context, processor, hidden_size=hidden_size, most_patches=0)

    def encode(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return [features, hidden size]."""
        raise NotImplementedError

    def workspace_bytes(self, size: StepSize) -> int:
        """Bound the memory of `encode` and of its result, for the largest image that fits in the context."""
        raise NotImplementedError
