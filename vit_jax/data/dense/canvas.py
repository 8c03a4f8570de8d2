"""Fits images of any size onto a few canvases, because XLA compiles once for each shape.

An image's canvas depends on that image alone, so its predictions do not depend on its batch.
`limits` is the largest allowed short side and long side, such as (800, 1333). If it is an
`ExactSize`, every image is squashed to that, which is then the only canvas.
"""

import collections
from collections.abc import Iterable

import cv2
import numpy as np

from vit_jax.config.preprocessing import ExactSize, Preprocessing
from vit_jax.data.augment.crops import resized_whole
from vit_jax.data.decode import Pixels

Size = tuple[int, int]  # A height and a width.

STRIDE = 32  # Of a backbone's coarsest feature map.
# Most photographs have one of these shapes, and then get the padding of the PVT authors' code.
_ASPECTS = (1, 4 / 3, 3 / 2, 2)


def round_up(side: float) -> int:
    """Rounds up to a multiple of `STRIDE`."""
    return -(-round(side) // STRIDE) * STRIDE


def fit_size(size: Size, limits: tuple[float, float]) -> Size:
    """Returns the largest size within the limits that has the aspect ratio of `size`."""
    scale = min(limits[0] / min(size), limits[1] / max(size))
    return max(int(size[0] * scale + 0.5), 1), max(int(size[1] * scale + 0.5), 1)


def scaled_size(size: Size, limits: Size, scale: float) -> Size:
    """Returns the size that training resizes an image to, at `scale` times the usual one."""
    if isinstance(limits, ExactSize):
        return max(round(limits.height * scale), 1), max(round(limits.width * scale), 1)
    return fit_size(size, (limits[0] * scale, limits[1] * scale))


def _fit_size_rounding_down(size: Size, limits: Size) -> Size:
    """Computes `fit_size` as transformers does: the long side follows from the short one."""
    short, long = sorted(size)
    side: float = limits[1] * short / long if long / short * limits[0] > limits[1] else limits[0]
    if round(side) == short and long <= limits[1]:
        return size
    short, long = max(round(side), 1), int(side * long / short)
    return (short, long) if size[0] <= size[1] else (long, short)


def canvas_for(size: Size, limits: Size) -> Size:
    """Returns the smallest canvas that holds an image of `size`, once it fits the limits."""
    if isinstance(limits, ExactSize):
        return limits.height, limits.width
    (height, width), (short, long) = fit_size(size, limits), limits
    lengths = [round_up(min(short * aspect, long)) for aspect in (*_ASPECTS, long)]
    length = next(n for n in lengths if n >= max(height, width))
    return (round_up(short), length) if height <= width else (length, round_up(short))


def group_by_canvas(sizes: Iterable[Size], limits: Size) -> dict[Size, list[int]]:
    """Returns the indices of the images that go on each canvas."""
    groups = collections.defaultdict(list)
    for index, size in enumerate(sizes):
        groups[canvas_for(size, limits)].append(index)
    return dict(sorted(groups.items()))


def resize(pixels: np.ndarray, size: Size, *, nearest: bool = False) -> np.ndarray:
    """Resizes as mmcv does: bilinearly without antialiasing, or by the `nearest` pixel."""
    rule = cv2.INTER_NEAREST_EXACT if nearest else cv2.INTER_LINEAR
    return cv2.resize(pixels, size[::-1], interpolation=rule)


def pad(x: np.ndarray, shape: tuple[int, ...], fill: int = 0) -> np.ndarray:
    """Pads the leading axes of `x` at their ends, up to `shape`."""
    result = np.full((*shape, *x.shape[len(shape) :]), fill, x.dtype)
    result[tuple(map(slice, x.shape))] = x
    return result


def for_evaluation(
    pixels: Pixels, limits: Size, *, stretch: bool, like: Preprocessing | None = None
) -> dict[str, np.ndarray]:
    """Resizes an image to the limits, and returns the `image` on its canvas and its `size` there.

    With `stretch`, each side then grows to a multiple of 32, as in the PVT authors' segmentation.
    `like` gives the resizing filter and the rounding, if they are not mmcv's.
    """
    original = (pixels.shape[0], pixels.shape[1])
    fit = _fit_size_rounding_down if like and like.round_down else fit_size
    is_exact = isinstance(limits, ExactSize)
    size = (limits[0], limits[1]) if is_exact else fit(original, limits)
    pixels = resized_whole(pixels, size, like.filter) if like else resize(pixels, size)
    if stretch and not is_exact:
        size = (round_up(size[0]), round_up(size[1]))
        pixels = resize(pixels, size)
    return {"image": pad(pixels, canvas_for(original, limits)), "size": np.array(size, np.int32)}
