"""From an image file's bytes to upright, 8-bit RGB pixels."""

import io
from pathlib import Path

import cv2
import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps

from vit_jax.errors import UserError

Pixels = UInt8[np.ndarray, "height width 3"]

MAX_PIXELS = 80_000_000

_JPEG_REDUCTIONS = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,  # These flags set the scale alone.
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
}


class UnreadableImageError(UserError):
    """An image that can't be used. The message names it."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"Can't read the image {name}: {cause}.")


def read_image(path: Path, needed_side: int | None = None) -> Pixels:
    """Decodes a file by its contents, whatever its name says."""
    return decode_image(read_file(path), str(path), needed_side)


def read_file(path: Path) -> bytes:
    """An image file's bytes."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImageError(str(path), error.strerror or str(error)) from error


def decode_image(data: bytes, name: str, needed_side: int | None = None) -> Pixels:
    """Applies the EXIF rotation, scales 16 bits to 8, and drops any alpha channel.

    With `needed_side`, a JPEG is decoded at the smallest scale that leaves both sides that long.
    """
    if not data:
        raise UnreadableImageError(name, "the file is empty")
    try:
        header = Image.open(io.BytesIO(data))
        if header.width * header.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        # OpenCV can miss the rotation of the first two, and multiplies a TIFF by its alpha.
        if header.format in ("WEBP", "AVIF") or (header.format, header.mode) == ("TIFF", "RGBA"):
            return np.asarray(ImageOps.exif_transpose(header).convert("RGB"))
        flags = cv2.IMREAD_COLOR_RGB | _reduction(header, needed_side)
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except Image.DecompressionBombError as error:
        cause = f"it has more than the limit of {MAX_PIXELS:,} pixels"
        raise UnreadableImageError(name, cause) from error
    except Exception as error:  # Each of Pillow's parsers fails in its own way.
        raise UnreadableImageError(name, "it is damaged, or in no supported format") from error
    if pixels is None:
        raise UnreadableImageError(name, "it is cut off or damaged")
    return pixels


def _reduction(header: Image.Image, needed_side: int | None) -> int:
    if needed_side is None or header.format not in ("JPEG", "MPO"):  # Phones save JPEGs as MPO.
        return 0
    spare = min(header.size) // needed_side
    return next((flag for factor, flag in _JPEG_REDUCTIONS.items() if factor <= spare), 0)
