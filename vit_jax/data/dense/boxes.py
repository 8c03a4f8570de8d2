"""What the readers of boxes share: rotated boxes, flags and repeated objects."""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vit_jax.data.dense.source import Size

_LOG = logging.getLogger(__name__)

Annotation = dict[str, Any]


def is_true(flag: object) -> bool:
    """Returns whether a flag is set. Tools write flags as numbers, Booleans or text."""
    return str(flag).lower() in ("1", "1.0", "true")


def rotation_of(value: Any, name: str) -> float:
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


def without_repeats(objects: Iterable[Annotation]) -> list[Annotation]:
    """Returns one image's objects, less any whose class, box, flag and mask repeat another's."""
    kept = []
    seen: dict[object, list[object]] = {}
    for x in objects:
        shapes = seen.setdefault((x["category_id"], x["iscrowd"], *x["bbox"]), [])
        if x.get("segmentation") not in shapes:
            shapes.append(x.get("segmentation"))
            kept.append(x)
    return kept


def report_left_out(empty: int, repeated: int, where: object) -> None:
    """Logs how many annotations cover no pixel, and how many repeat another."""
    if empty:
        _LOG.warning("%d empty annotation(s) in %s are left out.", empty, where)
    if repeated:
        _LOG.warning("%d repeated annotation(s) in %s are left out.", repeated, where)
