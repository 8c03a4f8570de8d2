"""Makes a detector's training examples: whole images, with their objects in padded arrays."""

import dataclasses
import logging

import numpy as np

from vit_jax.config.preprocessing import ExactSize
from vit_jax.config.settings import ImageSettings
from vit_jax.data.decode import Pixels
from vit_jax.data.dense import canvas, masks
from vit_jax.data.dense.canvas import Size
from vit_jax.data.dense.examples import Example, jitter_and_pad
from vit_jax.data.dense.source import Annotation, Scene, Scenes
from vit_jax.errors import UserError, abridged

_LOG = logging.getLogger(__name__)

_LEAST_VISIBLE = 0.25  # An object is dropped if a crop leaves less than this share of its box.


def training_objects(scene: Scene) -> list[Annotation]:
    """Returns the objects that mmdetection trains on: no crowds, and no tiny or outside boxes."""

    def is_visible(x: float, y: float, width: float, height: float) -> bool:
        inside = -width < x < scene.size[1] and -height < y < scene.size[0]
        return inside and min(width, height) >= 1

    return [x for x in scene.objects if not x["iscrowd"] and is_visible(*x["bbox"])]


def for_training(split: Scenes, *, keep_empty: bool) -> Scenes:
    """Returns the split without the images that have no object to learn, unless `keep_empty`."""
    counts = [len(training_objects(scene)) for scene in split.scenes]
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


def slots_for(split: Scenes, limit: float, key: str) -> int:
    """Returns the most objects in any image. Over `limit`, an error says to raise that `key`."""
    counts = {scene.name: len(training_objects(scene)) for scene in split.scenes}
    if over := sorted((x for x in counts if counts[x] > limit), key=lambda x: -counts[x]):
        images = abridged([f"{name} has {counts[name]}" for name in over], 3)
        raise UserError(f"An image may have {limit} objects, but {images}; raise {key}.")
    return max(*counts.values(), 1)


@dataclasses.dataclass(frozen=True)
class Objects:
    """Makes `boxes`, `labels` and any `masks` as in `models.dense.Targets`, with `slots` rows."""

    limits: Size
    category_ids: tuple[int, ...]
    slots: int
    with_masks: bool

    def groups(self, split: Scenes, pp: ImageSettings) -> dict[Size, list[int]]:
        """Returns the indices of the images on each canvas, which is the same as in evaluation."""
        return canvas.group_by_canvas((scene.size for scene in split.scenes), self.limits)

    def draw(
        self, scene: Scene, pixels: Pixels, shape: Size, pp: ImageSettings, rng: np.random.Generator
    ) -> Example:
        """Returns the image, randomly flipped, scaled and cropped to its canvas, with targets."""
        size, crop = self._size_and_crop(scene, shape, pp, rng)
        flip = pp.flip and rng.random() < 0.5

        def transform(x: np.ndarray, *, nearest: bool = False) -> np.ndarray:
            return canvas.resize(x, size, nearest=nearest)[:, :: -1 if flip else 1][crop]

        objects, pixels = training_objects(scene), transform(pixels)
        boxes = np.array([x["bbox"] for x in objects]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        boxes = np.clip(boxes / np.tile(scene.size[::-1], 2), 0, 1)  # Corners, as fractions.
        if flip:
            boxes[:, [0, 2]] = 1 - boxes[:, [2, 0]]
        boxes = boxes * np.tile(size[::-1], 2) - np.tile([crop[1].start, crop[0].start], 2)
        cut = np.clip(boxes, 0, np.tile(pixels.shape[1::-1], 2))
        kept = np.flatnonzero(_areas(cut) >= _LEAST_VISIBLE * _areas(boxes))
        objects = [objects[index] for index in kept]

        labels = np.array([self.category_ids.index(x["category_id"]) for x in objects], np.int32)
        example = jitter_and_pad(pixels, shape, pp, rng)
        example["boxes"] = canvas.pad(cut[kept].astype(np.float32), (self.slots,))
        example["labels"] = canvas.pad(labels, (self.slots,), -1)
        if self.with_masks:
            example["masks"] = np.zeros((self.slots, shape[0], -(-shape[1] // 8)), np.uint8)
            for slot, annotation in enumerate(objects):
                mask = transform(masks.decode_mask(masks.rle_of(annotation, scene)), nearest=True)
                example["masks"][slot] = np.packbits(canvas.pad(mask, shape), axis=-1)
        return example

    def _size_and_crop(
        self, scene: Scene, shape: Size, pp: ImageSettings, rng: np.random.Generator
    ) -> tuple[Size, tuple[slice, slice]]:
        """Draws the size to resize an image to, and the rows and the columns to keep of that."""
        short, long = self.limits
        if pp.max_scale == 1 and not isinstance(self.limits, ExactSize):
            # As in mmdetection, the short side shrinks in steps.
            sides = range(short, round(short * pp.min_scale) - 1, -canvas.STRIDE)
            size = canvas.fit_size(scene.size, (sides[rng.integers(len(sides))], long))
            return size, np.s_[0:, 0:]
        scale = rng.uniform(pp.min_scale, pp.max_scale)
        size = canvas.scaled_size(scene.size, self.limits, scale)
        top, left = (rng.integers(max(n - m, 0) + 1) for n, m in zip(size, shape, strict=True))
        return size, np.s_[top : top + shape[0], left : left + shape[1]]


def _areas(boxes: np.ndarray) -> np.ndarray:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
