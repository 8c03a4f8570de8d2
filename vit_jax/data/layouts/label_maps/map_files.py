"""Reads one label map's file: the pixel values that it holds, and later their classes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from vit_jax.data import open_file_limit
from vit_jax.data.decode import MAX_PIXELS
from vit_jax.data.dense.canvas import Size
from vit_jax.data.dense.digests import region_checksums
from vit_jax.data.layouts.label_maps.class_tables import Colour
from vit_jax.errors import UserError

_MAX_COLOURS = 4096


class PixelValue(NamedTuple):
    """One value in a map. `number` is its grey level or palette index, and None for a colour."""

    number: int | None
    colour: Colour

    @property
    def grey(self) -> int | None:
        """The level of its colour, if that is a grey."""
        return self.colour[0] if len(set(self.colour)) == 1 else None


class MapSummary(NamedTuple):
    """The distinct values in one label map.

    Attributes:
      kind: how they are stored. Three equal channels are `grey`, and one bit is a `palette`.
      checksums: for each value, a checksum of where it lies. Only `summarise` fills them in.
    """

    path: Path
    size: Size
    kind: Literal["grey", "palette", "colours"]
    values: tuple[PixelValue, ...]
    palette: bytes = b""
    checksums: tuple[int, ...] = ()

    def palette_has(self, value: PixelValue) -> bool:
        """Returns whether the palette has that colour at that index, even if no pixel uses it."""
        return self.palette[3 * (value.number or 0) :][:3] == bytes(value.colour)


Maps = Sequence[MapSummary]


def summarise(path: Path) -> MapSummary:
    """Reads a whole label map, and returns its summary."""
    with _open_map(path) as image:
        summary, checksums = _list_values(image, path), region_checksums(_pixel_keys(image))
    return summary._replace(checksums=tuple(checksums.values()))


def read_labels(path: Path, labels_of: Callable[[MapSummary], Sequence[int]]) -> np.ndarray:
    """Reads each pixel's class. `labels_of` returns the class of each of a summary's values."""
    with _open_map(path) as image:
        summary, stored = _list_values(image, path), _pixel_keys(image)
        is_rgb = image.mode == "RGB"
    labels = np.array(labels_of(summary), np.int16)
    keys = np.array([value.number for value in summary.values])
    if is_rgb:
        keys = np.array([value.colour for value in summary.values]) @ (1 << 16, 1 << 8, 1)
    elif keys[0] >= 0 and keys[-1] < 1 << 16:  # A look-up table is faster than a search.
        table = np.zeros(keys[-1] + 1, np.int16)
        table[keys] = labels
        return table[stored]
    return labels[np.searchsorted(keys, stored)]


def _pixel_keys(image: Image.Image) -> np.ndarray:
    """Returns one whole number for each pixel. The numbers sort as the map's values do."""
    stored = np.asarray(image)
    if stored.ndim == 3:
        stored = stored.astype(np.int32)
        return stored[..., 0] << 16 | stored[..., 1] << 8 | stored[..., 2]
    return stored.astype(np.uint8) if stored.dtype == np.bool_ else stored


def _list_values(image: Image.Image, path: Path) -> MapSummary:
    """Returns an image's distinct values, sorted."""
    size = image.height, image.width
    if image.mode.startswith("I"):
        stored = np.unique(np.asarray(image)).tolist()
    elif counted := image.getcolors(_MAX_COLOURS):
        stored = sorted(value for _, value in counted)
    else:
        raise ValueError(f"it has over {_MAX_COLOURS:,} colours, as a photograph has")
    if image.mode == "RGB":
        values = tuple(PixelValue(PixelValue(None, colour).grey, colour) for colour in stored)
        is_grey = all(value.number is not None for value in values)
        return MapSummary(path, size, "grey" if is_grey else "colours", values)
    if image.mode == "1":
        values = tuple(PixelValue(n, (255 * n,) * 3) for n in sorted({int(x > 0) for x in stored}))
        return MapSummary(path, size, "palette", values)
    palette = bytes(image.getpalette() or ())
    # Indices that are saved with no palette get one that is all black.
    if image.mode == "P" and (any(palette) or stored == [0]):
        colours = (tuple(palette[3 * n : 3 * n + 3]) or (0, 0, 0) for n in stored)
        return MapSummary(path, size, "palette", tuple(map(PixelValue, stored, colours)), palette)
    return MapSummary(path, size, "grey", tuple(PixelValue(n, (n,) * 3) for n in stored))


@contextlib.contextmanager
def _open_map(path: Path) -> Iterator[Image.Image]:
    """Opens a label map, and refuses one whose labels would not be read exactly."""
    try:
        with Image.open(path) as image:
            if image.format in ("JPEG", "MPO") or image.mode in ("F", "CMYK", "YCbCr", "LAB", "PA"):
                raise ValueError(f"it is {image.mode} {image.format}, not a PNG of exact labels")
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
            # The tile names the file's raw mode. Of one like RGB;16B, Pillow keeps only 8 bits.
            if len(image.getbands()) > 1 and ";16" in str(image.tile):
                raise ValueError("it has several channels of 16 bits; save it with one")
            if (pages := getattr(image, "n_frames", 1)) > 1:
                raise ValueError(f"it has {pages} pages; save one, with a value for each class")
            # Pillow applies a TIFF's orientation, and no other format's.
            if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) > 1:
                raise ValueError("it has an EXIF rotation; save it upright, without that tag")
            if image.mode not in ("RGBA", "LA"):
                yield image
            elif image.getchannel("A").getextrema() == (255, 255):
                yield image.convert(image.mode[:-1])
            else:
                raise ValueError("it is partly transparent; give those pixels a label or a colour")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        open_file_limit.raise_if_exhausted(error)
        raise UserError(f"Can't read the label map {path}: {error}.") from error
