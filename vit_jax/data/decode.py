"""From an image file's bytes to upright, 8-bit RGB pixels."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from vit_jax.config.preprocessing import Tones
from vit_jax.data.tones import Layers, rendered, warn_if_squeezed
from vit_jax.data.tones import Pixels as Pixels  # Public here too.
from vit_jax.data.tones import UnreadableImageError as UnreadableImageError
from vit_jax.errors import MissingExtraError

MAX_PIXELS = 80_000_000

_LONGEST_IN_OPENCV = 1_000_000
_JPEG_REDUCTIONS = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,  # These flags set the scale alone.
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
}
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"mif1", b"msf1")


def read_image(path: Path, needed_side: int | None = None, tones: Tones | None = None) -> Pixels:
    """Decodes a file by its contents, whatever its name says."""
    return decode_image(read_file(path), str(path), needed_side, tones)


def read_file(path: Path) -> bytes:
    """An image file's bytes."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImageError(str(path), error.strerror or str(error)) from error


def decode_image(
    data: bytes, name: str, needed_side: int | None = None, tones: Tones | None = None
) -> Pixels:
    """Applies the EXIF rotation, and a model's `tones`. Without them, nothing is checked.

    With `needed_side`, a JPEG is decoded at the smallest scale that leaves both sides that long.
    """
    layers = decode_layers(data, name, needed_side)
    if layers.colour.dtype == np.uint16 and not (tones and tones.levels):
        if tones:
            warn_if_squeezed(layers.colour, name)
        # The decoders' own rounding, which weights without `levels` were trained on.
        eight_bits = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
        layers = layers._replace(colour=eight_bits)  # type: ignore[arg-type]
    return rendered(layers, name, tones)


def decode_layers(data: bytes, name: str, needed_side: int | None = None) -> Layers:
    """An upright image, in the type that it is stored in."""
    with _reading(data, name):
        header = _header(data)
        alpha = None
        if header.has_transparency_data:
            alpha = np.asarray(ImageOps.exif_transpose(header).convert("RGBA").getchannel("A"))
        # OpenCV can miss the rotation of the first two, and multiplies a TIFF by its alpha.
        if (
            header.format in ("WEBP", "AVIF", "HEIF")
            or (header.format, header.mode) == ("TIFF", "RGBA")
            or max(header.size) > _LONGEST_IN_OPENCV
        ):
            return Layers(np.asarray(ImageOps.exif_transpose(header).convert("RGB")), alpha)
        flags = cv2.IMREAD_COLOR_RGB | _reduction(header, needed_side)
        if header.format not in ("JPEG", "MPO"):  # Only so does OpenCV read a grey float TIFF.
            flags = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
        colour = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if colour is None:
        raise UnreadableImageError(name, "it is cut off or damaged")
    if flags & cv2.IMREAD_ANYCOLOR:
        colour = np.dstack([colour] * 3) if colour.ndim == 2 else colour[..., 2::-1].copy()
    return Layers(colour, alpha)


def is_plain(data: bytes, name: str) -> bool:
    """Whether an image has 8 bits and no transparency, so that all `Tones` leave it alone."""
    with _reading(data, name):
        header = _header(data)
        if header.has_transparency_data:
            return False
        if header.format == "PNG":
            return data[24] <= 8  # Its bit depth. Pillow shows 16-bit colour as 8.
    return header.format in ("JPEG", "MPO", "WEBP", "HEIF") or (
        decode_layers(data, name).colour.dtype == np.uint8
    )


@contextlib.contextmanager
def _reading(data: bytes, name: str) -> Iterator[None]:
    if not data:
        raise UnreadableImageError(name, "the file is empty")
    try:
        yield
    except Image.DecompressionBombError as error:
        cause = f"it has more than the limit of {MAX_PIXELS:,} pixels"
        raise UnreadableImageError(name, cause) from error
    except MissingExtraError as error:
        raise UnreadableImageError(name, str(error).rstrip(".")) from error
    except Exception as error:  # Each of Pillow's parsers fails in its own way.
        raise UnreadableImageError(name, "it is damaged, or in no supported format") from error


def _header(data: bytes) -> Image.Image:
    """The image, not yet decoded."""
    try:
        header: Image.Image = Image.open(io.BytesIO(data))
    except UnidentifiedImageError:
        header = _heif(data) if data[8:12] in _HEIF_BRANDS else _float_tiff(data)
    _require_small(header.size)
    return header


def _heif(data: bytes) -> Image.Image:
    try:
        import pillow_heif
    except ModuleNotFoundError as error:
        raise MissingExtraError("HEIC", "heic") from error
    return pillow_heif.HeifImageFile(io.BytesIO(data))


def _float_tiff(data: bytes) -> Image.Image:
    """Pillow opens none that has colours or 64 bits, so a blank image of its size stands in."""
    tags = Image.Exif()
    tags.load(data)
    size = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
    _require_small(size)
    return Image.new("1", size, None)


def _require_small(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError


def _reduction(header: Image.Image, needed_side: int | None) -> int:
    if needed_side is None or header.format not in ("JPEG", "MPO"):  # Phones save JPEGs as MPO.
        return 0
    spare = min(header.size) // needed_side
    return next((flag for factor, flag in _JPEG_REDUCTIONS.items() if factor <= spare), 0)
