"""Reading the images that a user gives for prediction: files, or any form in `data.images`."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.data.augment import crops
from vit_jax.data.decode import Pixels, UnreadableImageError
from vit_jax.data.images import pixels_of
from vit_jax.data.layouts import listing
from vit_jax.errors import UserError

T = TypeVar("T")
PathLike = str | os.PathLike[str]
AnyImage = PathLike | bytes | Image.Image | np.ndarray
AnyImages = AnyImage | Iterable[AnyImage]
OnUnreadable = Callable[[UnreadableImageError], None]

_LARGEST_BATCH = 32


def paths_of(files: PathLike | Iterable[PathLike]) -> list[Path]:
    """One file or folder, or several, as the images that they stand for."""
    return listing.expand([files] if isinstance(files, str | os.PathLike) else files)


def listed(images: Any, *, at_least_one: bool = False) -> list[AnyImage]:
    """One image or several, or a batch in one array, with each folder replaced by its images."""
    is_one = isinstance(images, str | bytes | bytearray | memoryview) or hasattr(images, "read")
    if hasattr(images, "ndim") and not is_one:
        images = np.asarray(images)
        is_one = images.ndim != 4 and not (images.ndim == 1 and images.dtype.kind in "OU")
    found: list[AnyImage] = []
    for image in [images] if is_one or not isinstance(images, Iterable) else images:
        if isinstance(image, str | os.PathLike):
            found += paths_of(image)
        else:
            found.append(image.read() if hasattr(image, "read") else image)
    if at_least_one and not found:
        raise UserError("No images are given.")
    return found


def is_float(image: Any) -> bool:
    """Whether it is an array of floats, of any library."""
    return "float" in str(getattr(image, "dtype", ""))


def cropped(preprocessing: Preprocessing, path: AnyImage, name: str = "the input") -> Pixels:
    """As a classifier sees it in evaluation."""
    pixels = pixels_of(path, name, tones=preprocessing.tones)
    return crops.render(crops.evaluation_view(pixels, preprocessing), preprocessing)


def batches(
    preprocessing: Preprocessing, images: Sequence[AnyImage], on_unreadable: OnUnreadable | None
) -> Iterator[tuple[list[str | None], UInt8[np.ndarray, "batch height width 3"]]]:
    """Some images' files, and their crops. A batch with fewer files than rows is padded."""
    preprocessing.require_rgb_or_grey()
    # Batches of one size need one compilation, and of even sizes little padding.
    size = math.ceil(len(images) / (math.ceil(len(images) / _LARGEST_BATCH) or 1))
    readable = _with_files(
        images, functools.partial(cropped, preprocessing), on_unreadable, _LARGEST_BATCH
    )
    while group := list(itertools.islice(readable, size)):
        batch = np.zeros((size, *preprocessing.size, 3), np.uint8)
        batch[: len(group)] = [pixels for _, pixels in group]
        yield [file for file, _ in group], batch


def whole(
    preprocessing: Preprocessing, images: Sequence[AnyImage], on_unreadable: OnUnreadable | None
) -> Iterator[tuple[str | None, Pixels]]:
    """Each image's file, and all its pixels."""
    preprocessing.require_rgb_or_grey()
    tones, at_once = preprocessing.tones, os.cpu_count() or 1
    read = functools.partial(pixels_of, tones=tones)
    return _with_files(images, read, on_unreadable, at_once)


def read_each(
    paths: Sequence[T],
    read: Callable[[T], Pixels],
    on_unreadable: OnUnreadable | None,
    at_once: int,
) -> Iterator[tuple[T, Pixels]]:
    """In order, on threads. With `on_unreadable`, a bad image is passed over."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for first in range(0, len(paths), at_once):
            group = paths[first : first + at_once]
            for path, future in [(path, pool.submit(read, path)) for path in group]:
                try:
                    yield path, future.result()
                except UnreadableImageError as error:
                    if on_unreadable is None:
                        raise
                    on_unreadable(error)


def _with_files(
    images: Sequence[AnyImage],
    read: Callable[[Any, str], Pixels],
    on_unreadable: OnUnreadable | None,
    at_once: int,
) -> Iterator[tuple[str | None, Pixels]]:
    """An image that is no file is named in messages by its place."""
    places = range(len(images))
    each = read_each(places, lambda n: read(images[n], f"inputs[{n}]"), on_unreadable, at_once)
    for place, pixels in each:
        image = images[place]
        yield os.fspath(image) if isinstance(image, str | os.PathLike) else None, pixels
