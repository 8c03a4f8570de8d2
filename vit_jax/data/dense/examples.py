"""Turns annotated images into training examples. Detection's are in `objects.py`."""

import dataclasses
from typing import Protocol

import cv2
import numpy as np

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import ImageSettings
from vit_jax.data.decode import Pixels
from vit_jax.data.dense import canvas
from vit_jax.data.dense.canvas import Size
from vit_jax.data.dense.source import Scene, Scenes

Example = dict[str, np.ndarray]

# As in mmsegmentation, a crop is drawn again while one class has this share of its pixels.
_MAX_CLASS_SHARE, _CROP_TRIES = 0.75, 11


class Examples(Protocol):
    """Makes the training examples of one kind of dense model."""

    def groups(self, split: Scenes, pp: ImageSettings) -> dict[Size, list[int]]:
        """Returns the indices of the images that train on each canvas."""

    def draw(
        self, scene: Scene, pixels: Pixels, shape: Size, pp: ImageSettings, rng: np.random.Generator
    ) -> Example:
        """Returns a randomly augmented example, on a canvas of `shape`."""


@dataclasses.dataclass(frozen=True)
class Crops:
    """Makes segmentation's examples. `limits` are the short and the long side at scale 1."""

    limits: Size

    def groups(self, split: Scenes, pp: ImageSettings) -> dict[Size, list[int]]:
        """Returns one canvas for all the images, because all crops have one shape."""
        return {(self.limits[0], pp.crop_width or self.limits[0]): list(range(split.size))}

    def draw(
        self, scene: Scene, pixels: Pixels, shape: Size, pp: ImageSettings, rng: np.random.Generator
    ) -> Example:
        """Returns a crop of the randomly scaled and flipped image, with its `labels`."""
        assert scene.read_labels
        scale = rng.uniform(pp.min_scale, pp.max_scale)
        size = canvas.scaled_size(scene.size, self.limits, scale)
        labels = canvas.resize(scene.read_labels(), size, nearest=True)
        for _ in range(_CROP_TRIES):
            top, left = (rng.integers(max(n - m, 0) + 1) for n, m in zip(size, shape, strict=True))
            crop = np.s_[top : top + shape[0], left : left + shape[1]]
            counts = np.bincount(labels[crop].ravel() + 1)[1:]  # Without the ignored pixels.
            if counts.max(initial=0) < _MAX_CLASS_SHARE * counts.sum():
                break
        pixels, labels = canvas.resize(pixels, size)[crop], labels[crop]
        if pp.flip and rng.random() < 0.5:
            pixels, labels = pixels[:, ::-1], labels[:, ::-1]
        return jitter_and_pad(pixels, shape, pp, rng) | {"labels": canvas.pad(labels, shape, -1)}


@dataclasses.dataclass(frozen=True)
class WholeImages:
    """Makes segmentation's examples of whole images, which are resized as in evaluation."""

    like: Preprocessing

    def groups(self, split: Scenes, pp: ImageSettings) -> dict[Size, list[int]]:
        """Returns the indices of the images on each canvas."""
        return canvas.group_by_canvas((scene.size for scene in split.scenes), self.like.limits)

    def draw(
        self, scene: Scene, pixels: Pixels, shape: Size, pp: ImageSettings, rng: np.random.Generator
    ) -> Example:
        """Returns the randomly flipped image, with its `labels`."""
        assert scene.read_labels
        labels = scene.read_labels()
        if pp.flip and rng.random() < 0.5:
            pixels, labels = pixels[:, ::-1].copy(), labels[:, ::-1].copy()
        view = canvas.for_evaluation(pixels, self.like.limits, stretch=True, like=self.like)
        labels = canvas.resize(labels, tuple(view["size"].tolist()), nearest=True)
        return view | {"labels": canvas.pad(labels, shape, -1)}


def jitter_and_pad(
    pixels: Pixels, shape: Size, pp: ImageSettings, rng: np.random.Generator
) -> Example:
    """Returns the `image` on its canvas, with colour jitter if `pp.jitter`, and its `size`."""
    pixels = _jitter_colours(pixels, rng) if pp.jitter else pixels
    return {"image": canvas.pad(pixels, shape), "size": np.array(pixels.shape[:2], np.int32)}


def _jitter_colours(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """Applies mmsegmentation's photometric distortion. Each change is made half of the time."""

    def scale(x: np.ndarray, factor: float, offset: float = 0.0) -> np.ndarray:
        return np.clip(x * np.float32(factor) + np.float32(offset), 0, 255).astype(np.uint8)

    brightness, contrast, saturation, hue, contrast_first = rng.random(5) < 0.5
    factor = rng.uniform(0.5, 1.5) if contrast else 1.0
    pixels = scale(pixels, 1.0, rng.uniform(-32, 32) * brightness)
    pixels = scale(pixels, factor if contrast_first else 1.0)
    if saturation or hue:
        hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)
        hsv[..., 0] = (hsv[..., 0].astype(int) + rng.integers(-18, 18) * hue) % 180
        hsv[..., 1] = scale(hsv[..., 1], rng.uniform(0.5, 1.5) if saturation else 1.0)
        pixels = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
    return scale(pixels, 1.0 if contrast_first else factor)
