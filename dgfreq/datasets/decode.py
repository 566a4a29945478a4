"""From an image file to RGB pixels."""

import contextlib
import hashlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dgfreq.errors import DatasetError
from dgfreq.files import usable_cores

DECODE_THREADS = min(16, usable_cores())
_MAX_ASPECT = 3
# Shrinking takes four times as long as decoding, so an image is kept whole unless shrinking would
# save more than half of its pixels. That spares the web's usual 500 x 375 and 640 x 480.
_LEAST_SHRINKING = 2 / 3


class Decoded(NamedTuple):
    pixels: np.ndarray
    checksum: bytes
    downscaled: bool
    pixel_checksum: int
    content: bytes


def pixel_checksum(pixels: np.ndarray) -> int:
    """64 bits that are equal for equal pixels, in whatever format they were saved."""
    checksum = hashlib.sha256(np.ascontiguousarray(pixels).data)
    return int.from_bytes(checksum.digest()[:8], signed=True)


def stored_side(image_size: int) -> int:
    """The shorter side that large images are stored with. The least crop still has detail."""
    return max(336, image_size * 3 // 2)


@contextlib.contextmanager
def reading_truncated(allowed: bool) -> Iterator[None]:
    """Whether a truncated file is read as far as it goes. Pillow has one switch for all threads."""
    from PIL import ImageFile

    before, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, allowed
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = before


def _eight_bits(values: np.ndarray) -> tuple[np.ndarray, bool]:
    """Deep grey levels as uint8, and whether they were floats in [0, 1].

    Pillow's own conversion clips. No file states its range, so an unclear one is refused.
    """
    low, high = values.min(), values.max()
    if values.dtype.kind == "f":
        if low >= 0 and high <= 1:
            return np.rint(values * 255).astype(np.uint8), True
        if low >= 0 and high <= 255 and (values == np.rint(values)).all():
            return values.astype(np.uint8), False
    # Values below 2**12 come from a sensor of fewer bits, and would be read as nearly black.
    elif low >= 0 and (high == 0 or 2**12 <= high < 2**16):
        return (values >> 8).astype(np.uint8), False
    raise ValueError(
        f"its {values.dtype.name} values run from {low:g} to {high:g}, so white is unknown; save "
        "it with 8 bits, with the full range of 16, or as floats in [0, 1]"
    )


def _shrinking(size: tuple[int, int], side: int) -> float:
    """The factor by which an image of this size is made smaller, or 1."""
    scale = min(side / min(size), _MAX_ASPECT * side / max(size))
    return scale if scale < _LEAST_SHRINKING else 1


def pixels_of(content: bytes, side: int) -> tuple[np.ndarray, bool, bool]:
    """The image as a viewer shows it. A large one has a shorter side of 1 to 1.5 times `side`.

    Also whether it was made smaller, and whether its grey levels were floats in [0, 1].
    """
    from PIL import Image, ImageOps

    shown: Image.Image = Image.open(io.BytesIO(content))
    if shrinks := (scale := _shrinking(shown.size, side)) < 1:
        # A JPEG is decoded at 1/2, 1/4 or 1/8 of its size if that is large enough.
        shown.draft(None, (max(1, round(shown.width * scale)), max(1, round(shown.height * scale))))
    ImageOps.exif_transpose(shown, in_place=True)
    rescaled = False
    if shown.mode.startswith(("I", "F")):
        levels, rescaled = _eight_bits(np.asarray(shown))
        shown = Image.fromarray(levels)
    if shown.has_transparency_data:
        white = Image.new("RGBA", shown.size, "white")
        shown = Image.alpha_composite(white, shown.convert("RGBA"))
    if shown.mode != "RGB":
        shown = shown.convert("RGB")
    if (scale := _shrinking(shown.size, side)) < 1:
        width, height = (max(1, round(length * scale)) for length in shown.size)
        shown = shown.resize((width, height), Image.Resampling.LANCZOS)
    return np.asarray(shown), shrinks, rescaled


def decode(path: str, side: int) -> Decoded:
    """A file's pixels with their checksums, or an error that names it."""
    from PIL import Image

    try:
        content = Path(path).read_bytes()
        pixels, downscaled, rescaled = pixels_of(content, side)
    except Image.UnidentifiedImageError:
        raise DatasetError(f"{path}: empty, or not an image that Pillow reads") from None
    except Exception as error:  # Pillow's readers raise many types.
        raise DatasetError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    checksum = hashlib.sha256(content)
    if rescaled:  # Runs of format version 1 saw these as black, which is other data.
        checksum.update(b"rescaled")
    return Decoded(pixels, checksum.digest(), downscaled, pixel_checksum(pixels), content)
