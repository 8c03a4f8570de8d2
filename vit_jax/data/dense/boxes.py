"""What the COCO, YOLO and VOC readers share: rotated boxes, flags and repeated objects."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data.dense.canvas import Size
from vit_jax.data.dense.digests import digest
from vit_jax.data.dense.source import Scene, Scenes

_LOG = logging.getLogger(__name__)


def is_true(flag: object) -> bool:
    """Returns whether a flag is set. Tools write flags as numbers, Booleans or text."""
    return str(flag).lower() in ("1", "1.0", "true")


def parse_rotation(value: Any, name: str) -> float:
    """Returns CVAT's `rotation` attribute as degrees from 0 to 360, or raises `ValueError`."""
    try:
        if math.isfinite(degrees := float(value or 0)):
            return degrees % 360
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{name} has the rotation {value!r}, which is not a number of degrees")


def corners_of(box: Sequence[float], degrees: float = 0) -> np.ndarray:
    """Returns the corners of a box (x, y, width, height), rotated clockwise about its centre."""
    half, angle = np.array(box[2:]) / 2, math.radians(degrees)
    rotation = [[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]]
    return np.round(box[:2] + half + half * [[-1, -1], [1, -1], [1, 1], [-1, 1]] @ rotation, 6)


def enclosing_box(points: np.ndarray, size: Size) -> list[float]:
    """Returns the upright box (x, y, width, height) around the points, cut to the image."""
    low, high = (np.clip(corner, 0, size[::-1]) for corner in (points.min(0), points.max(0)))
    return [*low.tolist(), *(high - low).tolist()]


def drop_repeats(scenes: Sequence[Scene], num_stored: int, where: object) -> list[Scene]:
    """Drops each object whose class, box, flag and mask repeat another's, and logs the count.

    The files in `where` hold `num_stored` annotations. Any that `scenes` lack are logged as empty.
    """
    result = []
    for scene in scenes:
        kept, masks_by_box = [], dict[object, list[object]]()
        for x in scene.objects:
            masks = masks_by_box.setdefault((x["category_id"], x["iscrowd"], *x["bbox"]), [])
            if x.get("segmentation") not in masks:
                masks.append(x.get("segmentation"))
                kept.append(x)
        result.append(dataclasses.replace(scene, objects=kept))
    num_given, num_kept = (sum(len(x.objects) for x in each) for each in (scenes, result))
    for kind, count in {"empty": num_stored - num_given, "repeated": num_given - num_kept}.items():
        if count:
            _LOG.warning("%d %s annotation(s) in %s are left out.", count, kind, where)
    return result


def make_split(name: str, scenes: Sequence[Scene], categories: Mapping[int, str]) -> Scenes:
    """Returns a split whose fingerprint covers each image's id, classes and boxes."""
    fingerprint = digest(
        (scene.image_id, [(x["category_id"], x["bbox"], x["iscrowd"]) for x in scene.objects])
        for scene in scenes
    )
    return Scenes(name, scenes, tuple(categories.values()), fingerprint, tuple(categories))


def image_id_of(path: Path) -> int | str:
    """Returns an image's id for COCO's results files: its stem, as a number if it is one."""
    return int(path.stem) if path.stem.isdecimal() else path.stem
