"""What one label map holds, before anything is known of what that means."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from vit_jax.data import open_file_limit
from vit_jax.data.decode import MAX_PIXELS
from vit_jax.data.dense.digests import region_checksums
from vit_jax.data.dense.source import Size
from vit_jax.data.layouts.label_maps.class_tables import Colour
from vit_jax.errors import UserError

_MOST_COLOURS = 4096


class Mark(NamedTuple):
    """A kind of pixel. Its `number` is a grey value or a palette's index, and a colour has none."""

    number: int | None
    colour: Colour

    @property
    def level(self) -> int | None:
        """The grey that it shows, if it is grey."""
        return self.colour[0] if len(set(self.colour)) == 1 else None


class Contents(NamedTuple):
    """A map's marks. Three equal channels are `grey`, and one bit is a `palette` of two.

    `checksums` tells where each mark lies. Only `contents_of` fills it in.
    """

    path: Path
    size: Size
    kind: Literal["grey", "palette", "colours"]
    marks: tuple[Mark, ...]
    palette: bytes = b""
    checksums: tuple[int, ...] = ()

    def shows(self, mark: Mark) -> bool:
        """Whether its palette has that colour at that index, used or not."""
        return self.palette[3 * (mark.number or 0) :][:3] == bytes(mark.colour)


def contents_of(path: Path) -> Contents:
    """Reads the whole file."""
    with _opened(path) as image:
        contents, checksums = _contents(image, path), region_checksums(_stored(image))
    return contents._replace(checksums=tuple(checksums.values()))


def read_labels(path: Path, labels_of: Callable[[Contents], Sequence[int]]) -> np.ndarray:
    """Each pixel's label, given one for each mark."""
    with _opened(path) as image:
        contents, stored = _contents(image, path), _stored(image)
        is_rgb = image.mode == "RGB"
    labels = np.array(labels_of(contents), np.int16)
    keys = np.array([mark.number for mark in contents.marks])
    if is_rgb:
        keys = np.array([mark.colour for mark in contents.marks]) @ (1 << 16, 1 << 8, 1)
    elif keys[0] >= 0 and keys[-1] < 1 << 16:
        table = np.zeros(keys[-1] + 1, np.int16)
        table[keys] = labels
        return table[stored]
    return labels[np.searchsorted(keys, stored)]


def _stored(image: Image.Image) -> np.ndarray:
    """Returns one whole number for each pixel. The numbers sort as the map's marks do."""
    stored = np.asarray(image)
    if stored.ndim == 3:
        stored = stored.astype(np.int32)
        return stored[..., 0] << 16 | stored[..., 1] << 8 | stored[..., 2]
    return stored.astype(np.uint8) if stored.dtype == np.bool_ else stored


def _contents(image: Image.Image, path: Path) -> Contents:
    """The marks are in the order of what is stored."""
    size = image.height, image.width
    if image.mode.startswith("I"):
        values = np.unique(np.asarray(image)).tolist()
    elif counted := image.getcolors(_MOST_COLOURS):
        values = sorted(value for _, value in counted)
    else:
        raise ValueError(f"it has over {_MOST_COLOURS:,} colours, as a photograph has")
    if image.mode == "RGB":
        marks = tuple(Mark(Mark(None, colour).level, colour) for colour in values)
        is_grey = all(mark.number is not None for mark in marks)
        return Contents(path, size, "grey" if is_grey else "colours", marks)
    if image.mode == "1":
        marks = tuple(Mark(n, (255 * n,) * 3) for n in sorted({int(x > 0) for x in values}))
        return Contents(path, size, "palette", marks)
    palette = bytes(image.getpalette() or ())
    # Indices that are saved with no palette get one that is all black.
    if image.mode == "P" and (any(palette) or values == [0]):
        marks = tuple(Mark(n, tuple(palette[3 * n : 3 * n + 3]) or (0, 0, 0)) for n in values)
        return Contents(path, size, "palette", marks, palette)
    return Contents(path, size, "grey", tuple(Mark(n, (n,) * 3) for n in values))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.format in ("JPEG", "MPO") or image.mode in ("F", "CMYK", "YCbCr", "LAB", "PA"):
                raise ValueError(f"it is {image.mode} {image.format}, not a PNG of exact labels")
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
            if len(image.getbands()) > 1 and ";16" in str(image.tile):  # Pillow keeps the top 8.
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
