"""An image's upright size, from its header wherever that tells it."""

import contextlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from PIL import ExifTags, Image

from vit_jax.data.decode import MAX_PIXELS, UnreadableImageError, decode_layers, read_file

T = TypeVar("T")

_FILES_AT_ONCE = 64


def upright_size(path: Path) -> tuple[int, int] | None:
    """The height and the width that decoding gives, or None for a file that can't be read."""
    with contextlib.suppress(Exception), Image.open(path) as header:  # Decoding has the last word.
        size = header.height, header.width
        if size[0] * size[1] > MAX_PIXELS:
            return None
        if header.format in ("JPEG", "MPO", "PNG"):
            tags = Image.Exif()  # `getexif` would decode a PNG, and heed XMP as OpenCV does not.
            tags.load(header.info.get("exif", b""))
            return size[::-1] if tags.get(ExifTags.Base.Orientation) in (5, 6, 7, 8) else size
        if header.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            return size
    with contextlib.suppress(UnreadableImageError):
        height, width, _ = decode_layers(read_file(path), str(path)).colour.shape
        return height, width
    return None


def of_each(read: Callable[[Path], T], paths: Sequence[Path]) -> list[T]:
    """In order, on threads."""
    groups = (paths[n : n + _FILES_AT_ONCE] for n in range(0, len(paths), _FILES_AT_ONCE))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [x for found in pool.map(lambda group: [*map(read, group)], groups) for x in found]
