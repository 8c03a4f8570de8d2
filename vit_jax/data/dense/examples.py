"""From an annotated image to a training example, with the papers' augmentation."""

import dataclasses
from typing import Protocol

import cv2
import numpy as np

from vit_jax.config.settings import ImageSettings
from vit_jax.data.decode import Pixels
from vit_jax.data.dense import canvas
from vit_jax.data.dense.source import Scene, Scenes, Size

Example = dict[str, np.ndarray]

_CROP_TRIES, _LARGEST_SHARE = 10, 0.75


class Examples(Protocol):
    """How one kind of model sees its training images."""

    def groups(self, split: Scenes, pp: ImageSettings) -> dict[Size, list[int]]:
        """The images that go on each canvas."""

    def draw(
        self, scene: Scene, pixels: Pixels, shape: Size, pp: ImageSettings, rng: np.random.Generator
    ) -> Example:
        """An augmented example, on a canvas of that shape."""


@dataclasses.dataclass(frozen=True)
class Crops:
    """For segmentation: a crop of a randomly scaled image, with its `labels`."""

    limits: Size

    def groups(self, split: Scenes, pp: ImageSettings) -> dict[Size, list[int]]:
        """All crops have one shape."""
        return {(self.limits[0], pp.crop_width or self.limits[0]): list(range(split.size))}

    def draw(
        self, scene: Scene, pixels: Pixels, shape: Size, pp: ImageSettings, rng: np.random.Generator
    ) -> Example:
        """The crop is drawn again, a few times, while one class has most of it."""
        assert scene.read_labels
        scale = rng.uniform(pp.min_scale, pp.max_scale)
        size = canvas.fitted(scene.size, (self.limits[0] * scale, self.limits[1] * scale))
        labels = canvas.resized(scene.read_labels(), size, labels=True)
        for _ in range(_CROP_TRIES + 1):
            top, left = (rng.integers(max(n - m, 0) + 1) for n, m in zip(size, shape, strict=True))
            crop = np.s_[top : top + shape[0], left : left + shape[1]]
            counts = np.bincount(labels[crop].ravel() + 1)[1:]
            if counts.max(initial=0) < _LARGEST_SHARE * counts.sum():
                break
        pixels, labels = canvas.resized(pixels, size)[crop], labels[crop]
        if pp.flip and rng.random() < 0.5:
            pixels, labels = pixels[:, ::-1], labels[:, ::-1]
        return placed(pixels, shape, pp, rng) | {"labels": canvas.padded(labels, shape, -1)}


def placed(pixels: Pixels, shape: Size, pp: ImageSettings, rng: np.random.Generator) -> Example:
    """The `image` on its canvas, with its colours changed if `pp.jitter`, and its `size`."""
    pixels = _jittered(pixels, rng) if pp.jitter else pixels
    return {"image": canvas.padded(pixels, shape), "size": np.array(pixels.shape[:2], np.int32)}


def _jittered(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    """mmsegmentation's photometric distortion. Each change is made half of the time."""

    def scaled(x: np.ndarray, factor: float, offset: float = 0.0) -> np.ndarray:
        return np.clip(x * np.float32(factor) + np.float32(offset), 0, 255).astype(np.uint8)

    brightness, contrast, saturation, hue, contrast_first = rng.random(5) < 0.5
    factor = rng.uniform(0.5, 1.5) if contrast else 1.0
    pixels = scaled(pixels, 1.0, rng.uniform(-32, 32) * brightness)
    pixels = scaled(pixels, factor if contrast_first else 1.0)
    if saturation or hue:
        hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)
        hsv[..., 0] = (hsv[..., 0].astype(int) + rng.integers(-18, 18) * hue) % 180
        hsv[..., 1] = scaled(hsv[..., 1], rng.uniform(0.5, 1.5) if saturation else 1.0)
        pixels = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
    return scaled(pixels, 1.0 if contrast_first else factor)
