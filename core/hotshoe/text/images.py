"""Reads the images that come with a prompt. It opens no path and fetches nothing."""

from __future__ import annotations

import base64
import io
import reprlib
from typing import TYPE_CHECKING

import numpy as np

from hotshoe._types.errors import one_line

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 8192 * 8192
# Pillow knows many more, some of which it hands to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def data_url_bytes(url: object) -> bytes:
    """Return the content of a data URL in base64, or raise `ValueError`."""
    header, comma, payload = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (comma and header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise ValueError(f"its URL must look like data:image/png;base64,... and is {reprlib.repr(url)}")
    letters = "".join(payload.split()).rstrip("=")
    try:
        return base64.b64decode(letters + "=" * (-len(letters) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise ValueError("its data URL is not valid base64") from None


def read_image(given: object) -> Image:
    """Return a PIL image, an array or a file's bytes as upright RGB, or raise `ValueError`. `given` is not changed."""
    from PIL import Image, UnidentifiedImageError

    is_array = isinstance(given, np.ndarray) and given.dtype == np.uint8
    if not (is_array or isinstance(given, Image.Image | bytes)):
        kind = f"an array of {given.dtype}" if isinstance(given, np.ndarray) else type(given).__name__
        raise ValueError(f"it must be a PIL image, a uint8 array or the bytes of an image file, not {kind}")
    if isinstance(given, np.ndarray) and not (given.ndim == 2 or (given.ndim == 3 and 2 <= given.shape[2] <= 4)):
        raise ValueError(f"an array must be [height, width] or [height, width, channels], not {list(given.shape)}")
    limit = f"the limit is {MOST_PIXELS:,} pixels"
    try:
        if isinstance(given, bytes):
            given = Image.open(io.BytesIO(given), formats=FORMATS)
        image = given if isinstance(given, Image.Image) else Image.fromarray(np.asarray(given))
        if 0 < image.width * image.height <= MOST_PIXELS:  # so far only the header has been read
            return _as_rgb(_upright(image))
    except UnidentifiedImageError:
        raise ValueError(f"it is damaged, or in none of the formats {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ValueError(f"it is too large; {limit}") from None
    except Exception as error:
        raise ValueError(f"it is damaged: {one_line(error)}") from None
    reason = f"it is {image.width} by {image.height}"
    if image.width and image.height:
        reason += f", and {limit}"
    raise ValueError(reason)


def _upright(image: Image) -> Image:
    """Turn an image as its EXIF orientation says.

    Pillow's own function also rewrites the EXIF block, and fails on an odd tag that has nothing to do with this.
    """
    from PIL import ExifTags, Image

    image.load()
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers, too, show such a picture as it is stored
        turn = None
    return image.transpose(Image.Transpose[turn]) if turn else image


def _as_rgb(image: Image) -> Image:
    from PIL import Image

    # 16 bits of grey, which Pillow would clip to 8. Plain "I" does not say how many of its bits are in use.
    if image.mode.startswith("I;") or (image.mode == "I" and np.asarray(image).max() > 0xFF):
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
