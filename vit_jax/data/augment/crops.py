"""Chooses the part of an image that the model sees, and cuts it out on the host."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import ImageSettings
from vit_jax.data.decode import Pixels

Size = tuple[int, int]

_PILLOW = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_OPENCV = {
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
    "bilinear_aliased": cv2.INTER_LINEAR,
    "area": cv2.INTER_AREA,
}
_MAX_DISCARDED_RATIO = 100
_ASPECTS = (0.75, 1.33)


class View(NamedTuple):
    """An image, and the box (x1, y1, x2, y2) of it that is to fill the model's input.

    The host resizes the whole image and then cuts the box out, as published evaluations do, unless
    `crop_first` is set.
    """

    pixels: Pixels
    box: tuple[float, float, float, float]
    crop_first: bool = False


def evaluation_view(pixels: Pixels, preprocessing: Preprocessing) -> View:
    """Returns the centre crop, with torchvision's rounding of the resized size."""
    (height, width), size = pixels.shape[:2], preprocessing.size
    rows, columns = map(preprocessing.side_before_crop, size)
    if not preprocessing.squash:
        rows, columns = max(rows, columns * height // width), max(columns, rows * width // height)
    whole = math.floor if preprocessing.round_down else round
    top, left = whole((rows - size[0]) / 2), whole((columns - size[1]) / 2)
    return _view_of_resized(pixels, (rows, columns), top, left, size)


def training_view(
    pixels: Pixels, preprocessing: Preprocessing, pp: ImageSettings, rng: np.random.Generator
) -> View:
    """Returns a random crop of the kind that `pp` names. With `pp.flip`, half are mirrored."""
    if pp.flip and rng.random() < 0.5:
        pixels = cv2.flip(pixels, 1)
    size = preprocessing.size
    match pp.augmentation:
        case "inception":
            return _inception_view(pixels, pp.min_area, rng)
        case "resized_crop":
            return _resized_crop_view(pixels, pp.min_area, rng)
        case "resize_crop":
            assert pp.resize is not None
            top, left = (int(rng.integers(pp.resize - n + 1)) for n in size)
            return _view_of_resized(pixels, (pp.resize, pp.resize), top, left, size)
        case "shift":
            pixels = _shifted(pixels, rng)
    return evaluation_view(pixels, preprocessing)


def needed_side(preprocessing: Preprocessing, pp: ImageSettings) -> int | None:
    """Returns the short side at which to decode images so that no training crop is enlarged.

    None means that they are decoded at their full size.
    """
    if pp.full_decode:
        return None
    if pp.augmentation in ("inception", "resized_crop") and pp.min_area:
        return math.ceil(max(preprocessing.size) / math.sqrt(pp.min_area * _ASPECTS[0]))
    if pp.augmentation == "none" and not pp.augment:  # `min_area` is 1.
        return math.ceil(max(preprocessing.size) / preprocessing.crop_fraction)
    return pp.resize if pp.augmentation == "resize_crop" else None


def render(view: View, preprocessing: Preprocessing) -> Pixels:
    """Resizes the view's box to the model's size, with the weights' filter."""
    (rows, columns), (x1, y1, x2, y2) = preprocessing.size, view.box
    y_scale, x_scale = rows / (y2 - y1), columns / (x2 - x1)
    whole = (round(view.pixels.shape[0] * y_scale), round(view.pixels.shape[1] * x_scale))
    # Resizing a thin strip whole, only to keep a square of it, could take gigabytes.
    if view.crop_first or math.prod(whole) > _MAX_DISCARDED_RATIO * rows * columns:
        part = view.pixels[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)]
        # OpenCV is four times as fast as Pillow, and a crop that only grows needs no antialiasing.
        if view.crop_first and min(y_scale, x_scale) >= 1:
            return cv2.resize(part, (columns, rows), interpolation=_OPENCV[preprocessing.filter])
        return resized_whole(part, preprocessing.size, preprocessing.filter)
    top, left = round(y1 * y_scale), round(x1 * x_scale)
    resized = resized_whole(view.pixels, whole, preprocessing.filter)
    return np.ascontiguousarray(resized[top : top + rows, left : left + columns])


def resized_whole(pixels: Pixels, size: Size, name: str) -> Pixels:
    """Resizes a whole image with the filter of that name, one of `preprocessing.FILTERS`."""
    if name in _PILLOW:
        return np.asarray(Image.fromarray(pixels).resize(size[::-1], _PILLOW[name]))
    return cv2.resize(pixels, size[::-1], interpolation=_OPENCV[name])


def _view_of_resized(pixels: Pixels, resized: Size, top: int, left: int, size: Size) -> View:
    """Returns the view that equals resizing the whole image and then cropping at (top, left)."""
    height, width = pixels.shape[:2]
    y1, y2 = (y * height / resized[0] for y in (top, top + size[0]))
    x1, x2 = (x * width / resized[1] for x in (left, left + size[1]))
    return View(pixels, (x1, y1, x2, y2))


def _inception_view(pixels: Pixels, min_area: float, rng: np.random.Generator) -> View:
    """Draws an Inception crop as TensorFlow does, in a way that favours small crops."""
    height, width = pixels.shape[:2]
    for _ in range(100):
        aspect = rng.uniform(*_ASPECTS)
        shortest = max(math.ceil(math.sqrt(min_area * height * width / aspect)), 1)
        tallest = min(height, math.floor(width / aspect))
        if shortest <= tallest:
            rows = int(rng.integers(shortest, tallest + 1))
            columns = round(rows * aspect)
            top, left = (int(rng.integers(room + 1)) for room in (height - rows, width - columns))
            return View(pixels, (left, top, left + columns, top + rows), crop_first=True)
    return View(pixels, (0, 0, width, height))


def _resized_crop_view(pixels: Pixels, min_area: float, rng: np.random.Generator) -> View:
    """Draws an Inception crop as torchvision and timm do, with a uniform area."""
    height, width = pixels.shape[:2]
    for _ in range(10):
        area, aspect = rng.uniform(min_area, 1) * height * width, (4 / 3) ** rng.uniform(-1, 1)
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = (int(rng.integers(room + 1)) for room in (height - rows, width - columns))
            break
    else:  # The largest central box of a legal shape.
        rows, columns = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
        top, left = (height - rows) // 2, (width - columns) // 2
    return View(pixels, (left, top, left + columns, top + rows), crop_first=True)


def _shifted(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Moves the image by up to an eighth of each side, and fills the gap by reflection."""
    height, width = pixels.shape[:2]
    y, x = height // 8, width // 8
    padded = cv2.copyMakeBorder(pixels, y, y, x, x, cv2.BORDER_REFLECT_101)
    top, left = rng.integers(2 * y + 1), rng.integers(2 * x + 1)
    return padded[top : top + height, left : left + width]
