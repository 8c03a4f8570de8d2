"""Reads the images that a user gives to `predict` or `embed`, in any form that `images` takes."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.data.augment import crops
from vit_jax.data.damage import UnreadableImageError
from vit_jax.data.images import pixels_of
from vit_jax.data.layouts import listing
from vit_jax.data.pixel_range import Pixels
from vit_jax.errors import UserError

PathLike = str | os.PathLike[str]
AnyImage = PathLike | bytes | Image.Image | np.ndarray
AnyImages = AnyImage | Iterable[AnyImage]
# If one is given, it is told of each unreadable image, and that image is skipped.
OnUnreadable = Callable[[UnreadableImageError], None]

_MAX_BATCH_SIZE = 32
_LONGEST_ASPECT = 20  # Attention's memory grows with the square of an image's area.


def list_images(images: Any, *, at_least_one: bool = False) -> list[AnyImage]:
    """Returns one image, several, or a batch in one array, as a list. Folders are expanded."""
    is_one = isinstance(images, str | bytes | bytearray | memoryview) or hasattr(images, "read")
    if hasattr(images, "ndim") and not is_one:
        images = np.asarray(images)
        is_one = images.ndim != 4 and not (images.ndim == 1 and images.dtype.kind in "OU")
    found: list[AnyImage] = []
    for image in [images] if is_one or not isinstance(images, Iterable) else images:
        if isinstance(image, str | os.PathLike):
            found += listing.expand([image])
        else:
            found.append(image.read() if hasattr(image, "read") else image)
    if at_least_one and not found:
        raise UserError("No images are given.")
    return found


def is_float(image: Any) -> bool:
    """Returns whether an image is an array of floats, from any library."""
    return "float" in str(getattr(image, "dtype", ""))


def batches(
    preprocessing: Preprocessing, images: Sequence[AnyImage], on_unreadable: OnUnreadable | None
) -> Iterator[tuple[list[str | None], UInt8[np.ndarray, "batch height width 3"]]]:
    """Yields each batch's file names and evaluation crops. The last batch is padded with zeros."""
    # Batches of one size need only one compilation, and this size needs the least padding.
    num_batches = math.ceil(len(images) / _MAX_BATCH_SIZE)
    batch_size = math.ceil(len(images) / max(num_batches, 1))
    readable = read_whole_images(preprocessing, images, on_unreadable, crop=True)
    while group := list(itertools.islice(readable, batch_size)):
        batch = np.zeros((batch_size, *preprocessing.size, 3), np.uint8)
        batch[: len(group)] = [pixels for _, pixels in group]
        yield [file for file, _ in group], batch


def uncropped_batch(
    preprocessing: Preprocessing, images: Sequence[AnyImage], patch: int
) -> UInt8[np.ndarray, "batch height width 3"]:
    """Resizes images so that their short side is the model's, and their sides are whole patches."""
    resized = []
    for _, pixels in read_whole_images(preprocessing, images, None):
        shape = pixels.shape[:2]
        if max(shape) > _LONGEST_ASPECT * min(shape):
            raise UserError(
                f"An image of {shape[0]}x{shape[1]} px is over {_LONGEST_ASPECT} times as long as "
                "it is wide, so it can't keep its aspect ratio; cut it into pieces."
            )
        scale = min(preprocessing.size) / min(shape) / patch
        height, width = (max(round(side * scale), 1) * patch for side in shape)
        resized.append(crops.resized_whole(pixels, (height, width), preprocessing.filter))
        if resized[-1].shape != resized[0].shape:
            raise UserError(
                f"With their aspect ratios, the images come to {resized[0].shape[:2]} and "
                f"{(height, width)}, which can't share a batch; give them one at a time."
            )
    return np.stack(resized)


def read_whole_images(
    preprocessing: Preprocessing,
    images: Sequence[AnyImage],
    on_unreadable: OnUnreadable | None,
    *,
    crop: bool = False,
) -> Iterator[tuple[str | None, Pixels]]:
    """Yields each image's file name, if it has one, and its pixels or its evaluation `crop`."""
    preprocessing.require_rgb_or_grey()

    def read(index: int) -> tuple[str | None, Pixels]:
        image = images[index]
        pixels = pixels_of(image, f"inputs[{index}]", pixel_options=preprocessing.pixel_options)
        if crop:
            pixels = crops.render(crops.evaluation_view(pixels, preprocessing), preprocessing)
        return os.fspath(image) if isinstance(image, str | os.PathLike) else None, pixels

    at_once = _MAX_BATCH_SIZE if crop else os.cpu_count() or 1  # Whole images may be large.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for first in range(0, len(images), at_once):
            indices = range(first, min(first + at_once, len(images)))
            for future in [pool.submit(read, index) for index in indices]:
                try:
                    yield future.result()
                except UnreadableImageError as error:
                    if on_unreadable is None:
                        raise
                    on_unreadable(error)
