"""A detector's training examples: whole images, with their objects in arrays of a fixed size."""

import dataclasses
import logging
from typing import Any

import numpy as np

from vit_jax.config.settings import ImageSettings
from vit_jax.data.decode import Pixels
from vit_jax.data.dense import canvas, masks
from vit_jax.data.dense.examples import Example, placed
from vit_jax.data.dense.source import Scene, Scenes, Size
from vit_jax.errors import UserError, abridged

_LOG = logging.getLogger(__name__)


def usable(scene: Scene) -> list[dict[str, Any]]:
    """As in mmdetection: no crowds, and no boxes that are under a pixel or outside the image."""

    def is_visible(x: float, y: float, width: float, height: float) -> bool:
        inside = -width < x < scene.size[1] and -height < y < scene.size[0]
        return inside and min(width, height) >= 1

    return [x for x in scene.objects if not x["iscrowd"] and is_visible(*x["bbox"])]


def for_training(split: Scenes, *, keep_empty: bool) -> Scenes:
    """Leaves out the images with no usable object, unless asked to keep them, and says so."""
    counts = [len(usable(scene)) for scene in split.scenes]
    if unused := sum(len(scene.objects) for scene in split.scenes) - sum(counts):
        _LOG.info(
            "Training leaves out %d crowd(s), or boxes that are difficult, tiny or outside.", unused
        )
    if keep_empty or all(counts):
        return split
    if not any(counts):
        raise UserError(f"No image in {split.name} has an object with a box of a pixel or more.")
    _LOG.info("Training leaves out %d image(s) with no object; see pp.keep_empty.", counts.count(0))
    scenes = [scene for scene, count in zip(split.scenes, counts, strict=True) if count]
    return dataclasses.replace(split, scenes=scenes)


def slots_for(split: Scenes, limit: float, remedy: str) -> int:
    """The most objects in any image. It is an error if that is over the limit."""
    counts = {scene.name: len(usable(scene)) for scene in split.scenes}
    if over := sorted((x for x in counts if counts[x] > limit), key=lambda x: -counts[x]):
        images = abridged([f"{name} has {counts[name]}" for name in over], 3)
        raise UserError(f"An image may have {limit} objects, but {images}; raise {remedy}.")
    return max(*counts.values(), 1)


@dataclasses.dataclass(frozen=True)
class Objects:
    """Gives `boxes`, `labels` and perhaps `masks`, as `models.dense.Targets` describes them."""

    limits: Size
    category_ids: tuple[int, ...]
    slots: int
    with_masks: bool

    def groups(self, split: Scenes, pp: ImageSettings) -> dict[Size, list[int]]:
        """An image trains on the canvas that evaluation would give it."""
        return canvas.by_canvas((scene.size for scene in split.scenes), self.limits)

    def draw(
        self, scene: Scene, pixels: Pixels, shape: Size, pp: ImageSettings, rng: np.random.Generator
    ) -> Example:
        """The short side is one of those from `pp.min_scale` of the limit up, in steps of 32."""
        short, long = self.limits
        sides = range(short, round(short * pp.min_scale) - 1, -canvas.STEP)
        size = canvas.fitted(scene.size, (sides[rng.integers(len(sides))], long))
        flip = pp.flip and rng.random() < 0.5

        def moved(x: np.ndarray, *, labels: bool = False) -> np.ndarray:
            return canvas.resized(x, size, labels=labels)[:, :: -1 if flip else 1]

        objects = usable(scene)
        boxes = np.array([x["bbox"] for x in objects]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        boxes = np.clip(boxes / np.tile(scene.size[::-1], 2), 0, 1)
        if flip:
            boxes[:, ::2] = 1 - boxes[:, 2::-2]
        labels = np.array([self.category_ids.index(x["category_id"]) for x in objects], np.int32)
        example = placed(moved(pixels), shape, pp, rng) | {
            "boxes": canvas.padded(
                (boxes * np.tile(size[::-1], 2)).astype(np.float32), (self.slots,)
            ),
            "labels": canvas.padded(labels, (self.slots,), -1),
        }
        if self.with_masks:
            example["masks"] = np.zeros((self.slots, shape[0], shape[1] // 8), np.uint8)
            for slot, annotation in enumerate(objects):
                bitmap = moved(masks.decoded(masks.rle_of(annotation, scene)), labels=True)
                example["masks"][slot] = np.packbits(canvas.padded(bitmap, shape), axis=-1)
        return example
