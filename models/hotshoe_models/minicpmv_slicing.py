"""How MiniCPM-V 2.6 sees an image: an overview, and then a grid of slices, each of about the same area."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from hotshoe.layers import ImagePiece, ImageProcessor

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_ASPECT = 200  # a piece is at least one patch thick, so beyond some ratio its area would have no bound


@dataclass(frozen=True, kw_only=True)
class Slicer(ImageProcessor):
    """Cuts an image into the pieces that the encoder takes, and lays out their markers."""

    side: int
    """Pieces have about the area of a square with this side."""
    patch_size: int
    most_slices: int
    features: int
    numbers_images: bool

    marker = "(<image>./</image>)"
    placeholder = "<unk>"

    @property
    def most_patches(self) -> int:
        """The most patches that one piece can have.

        Rounding adds up to half a patch to each side, which counts for most in the thinnest piece.
        """
        side = self.side / self.patch_size
        stretch = math.sqrt(_MOST_ASPECT)
        return math.ceil(max(side * stretch + 1, (side * stretch + 0.5) * (side / stretch + 0.5)))

    def expand(self, image: Image, index: int) -> list[str | ImagePiece]:
        if max(image.size) > _MOST_ASPECT * min(image.size):
            raise ValueError(
                f"it is {image.width} by {image.height}, and one side may be at most {_MOST_ASPECT} times the other"
            )
        parts: list[str | ImagePiece] = []
        if self.numbers_images:
            parts.append(f"<image_id>{index}</image_id>")
        overview = _resized(image, *self.fit(*image.size))
        parts += ("<image>", ImagePiece(overview, self.features), "</image>")
        columns, rows = self.grid(*image.size)
        if columns * rows > 1:
            width, height = self.fit(max(1, round(image.width / columns)), max(1, round(image.height / rows)))
            for row, strip in enumerate(np.split(_resized(image, width * columns, height * rows), rows)):
                if row > 0:
                    parts.append("\n")
                for pixels in np.split(strip, columns, axis=1):
                    parts += ("<slice>", ImagePiece(pixels, self.features), "</slice>")
        return parts

    def fit(self, width: int, height: int) -> tuple[int, int]:
        """Scale to a piece's area, in whole patches."""
        ratio = width / height
        patch = self.patch_size
        height = int(self.side / math.sqrt(ratio))
        return max(1, round(int(height * ratio) / patch)) * patch, max(1, round(height / patch)) * patch

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Return the columns and rows whose cells are most nearly square, among grids of about the right count."""
        ideal = min(math.ceil(width * height / self.side**2), self.most_slices)
        if ideal <= 1:
            return 1, 1
        counts = range(max(2, ideal - 1), min(ideal + 1, self.most_slices) + 1)
        grids = [(each, count // each) for count in counts for each in range(1, count + 1) if count % each == 0]
        return min(grids, key=lambda grid: abs(math.log(width / height) - math.log(grid[0] / grid[1])))


def _resized(image: Image, width: int, height: int) -> np.typing.NDArray[np.uint8]:
    from PIL.Image import Resampling

    return np.asarray(image.resize((width, height), Resampling.BICUBIC))
