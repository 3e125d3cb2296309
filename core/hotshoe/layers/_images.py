"""What a model that takes images is made of. Runners need to know nothing about them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotshoe.layers._model import ModelContext, WeightedLayer, WeightSpec
from hotshoe.layers._ranks import Ranks
from hotshoe.plugin import AttentionInputs

if TYPE_CHECKING:
    from PIL.Image import Image


class ImagePiece(NamedTuple):
    """What the encoder takes at one time: a whole image, or a slice of one."""

    pixels: NDArray[np.uint8]
    """[height, width, 3]"""
    features: int
    """How many tokens it becomes."""


class ImageProcessor(ABC):
    """The host's side of a model's images. It crosses processes, so make it a frozen dataclass."""

    marker: str
    """The text that stands for an image in a prompt."""
    placeholder: str
    """The token that holds the place of each feature."""

    @abstractmethod
    def expand(self, image: Image, index: int) -> Sequence[str | ImagePiece]:
        """Say what replaces the marker of a prompt's `index`-th image, which is upright and RGB.

        Each text is tokenised by itself. A `ValueError` refuses the image.
        """


class ImageEncoder(WeightedLayer):
    """Turns a piece into features. Every rank holds all of it, so build its layers with its own `context`.

    The core runs it before a step and leaves the features in `table`. The model's forward pass then reads them
    through `embed`, with the same operations whether a batch has images or not, so it can be captured as ever.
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
