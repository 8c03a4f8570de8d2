"""Objects' masks, in the forms that COCO's JSON allows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from vit_jax.data.dense.source import Scene, Scenes, Size
from vit_jax.errors import UserError

Rle = dict[str, Any]  # COCO's run lengths: a `size`, and `counts` as text.


def rle_of(annotation: Mapping[str, Any], scene: Scene) -> Rle:
    """From polygons, or from run lengths as numbers or as text."""
    _check(annotation, scene)
    if isinstance(shape := annotation["segmentation"], list):
        # pycocotools would take a polygon of two points for a box.
        if polygons := [part for part in shape if len(part) >= 6]:
            return dict(coco_mask.merge(coco_mask.frPyObjects(polygons, *scene.size)))
        return encoded(np.zeros(scene.size, np.bool_))
    is_text = isinstance(shape["counts"], str)
    return dict(shape if is_text else coco_mask.frPyObjects(shape, *scene.size))


def encoded(mask: np.ndarray) -> Rle:
    """A bitmap's run lengths."""
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def decoded(rle: Rle) -> np.ndarray:
    """The inverse of `encoded`, as zeros and ones."""
    return np.ascontiguousarray(coco_mask.decode(rle))


def extent(rle: Rle) -> tuple[list[float], float]:
    """A mask's box, as x, y, width and height, and its area."""
    return coco_mask.toBbox(rle).tolist(), float(coco_mask.area(rle))


def require_masks(split: Scenes) -> None:
    """Refuses a split in which an object has only a box, or a malformed mask."""
    for scene in split.scenes:
        if not all(annotation.get("segmentation") for annotation in scene.objects):
            raise UserError(
                f"An object in {scene.name} has no segmentation, which Mask R-CNN needs. Use "
                "RetinaNet or DETR for boxes alone; TFDS's COCO has no masks, nor has VOC's XML."
            )
        for annotation in scene.objects:
            _check(annotation, scene)


def _check(annotation: Mapping[str, Any], scene: Scene) -> None:
    """pycocotools checks none of this, and gives a wrong mask or never returns."""
    shape = annotation["segmentation"]
    try:
        if isinstance(shape, list):
            _check_polygons(shape, min(annotation["bbox"][2:]), max(scene.size))
        else:
            _check_runs(shape, scene.size)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The segmentation of {annotation['name']}, in {scene.name}, is wrong: {error}."
        ) from error


def _check_polygons(parts: list[Any], thickness: float, image_side: int) -> None:
    flat = all(isinstance(x, list) and {*map(type, x)} <= {int, float} for x in parts)
    if not flat or any(len(x) % 2 for x in parts):
        raise ValueError("polygons must have the form [[x1, y1, x2, y2, ...], ...]")
    if thickness > 1 and all(len(x) < 6 for x in parts):
        raise ValueError("it has no polygon of the form [x1, y1, x2, y2, x3, y3, ...]")
    if thickness > 2 and all(max(x, default=0) <= 1 for x in parts):
        raise ValueError("its polygons are in fractions of the image, and must be in pixels")
    if not all(sum(map(abs, x)) <= 10 * image_side * len(x) for x in parts):
        raise ValueError("a polygon lies far outside the image")


def _check_runs(rle: Rle, size: Size) -> None:
    if tuple(rle["size"]) != size:
        raise ValueError(f"its size is {rle['size']}, and the image's is {list(size)}")
    runs = _runs_in(rle["counts"]) if isinstance(rle["counts"], str) else rle["counts"]
    if sum(runs) != size[0] * size[1] or min(runs) < 0:
        raise ValueError("its runs do not add up to the image's pixels")


def _runs_in(text: str) -> list[int]:
    """A character holds five bits of a signed number, low ones first, and whether more follow."""
    runs: list[int] = []
    value = shift = 0
    for code in (ord(character) - ord("0") for character in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            value -= (code & 16) << shift - 4
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
