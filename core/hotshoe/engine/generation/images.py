"""Puts a prompt's images among its tokens, or refuses them."""

from __future__ import annotations

import hashlib
import reprlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hotshoe._types.errors import ConfigurationError, InvalidRequestError
from hotshoe._util.validation import is_integer
from hotshoe.engine.prompts import LengthLimits
from hotshoe.engine.scheduling.sequence import PlacedImage
from hotshoe.text.images import read_image
from hotshoe.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from hotshoe.layers import ImageProcessor

FIELD = "multi_modal_data"


def split_images(prompt: object) -> tuple[object, list[object]]:
    """Return a prompt without its images, and those."""
    if not isinstance(prompt, Mapping) or prompt.get(FIELD) is None:
        return prompt, []
    data = prompt[FIELD]
    if not isinstance(data, Mapping):
        raise InvalidRequestError(f"{FIELD} must be {{'image': ...}}, not {reprlib.repr(data)}", FIELD)
    others = [kind for kind in data if kind != "image"]
    if others:
        raise InvalidRequestError(f"{FIELD} of the kind {others[0]!r} is not supported; only 'image' is", FIELD)
    images = data.get("image", [])
    if not isinstance(images, list | tuple):
        images = [images]
    return {**prompt, FIELD: None}, list(images)


def most_images(limits: Mapping[str, Any] | None) -> int | None:
    """Return how many images `limit_mm_per_prompt` allows, or None for any number."""
    for kind, limit in (limits or {}).items():
        if not is_integer(limit) or limit < 0 or (kind != "image" and limit):
            expected = "a whole number" if kind == "image" else "0, since only images are supported"
            raise ConfigurationError(f"limit_mm_per_prompt[{kind!r}] must be {expected}, not {reprlib.repr(limit)}")
    return (limits or {}).get("image")


class ImageInputProcessor:
    """Tokenizes a prompt with images, putting placeholder tokens where their features will go."""

    def __init__(self, processor: ImageProcessor, tokenizer: Tokenizer, limits: LengthLimits, most: int | None) -> None:
        self.marker = processor.marker
        self._processor = processor
        self._tokenizer = tokenizer
        self._limits = limits
        self._most = most

    def encode(
        self, text: str, images: Sequence[object], *, add_special_tokens: bool
    ) -> tuple[list[int], list[PlacedImage]]:
        first, *others = text.split(self.marker)
        if self._most is not None and len(images) > self._most:
            reason = f"the prompt has {len(images)} image(s), and limit_mm_per_prompt allows {self._most}"
            raise InvalidRequestError(reason, FIELD)
        if len(others) != len(images):
            reason = (
                f"the prompt has {len(images)} image(s), but {self.marker} stands in its text {len(others)} time(s)"
            )
            raise InvalidRequestError(reason, FIELD)
        placeholder = self._tokens(self._processor.placeholder)
        if len(placeholder) != 1:
            raise InvalidRequestError(f"images need a tokenizer with the token {self._processor.placeholder}", FIELD)

        token_ids = self._tokens(first, add_special_tokens)
        placed = []
        for index, (image, following) in enumerate(zip(images, others, strict=True)):
            if len(token_ids) > self._limits.max_model_len:  # so that max_model_len bounds the work, too
                raise self._limits.refuse(f"the prompt has {len(token_ids)} tokens even before image {index}")
            try:
                parts = self._processor.expand(read_image(image), index)
            except ValueError as error:
                raise InvalidRequestError(f"image {index} cannot be used: {error}", FIELD) from None
            for part in (*parts, following):
                if isinstance(part, str):
                    token_ids += self._tokens(part)
                else:
                    pixels = np.ascontiguousarray(part.pixels)
                    start = len(token_ids)
                    key = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()
                    placed.append(PlacedImage(start, start + part.features, key, pixels))
                    token_ids += placeholder * part.features
        return token_ids, placed

    def _tokens(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).token_ids
