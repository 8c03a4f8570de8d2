"""Converts and checks objects' masks, which COCO's JSON stores as polygons or run lengths."""

from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from vit_jax.data.dense.canvas import Size
from vit_jax.data.dense.source import Annotation, Scene, Scenes
from vit_jax.errors import UserError

Rle = dict[str, Any]  # COCO's run-length encoding: a `size`, and `counts` as text.


def rle_of(annotation: Annotation, scene: Scene) -> Rle:
    """Returns an object's mask as run lengths, whichever form it is stored in."""
    _check(annotation, scene)
    shape = annotation["segmentation"]
    if isinstance(shape, list):
        # pycocotools would take a polygon of two points for a box.
        if polygons := [part for part in shape if len(part) >= 6]:
            return dict(coco_mask.merge(coco_mask.frPyObjects(polygons, *scene.size)))
        return encode_mask(np.zeros(scene.size, np.bool_))
    is_text = isinstance(shape["counts"], str)
    return dict(shape if is_text else coco_mask.frPyObjects(shape, *scene.size))


def encode_mask(mask: np.ndarray) -> Rle:
    """Returns the run lengths of a bitmap."""
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def decode_mask(rle: Rle) -> np.ndarray:
    """Returns the bitmap of zeros and ones that run lengths describe."""
    return np.ascontiguousarray(coco_mask.decode(rle))


def box_and_area(rle: Rle) -> tuple[list[float], float]:
    """Returns a mask's box, as x, y, width and height, and its area."""
    return coco_mask.toBbox(rle).tolist(), float(coco_mask.area(rle))


def require_masks(split: Scenes) -> None:
    """Refuses a split in which an object has only a box, or a malformed mask."""
    for scene in split.scenes:
        if not all(annotation.get("segmentation") for annotation in scene.objects):
            raise UserError(
                f"An object in {scene.name} has no segmentation, which a model of masks needs. Use "
                "a detector for boxes alone; TFDS's COCO has no masks, nor has VOC's XML."
            )
        for annotation in scene.objects:
            _check(annotation, scene)


def _check(annotation: Annotation, scene: Scene) -> None:
    """Refuses a malformed mask, for which pycocotools gives a wrong bitmap or never returns."""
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


def _check_polygons(parts: list[Any], box_side: float, image_side: int) -> None:
    flat = all(isinstance(x, list) and {*map(type, x)} <= {int, float} for x in parts)
    if not flat or any(len(x) % 2 for x in parts):
        raise ValueError("polygons must have the form [[x1, y1, x2, y2, ...], ...]")
    if box_side > 1 and all(len(x) < 6 for x in parts):
        raise ValueError("it has no polygon of the form [x1, y1, x2, y2, x3, y3, ...]")
    if box_side > 2 and all(max(x, default=0) <= 1 for x in parts):
        raise ValueError("its polygons are in fractions of the image, and must be in pixels")
    if not all(sum(map(abs, x)) <= 10 * image_side * len(x) for x in parts):
        raise ValueError("a polygon lies far outside the image")


def _check_runs(rle: Rle, size: Size) -> None:
    if tuple(rle["size"]) != size:
        raise ValueError(f"its size is {rle['size']}, and the image's is {list(size)}")
    runs = _parse_runs(rle["counts"]) if isinstance(rle["counts"], str) else rle["counts"]
    if sum(runs) != size[0] * size[1] or min(runs) < 0:
        raise ValueError("its runs do not add up to the image's pixels")


def _parse_runs(text: str) -> list[int]:
    """Decodes `counts`. A character holds five bits of a run, and a sixth says that more follow."""
    runs: list[int] = []
    value = shift = 0
    for code in (ord(character) - ord("0") for character in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            value -= (code & 16) << shift - 4  # The highest bit is the sign.
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
