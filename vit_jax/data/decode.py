"""Decodes an image file's bytes to upright pixels.

Pillow reads every file's header. OpenCV then decodes the file, because it is faster and keeps
16-bit colour. `_needs_pillow` lists the few kinds of file that Pillow decodes instead.
"""

import contextlib
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from vit_jax.config.preprocessing import PixelOptions
from vit_jax.data import open_file_limit
from vit_jax.data.damage import UnreachableError, UnreadableImageError
from vit_jax.data.pixel_range import Layers, Pixels, to_rgb
from vit_jax.errors import MissingExtraError

MAX_PIXELS = 80_000_000

_LONGEST_SIDE_IN_OPENCV = 1_000_000
_TAG = ExifTags.Base
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"mif1", b"msf1")
_JPEG_REDUCTIONS = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,  # Despite their names, these flags set only the scale.
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
}


def read_file(path: Path) -> bytes:
    """Returns an image file's bytes, or raises `UnreachableError` if storage doesn't give them."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise UnreachableError(path, error) from error


def decode_image(
    data: bytes,
    name: str,
    needed_side: int | None = None,
    pixel_options: PixelOptions | None = None,
) -> Pixels:
    """Returns an image file's upright, 8-bit RGB pixels, by `decode_layers` and then `to_rgb`."""
    return to_rgb(decode_layers(data, name, needed_side), name, pixel_options)


def decode_layers(data: bytes, name: str, needed_side: int | None = None) -> Layers:
    """Returns an image file's upright colours, in their stored type, and its transparency.

    `name` is for error messages. With `needed_side`, a JPEG is decoded at the smallest scale that
    leaves both of its sides at least that long.
    """
    with _explaining_errors(name):
        header = _read_header(data, name)
        if _needs_pillow(header, data):
            return from_pillow(header, name)
        if header.has_transparency_data or _may_be_deep(header, data):
            return _decode_unchanged(header, data, name)
        flags = cv2.IMREAD_COLOR_RGB | _jpeg_reduction(header, needed_side)
        return Layers(_require_decoded(cv2.imdecode(np.frombuffer(data, np.uint8), flags), name))


def from_pillow(image: Image.Image, name: str) -> Layers:
    """Returns a Pillow image's upright colours and its transparency."""
    with _explaining_errors(name):
        if image.mode in ("LA", "PA") and _tiff_tags(image).get(_TAG.PlanarConfiguration) == 2:
            cause = "its transparency is in a plane of its own; save it as PNG"  # Pillow loses it.
            raise UnreadableImageError(name, cause)
        upright = ImageOps.exif_transpose(image)
        rgba = upright.convert("RGBA") if upright.has_transparency_data else None
        alpha = np.asarray(rgba.getchannel("A")) if rgba else None
        if upright.mode.startswith(("I", "F")):  # Grey of over 8 bits, which `convert` would clip.
            return Layers(np.dstack([np.asarray(upright)] * 3), alpha)
        return Layers(np.asarray((rgba or upright).convert("RGB")), alpha)


def is_opaque_8_bit(data: bytes, name: str) -> bool:
    """Returns whether an image file has 8 bits and no transparency. The header usually tells."""
    with _explaining_errors(name):
        header = _read_header(data, name)
        if header.has_transparency_data:
            return False
        return not _may_be_deep(header, data) or decode_layers(data, name).colour.dtype == np.uint8


def _needs_pillow(header: Image.Image, data: bytes) -> bool:
    """Returns whether OpenCV would refuse a file, or lose its rotation or its transparency."""
    if header.format in ("WEBP", "AVIF", "HEIF") or max(header.size) > _LONGEST_SIDE_IN_OPENCV:
        return True
    if not header.has_transparency_data or header.format == "GIF":
        return False
    if header.format == "PNG":  # OpenCV ignores a grey level that is marked as transparent.
        return header.mode in ("1", "L", "I;16")
    return header.mode == "LA" or not _may_be_deep(header, data)


def _may_be_deep(header: Image.Image, data: bytes) -> bool:
    """Returns whether a file's values may be other than uint8. Pillow's mode doesn't tell."""
    if header.format == "PNG":
        return data[24] > 8  # The bit depth.
    if tags := _tiff_tags(header):
        is_signed = 2 in np.atleast_1d(tags.get(_TAG.SampleFormat, 1))
        return is_signed or bool(np.max(tags.get(_TAG.BitsPerSample, 1)) > 8)
    return header.format in ("PPM", "JPEG2000")


