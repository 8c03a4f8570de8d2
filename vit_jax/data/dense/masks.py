"""Objects' masks, in the forms that COCO's JSON allows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from vit_jax.data.dense.source import Scene, Scenes
from vit_jax.errors import UserError

Rle = dict[str, Any]  # COCO's run lengths: a `size`, and `counts` as text.


def rle_of(annotation: Mapping[str, Any], scene: Scene) -> Rle:
    """From polygons, or from run lengths as numbers or as text."""
    shape = annotation["segmentation"]
    try:
        if isinstance(shape, list):
            # pycocotools would take a polygon of two points for a box.
            polygons = [part for part in shape if len(part) >= 6]
            if not polygons:
                return encoded(np.zeros(scene.size, np.bool_))
            return dict(coco_mask.merge(coco_mask.frPyObjects(polygons, *scene.size)))
        if tuple(shape["size"]) != scene.size:
            raise ValueError(f"its size is {shape['size']}, and the image's is {list(scene.size)}")
        if isinstance(shape["counts"], str):
            return dict(shape)
        if sum(shape["counts"]) != scene.size[0] * scene.size[1]:
            raise ValueError("its runs do not add up to the image's pixels")
        return dict(coco_mask.frPyObjects(shape, *scene.size))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(
            f"The segmentation of {annotation['name']}, in {scene.name}, is wrong: {error}."
        ) from error


def encoded(mask: np.ndarray) -> Rle:
    """A bitmap's run lengths."""
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def decoded(rle: Rle) -> np.ndarray:
    """The inverse of `encoded`, as zeros and ones."""
    return np.ascontiguousarray(coco_mask.decode(rle))


def require_masks(split: Scenes) -> None:
    """Refuses a split in which an object has only a box."""
    for scene in split.scenes:
        if not all(annotation.get("segmentation") for annotation in scene.objects):
            raise UserError(
                f"An object in {scene.name} has no segmentation, which Mask R-CNN needs. Use "
                "RetinaNet or DETR for boxes alone; TFDS's COCO has no masks."
            )
