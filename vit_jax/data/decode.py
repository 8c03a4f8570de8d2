"""From an image file's bytes to upright, 8-bit RGB pixels."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from vit_jax.config.preprocessing import Tones
from vit_jax.data import headers, open_file_limit
from vit_jax.data.damage import UnreachableError
from vit_jax.data.headers import LONGEST_IN_OPENCV, MAX_PIXELS
from vit_jax.data.pixel_range import (
    Layers,
    Pixels,
    UnreadableImageError,
    check_grey_levels,
    rendered,
)
from vit_jax.errors import MissingExtraError

_AS_STORED = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH  # Only so is a grey float TIFF read.
_TAG = ExifTags.Base
_JPEG_REDUCTIONS = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,  # These flags set the scale alone.
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
}


def read_image(path: Path, needed_side: int | None = None, tones: Tones | None = None) -> Pixels:
    """Decodes a file by its contents, whatever its name says."""
    return decode_image(read_file(path), str(path), needed_side, tones)


def read_file(path: Path) -> bytes:
    """Returns an image file's bytes. A file that can't be read is no mere damaged image."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise UnreachableError(path, error) from error


def decode_image(
    data: bytes, name: str, needed_side: int | None = None, tones: Tones | None = None
) -> Pixels:
    """Applies the EXIF rotation, and a model's `tones`. Without them, nothing is checked.

    With `needed_side`, a JPEG is decoded at the smallest scale that leaves both sides that long.
    """
    with _reading(name):
        header = headers.read_header(data, name)
        if headers.is_ordinary(header, data):
            return _decoded(data, name, cv2.IMREAD_COLOR_RGB | _reduction(header, needed_side))
        has_levels = bool(tones and tones.levels)
        # Weights without `levels` were trained on the decoders' own 8 bits, where they give any.
        if headers.may_be_deep(header, data) and (has_levels or headers.has_no_eight_bits(header)):
            layers = _deep(header, data, name)
        else:
            layers = _eight_bits(header, data, name, with_alpha=tones is not None)
            if tones and headers.is_signed(header):
                cause = "it has signed values, and weights without pp.levels would drop the sign"
                raise UnreadableImageError(name, cause)
            if tones and _is_deep(header, data, name):
                stored = functools.partial(_decoded, data, name, _AS_STORED)
                check_grey_levels(layers.colour, name, stored, has_levels=False)
    return rendered(layers, name, tones)


def decode_layers(data: bytes, name: str) -> Layers:
    """An upright image, in the type that it is stored in."""
    with _reading(name):
        header = headers.read_header(data, name)
        return (_deep if headers.may_be_deep(header, data) else _eight_bits)(header, data, name)


def pillow_layers(image: Image.Image, name: str) -> Layers:
    """The same of a Pillow image, which keeps over 8 bits only of grey."""
    with _reading(name):
        upright = ImageOps.exif_transpose(image)
        alpha = _alpha(upright) if upright.has_transparency_data else None
        if upright.mode.startswith(("I", "F")):
            return Layers(np.dstack([np.asarray(upright)] * 3), alpha)
        # Pillow warns if a palette's transparency is dropped in one step.
        opaque = upright if alpha is None or upright.mode != "P" else upright.convert("RGBA")
        return Layers(np.asarray(opaque.convert("RGB")), alpha)


def is_plain(data: bytes, name: str) -> bool:
    """Whether an image has 8 bits and no transparency, so that all `Tones` leave it alone."""
    with _reading(name):
        header = headers.read_header(data, name)
        return not header.has_transparency_data and not _is_deep(header, data, name)


