"""Reads the sizes of image files, without decoding them where the header is enough."""

import contextlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from PIL import ExifTags, Image

from vit_jax.data.decode import MAX_PIXELS, UnreadableImageError, decode_layers, read_file

T = TypeVar("T")

_FILES_PER_TASK = 64


def upright_size(path: Path) -> tuple[int, int] | None:
    """Returns the height and the width after any EXIF rotation, or None for an unreadable file."""
    with contextlib.suppress(Exception), Image.open(path) as header:  # If it fails, we decode.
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


def map_files(read: Callable[[Path], T], paths: Sequence[Path]) -> list[T]:
    """Returns `read(path)` for each of the paths, in order, using threads."""
    groups = (paths[n : n + _FILES_PER_TASK] for n in range(0, len(paths), _FILES_PER_TASK))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [x for found in pool.map(lambda group: [*map(read, group)], groups) for x in found]
