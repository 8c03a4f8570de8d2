"""Fitting images of any size onto a few canvases, each of which is compiled once.

An image's canvas depends on that image alone, so its predictions do not depend on its batch.
"""

import collections
from collections.abc import Iterable

import cv2
import numpy as np

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.data.augment.crops import resized_whole
from vit_jax.data.decode import Pixels
from vit_jax.data.dense.source import Size

STEP = 32
# Most photographs have one of these shapes, and then get the canvas of the authors' evaluation.
_ASPECTS = (1, 4 / 3, 3 / 2, 2)


def rounded_up(side: float) -> int:
    """The next multiple of the coarsest stride."""
    return -(-round(side) // STEP) * STEP


def fitted(size: Size, limits: tuple[float, float]) -> Size:
    """The largest size of the same shape whose short and long sides are within the limits."""
    scale = min(limits[0] / min(size), limits[1] / max(size))
    return max(int(size[0] * scale + 0.5), 1), max(int(size[1] * scale + 0.5), 1)


def _rounded_down(size: Size, limits: Size) -> Size:
    """`fitted`, as transformers computes it: the long side follows from the short one."""
    short, long = sorted(size)
    side: float = limits[1] * short / long if long / short * limits[0] > limits[1] else limits[0]
    if round(side) == short and long <= limits[1]:
        return size
    short, long = max(round(side), 1), int(side * long / short)
    return (short, long) if size[0] <= size[1] else (long, short)


def canvas_for(size: Size, limits: Size) -> Size:
    """The smallest canvas that holds the fitted image."""
    (height, width), (short, long) = fitted(size, limits), limits
    lengths = [rounded_up(min(short * aspect, long)) for aspect in (*_ASPECTS, long)]
    length = next(n for n in lengths if n >= max(height, width))
    return (rounded_up(short), length) if height <= width else (length, rounded_up(short))


def by_canvas(sizes: Iterable[Size], limits: Size) -> dict[Size, list[int]]:
    """The images of each canvas, by their places."""
    groups = collections.defaultdict(list)
    for index, size in enumerate(sizes):
        groups[canvas_for(size, limits)].append(index)
    return dict(sorted(groups.items()))


def resized(pixels: np.ndarray, size: Size, *, labels: bool = False) -> np.ndarray:
    """Bilinear without antialiasing, as mmcv resizes. `labels` take the nearest pixel."""
    rule = cv2.INTER_NEAREST_EXACT if labels else cv2.INTER_LINEAR
    return cv2.resize(pixels, size[::-1], interpolation=rule)


def padded(x: np.ndarray, shape: tuple[int, ...], fill: int = 0) -> np.ndarray:
    """Extends the leading axes at their ends."""
    result = np.full((*shape, *x.shape[len(shape) :]), fill, x.dtype)
    result[tuple(map(slice, x.shape))] = x
    return result


def for_evaluation(
    pixels: Pixels, limits: Size, *, stretch: bool, like: Preprocessing | None = None
) -> dict[str, np.ndarray]:
    """The `image` on its canvas, and its `size` there.

    With `stretch`, as in the authors' segmentation, each side then grows to a multiple of 32.
    `like` gives the filter and the rounding, if they are not mmcv's.
    """
    original = (pixels.shape[0], pixels.shape[1])
    size = fitted(original, limits)
    if like and like.round_down:
        size = _rounded_down(original, limits)
    pixels = resized_whole(pixels, size, like.filter) if like else resized(pixels, size)
    if stretch:
        size = (rounded_up(size[0]), rounded_up(size[1]))
        pixels = resized(pixels, size)
    return {"image": padded(pixels, canvas_for(original, limits)), "size": np.array(size, np.int32)}