def _eight_bits(header: Image.Image, data: bytes, name: str, *, with_alpha: bool = True) -> Layers:
    # OpenCV can miss the rotation of the first two, and multiplies a TIFF by its alpha.
    if (
        header.format in ("WEBP", "AVIF", "HEIF")
        or (header.format, header.mode) == ("TIFF", "RGBA")
        or max(header.size) > LONGEST_IN_OPENCV
    ):
        return pillow_layers(header, name)
    with_alpha = with_alpha and header.has_transparency_data
    if with_alpha and headers.is_upright_png(header, data):  # One pass gives both.
        both = _decoded(data, name, cv2.IMREAD_UNCHANGED)
        return Layers(cv2.cvtColor(both, cv2.COLOR_BGRA2RGB), cv2.extractChannel(both, 3))
    colour = _decoded(data, name, cv2.IMREAD_COLOR_RGB)
    return _with_alpha(colour, header, name) if with_alpha else Layers(colour)


def _deep(header: Image.Image, data: bytes, name: str) -> Layers:
    if max(header.size) > LONGEST_IN_OPENCV:
        return pillow_layers(header, name)
    tags = headers.tiff_tags(header)
    colour = _decoded(data, name, _AS_STORED)
    # OpenCV scrambles the first kind, and narrows the second to 8 bits.
    in_planes = tags.get(_TAG.PlanarConfiguration) == 2 and tags.get(_TAG.SamplesPerPixel, 1) > 1
    if in_planes or tags.get(_TAG.SamplesPerPixel) == 2:
        raise UnreadableImageError(
            name, "a TIFF of over 8 bits must be grey, or RGB with its channels interleaved"
        )
    if tags.get(_TAG.PhotometricInterpretation) == 0 and colour.dtype.kind == "u":  # 0 is white.
        colour = ~colour
    colour = np.dstack([colour] * 3) if colour.ndim == 2 else colour[..., 2::-1].copy()
    return _with_alpha(colour, header, name) if header.has_transparency_data else Layers(colour)


def _decoded(data: bytes, name: str, flags: int) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise UnreadableImageError(name, "it is cut off or damaged")
    return pixels


def _with_alpha(colour: np.ndarray, header: Image.Image, name: str) -> Layers:
    """OpenCV gives no alpha that is upright."""
    if header.format == "PNG":  # Pillow alone would follow a rotation that is noted in text.
        header.load()
        header.info = {x: y for x, y in header.info.items() if x in ("exif", "transparency")}
    if header.mode in ("LA", "PA") and headers.tiff_tags(header).get(_TAG.PlanarConfiguration) == 2:
        raise UnreadableImageError(
            name, "its transparency is in a plane of its own; save it as PNG"
        )
    alpha = _alpha(ImageOps.exif_transpose(header))
    if alpha.shape != colour.shape[:2]:
        raise UnreadableImageError(name, "its colours and its transparency differ in size")
    return Layers(colour, alpha)


def _alpha(image: Image.Image) -> np.ndarray:
    return np.asarray((image if image.mode == "RGBA" else image.convert("RGBA")).getchannel("A"))


def _is_deep(header: Image.Image, data: bytes, name: str) -> bool:
    if header.format in ("PPM", "JPEG2000"):
        return _decoded(data, name, _AS_STORED).dtype != np.uint8
    return headers.may_be_deep(header, data)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (UnreadableImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        cause = f"it has more than the limit of {MAX_PIXELS:,} pixels"
        raise UnreadableImageError(name, cause) from error
    except MissingExtraError as error:
        raise UnreadableImageError(name, str(error).rstrip(".")) from error
    except Exception as error:  # Each of Pillow's parsers fails in its own way.
        open_file_limit.raise_if_exhausted(error)
        if isinstance(error, OSError) and error.errno:  # A Pillow image reads its file lazily.
            raise UnreachableError(name, error) from error
        raise UnreadableImageError(name, "it is damaged, or in no supported format") from error


def _reduction(header: Image.Image, needed_side: int | None) -> int:
    if needed_side is None or header.format not in ("JPEG", "MPO"):  # Phones save JPEGs as MPO.
        return 0
    spare = min(header.size) // needed_side
    return next((flag for factor, flag in _JPEG_REDUCTIONS.items() if factor <= spare), 0)
