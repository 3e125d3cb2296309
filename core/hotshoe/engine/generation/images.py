"""Puts a prompt's images among its tokens, or refuses them."""

from __future__ import annotations

import hashlib
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hotshoe._types.engine_args import EngineArgs
from hotshoe._types.errors import ConfigurationError, InvalidRequestError
from hotshoe._util.validation import is_integer
from hotshoe.engine.prompts import LengthLimits
from hotshoe.engine.scheduling.sequence import Chunk, PlacedImage
from hotshoe.text.images import read_image
from hotshoe.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from hotshoe.layers import ImageProcessor, ProcessedImage
    from hotshoe.plugin import Task

FIELD = "multi_modal_data"
_NO_PIXELS = np.empty((0, 0, 3), np.uint8)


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


def image_options(args: EngineArgs, task: Task) -> Mapping[str, Any] | None:
    """Return `ModelContext.image_options`."""
    if task != "generate" or most_images(args.limit_mm_per_prompt) == 0:
        return None
    return args.mm_processor_kwargs or {}


class ImageInputProcessor:
    """Tokenizes a prompt with images, putting placeholder tokens where their features will go.

    `step_tokens` is the most tokens that a prompt's chunk may have.
    """

    def __init__(
        self, processor: ImageProcessor, tokenizer: Tokenizer, limits: LengthLimits, most: int | None, step_tokens: int
    ) -> None:
        self.marker = processor.marker
        self._processor = processor
        self._tokenizer = tokenizer
        self._limits = limits
        self._most = most
        self._step_tokens = step_tokens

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
        processed = []
        for index, (image, following) in enumerate(zip(images, others, strict=True)):
            if len(token_ids) > self._limits.max_model_len:  # so that max_model_len bounds the work, too
                raise self._limits.refuse(f"the prompt has {len(token_ids)} tokens even before image {index}")
            try:
                parts = self._processor.expand(read_image(image), index)
            except ValueError as error:
                raise InvalidRequestError(f"image {index} cannot be used: {error}", FIELD) from None
            if not isinstance(parts, Sequence):
                processed.append(parts)
                parts = [parts.text]
            for part in (*parts, following):
                if isinstance(part, str):
                    token_ids += self._tokens(part)
                else:
                    pixels = np.ascontiguousarray(part.pixels)
                    places = range(len(token_ids), len(token_ids) + part.features)
                    placed.append(PlacedImage(places, _key([pixels]), pixels, {}))
                    token_ids += placeholder * part.features
        if not processed:
            return token_ids, placed
        # Again as one text, since tokens can form across the seams.
        whole = first + "".join(image.text + following for image, following in zip(processed, others, strict=True))
        token_ids = self._tokens(whole, add_special_tokens)
        return token_ids, self._place(processed, [at for at, token in enumerate(token_ids) if token == placeholder[0]])

    def _place(self, images: Sequence[ProcessedImage], places: list[int]) -> list[PlacedImage]:
        """Share out the positions of a prompt's placeholders among its images."""
        placeholder = self._processor.placeholder
        counts = [image.text.count(placeholder) for image in images]
        if sum(counts) != len(places):
            raise InvalidRequestError(f"the prompt's text has {placeholder}, which only an image may bring", FIELD)
        placed = []
        earlier_shift = 0
        for image, count in zip(images, counts, strict=True):
            own, places = places[:count], places[count:]
            shifts = image.position_shifts
            if shifts is not None:
                shifts = shifts + earlier_shift
                earlier_shift = shifts[-1]
            unbroken = _runs(own) if image.two_sided else []
            if (longest := max(map(len, unbroken), default=0)) > self._step_tokens:
                reason = (
                    f"an image's {longest} tokens must run in one step, which has room for {self._step_tokens}; "
                    "load the model with a larger max_num_batched_tokens"
                )
                raise InvalidRequestError(reason, FIELD)
            placed.append(PlacedImage(own, _key(image.inputs.values()), _NO_PIXELS, image.inputs, shifts, unbroken))
        return placed

    def _tokens(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).token_ids


def position_shifts(chunks: Sequence[Chunk[Any]], positions: Sequence[int]) -> NDArray[np.int32] | None:
    """Return `GenerationStep.position_shifts` for the step of these chunks."""
    if not [chunk for chunk in chunks if chunk.sequence.images]:
        return None
    shifts = None
    first_row = 0
    for chunk in chunks:
        rows = slice(first_row, first_row + chunk.end - chunk.start + len(chunk.draft))
        first_row = rows.stop
        for image in chunk.sequence.images:
            if image.position_shifts is None:
                continue
            if shifts is None:
                shifts = np.zeros((len(positions), image.position_shifts.shape[1]), np.int32)
            offsets = np.array(positions[rows]) - image.start
            reached = offsets >= 0
            shifts[rows][reached] = image.position_shifts.take(offsets[reached], axis=0, mode="clip")
    return shifts


def _key(arrays: Iterable[NDArray[Any]]) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


def _runs(places: list[int]) -> list[range]:
    """Group ascending positions into ranges without gaps."""
    groups = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    return [range(group[0], group[-1] + 1) for group in groups]