def _decode_unchanged(header: Image.Image, data: bytes, name: str) -> Layers:
    """Decodes a file with OpenCV, keeping its depth and its alpha channel."""
    tags = _tiff_tags(header)
    samples = tags.get(_TAG.SamplesPerPixel, 1)
    # OpenCV narrows grey with alpha to 8 bits, and scrambles channels that are stored as planes.
    if samples == 2 or (samples > 1 and tags.get(_TAG.PlanarConfiguration) == 2):
        cause = "a TIFF of over 8 bits must be grey, or RGB with its channels interleaved"
        raise UnreadableImageError(name, cause)
    buffer = np.frombuffer(data, np.uint8)
    decoded, kinds, metadata = cv2.imdecodeWithMetadata(buffer, flags=cv2.IMREAD_UNCHANGED)
    pixels = _require_decoded(decoded, name)
    if header.format == "PNG" and cv2.IMAGE_METADATA_EXIF in kinds:  # A TIFF is upright already.
        pixels = _turn_upright(pixels, metadata[list(kinds).index(cv2.IMAGE_METADATA_EXIF)])
    if tags.get(_TAG.PhotometricInterpretation) == 0 and pixels.dtype.kind == "u":  # 0 is white.
        pixels = ~pixels
    planes: list[np.ndarray] = list(cv2.split(pixels))  # Grey, BGR or BGRA.
    colour = cv2.merge(planes[2::-1] if len(planes) > 2 else planes * 3)
    if not header.has_transparency_data:
        return Layers(colour)
    alpha = planes[3]
    return Layers(colour, alpha if alpha.dtype == np.uint8 else (alpha >> 8).astype(np.uint8))


def _turn_upright(pixels: np.ndarray, exif: np.ndarray) -> np.ndarray:
    """Applies the orientation in an EXIF block, which `cv2.IMREAD_UNCHANGED` leaves undone."""
    tags = Image.Exif()
    tags.load(exif.tobytes())
    orientation = tags.get(_TAG.Orientation)
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


def _require_decoded(pixels: np.ndarray | None, name: str) -> np.ndarray:
    if pixels is None:
        raise UnreadableImageError(name, "it is cut off or damaged")
    return pixels


def _jpeg_reduction(header: Image.Image, needed_side: int | None) -> int:
    """Returns OpenCV's flag for the most that a JPEG may shrink as it is decoded, or else 0."""
    if needed_side is None or header.format not in ("JPEG", "MPO"):  # Phones save JPEGs as MPO.
        return 0
    largest = min(header.size) // needed_side
    return next((flag for factor, flag in _JPEG_REDUCTIONS.items() if factor <= largest), 0)


def _read_header(data: bytes, name: str) -> Image.Image:
    """Opens an image without decoding it. Refuses one that is empty, huge or a stack of pages."""
    if not data:
        raise UnreadableImageError(name, "the file is empty")
    try:
        header: Image.Image = Image.open(io.BytesIO(data))
    except UnidentifiedImageError:
        header = _open_heif(data) if data[8:12] in _HEIF_BRANDS else _open_float_tiff(data)
    if header.width * header.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if header.format == "TIFF" and getattr(header, "is_animated", False):
        size = header.size
        header.seek(1)
        if header.size == size:  # A smaller page is only a preview of the first.
            raise UnreadableImageError(
                name,
                "it is a TIFF with several pages, such as the bands of a multispectral image, and "
                "a model takes one grey or RGB image; save the bands that you need as one",
            )
        header.seek(0)
    return header


def _open_heif(data: bytes) -> Image.Image:
    try:
        import pillow_heif
    except ModuleNotFoundError as error:
        raise MissingExtraError("HEIC", "heic") from error
    return pillow_heif.HeifImageFile(io.BytesIO(data))


def _open_float_tiff(data: bytes) -> Image.Image:
    """Returns a stand-in header for a TIFF that Pillow can't open, such as one of RGB floats."""
    tags = Image.Exif()
    tags.load(data)
    size = tags[_TAG.ImageWidth], tags[_TAG.ImageLength]
    if size[0] * size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError
    header = Image.new("1", size, None)
    header.info["tiff_tags"] = dict(tags)
    return header


def _tiff_tags(header: Image.Image) -> Mapping[int, Any]:
    return getattr(header, "tag_v2", None) or header.info.get("tiff_tags", {})


@contextlib.contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    """Turns a decoder's error into one that says whether the image is bad or can't be reached."""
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
