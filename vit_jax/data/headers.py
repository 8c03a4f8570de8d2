"""What an image file says of itself, before it is decoded."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from vit_jax.data.pixel_range import UnreadableImageError
from vit_jax.errors import MissingExtraError

MAX_PIXELS = 80_000_000
LONGEST_IN_OPENCV = 1_000_000

_TAG = ExifTags.Base
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"mif1", b"msf1")


def read_header(data: bytes, name: str) -> Image.Image:
    """The image, not yet decoded."""
    if not data:
        raise UnreadableImageError(name, "the file is empty")
    try:
        header: Image.Image = Image.open(io.BytesIO(data))
    except UnidentifiedImageError:
        header = _heif(data) if data[8:12] in _HEIF_BRANDS else _float_tiff(data)
    _require_small(header.size)
    if header.format == "TIFF":
        _require_one_page(header, name)
    return header


def is_ordinary(header: Image.Image, data: bytes) -> bool:
    """Whether it is a JPEG, or an opaque 8-bit PNG that OpenCV reads."""
    if header.format != "PNG":
        return header.format in ("JPEG", "MPO")
    return (
        data[24] <= 8 and not header.has_transparency_data and max(header.size) <= LONGEST_IN_OPENCV
    )


def is_upright_png(header: Image.Image, data: bytes) -> bool:
    """Of 8 bits with an alpha channel, and with no EXIF. Pillow would decode it to find out."""
    is_png = header.format == "PNG" and header.mode in ("RGBA", "LA") and data[24] == 8
    return is_png and b"eXIf" not in data and b"Raw profile type exif" not in data


def may_be_deep(header: Image.Image, data: bytes) -> bool:
    """Pillow's mode does not tell, since it shows 16-bit colour as 8."""
    if header.format == "PNG":
        return data[24] > 8
    if tags := tiff_tags(header):
        return bool(np.max(tags.get(_TAG.BitsPerSample, 1)) > 8) or is_signed(header)
    return header.format in ("PPM", "JPEG2000")


def is_signed(header: Image.Image) -> bool:
    """Whether it is a TIFF of signed integers."""
    kinds = tiff_tags(header).get(_TAG.SampleFormat, 1)
    return 2 in (kinds if isinstance(kinds, tuple) else [kinds])


def has_no_eight_bits(header: Image.Image) -> bool:
    """Whether it is a TIFF, such as one of floats, that OpenCV reads only as it is stored."""
    return not header.format or bool(np.max(tiff_tags(header).get(_TAG.BitsPerSample, 1)) > 16)


def tiff_tags(header: Image.Image) -> Mapping[int, Any]:
    """Another format has none."""
    return getattr(header, "tag_v2", None) or header.info.get("tiff_tags", {})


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
    size = tags[_TAG.ImageWidth], tags[_TAG.ImageLength]
    _require_small(size)
    blank = Image.new("1", size, None)
    blank.info["tiff_tags"] = dict(tags)
    return blank


def _require_one_page(header: Image.Image, name: str) -> None:
    """Refuses a stack of bands or slices. Smaller pages are only previews of the first."""
    if getattr(header, "is_animated", False):
        size = header.size
        header.seek(1)
        is_stack = header.size == size
        header.seek(0)
        if is_stack:
            raise UnreadableImageError(
                name,
                "it is a TIFF with several pages, such as the bands of a multispectral image, and "
                "a model takes one grey or RGB image; save the bands that you need as one",
            )


def _require_small(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError
