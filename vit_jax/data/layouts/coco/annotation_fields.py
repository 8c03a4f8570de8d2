"""Parses one entry of a COCO file's `annotations`, with the fields that labelling tools add."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from vit_jax.data.dense import boxes, masks
from vit_jax.data.dense.source import Annotation, Scene

_XYWH_MODES = ("1", "xywh", "xywh_abs", "boxmode.xywh_abs")  # Detectron2's `bbox_mode`.
_OTHER_SHAPES = ("keypoints", "segments_info", "box", "rbox", "points", "polygon")


def is_blank(entry: Mapping[str, Any], name: str) -> bool:
    """Returns whether an entry has no box and no mask, and refuses one with another shape."""
    if has_mask(entry) or any(entry.get("bbox") or ()):
        return False
    for key in _OTHER_SHAPES:
        if entry.get(key) and (not isinstance(entry[key], list) or any(entry[key])):
            raise ValueError(f"{name} has `{key}` but no bbox or segmentation; give it a bbox")
    return True


def parse(entry: Mapping[str, Any], name: str) -> Annotation:
    """Returns an entry as `Scene.objects` holds it, or raises `ValueError`."""
    box = [float(x) for x in entry.get("bbox") or (0, 0, 0, 0)]
    if len(box) != 4 or not all(map(math.isfinite, box)) or min(box[2:]) < 0:
        raise ValueError(f"{name} has the bbox {box}, which is not x, y, width and height")
    if str(mode := entry.get("bbox_mode", 1)).lower() not in _XYWH_MODES:
        raise ValueError(f"{name} has the bbox_mode {mode!r}; write x, y, width and height")
    area, is_ignored = float(entry.get("area") or 0), boxes.is_true(entry.get("ignore"))
    is_crowd = _has_crowd_flag(entry) or (
        int(entry.get("iscrowd") or 0) and not is_cvat_mask(entry)
    )
    annotation = {
        "name": name,
        "category_id": int(entry["category_id"]),
        "bbox": box,
        # pycocotools would not score an object whose area is in none of its ranges.
        "area": area if 0 < area < math.inf else box[2] * box[3],
        "iscrowd": int(is_crowd or is_ignored),
        "segmentation": entry.get("segmentation"),
    }
    if is_ignored and not is_crowd:
        annotation["difficult"] = True
    # FiftyOne writes CVAT's attributes beside the other fields.
    if rotation := _attributes(entry).get("rotation", entry.get("rotation")):
        annotation["rotation"] = boxes.parse_rotation(rotation, name)
    return annotation


def apply_rotation(annotation: Annotation, scene: Scene) -> Annotation:
    """Replaces a box that has a `rotation` with the upright box around the object.

    CVAT stores a box as it was before it was rotated, but draws polygons and masks in place.
    """
    if not (degrees := annotation.pop("rotation", 0)):
        return annotation
    corners = boxes.corners_of(annotation["bbox"], degrees)
    if not has_mask(annotation):
        return annotation | {"bbox": boxes.enclosing_box(corners, scene.size)}
    rle = masks.rle_of(annotation, scene)
    if _is_outline_of_box(annotation):
        box = boxes.enclosing_box(corners, scene.size)
        return annotation | {"bbox": box, "segmentation": [corners.ravel().tolist()]}
    return annotation | {"bbox": masks.box_and_area(rle)[0]}


def drop_empty(objects: list[Annotation], scene: Scene) -> list[Annotation]:
    """Drops the objects that cover nothing. An object with only a mask gets the mask's box."""
    kept = []
    for annotation in objects:
        sides, is_masked = annotation["bbox"][2:], has_mask(annotation)
        if is_masked and not any(sides):
            box, area = masks.box_and_area(masks.rle_of(annotation, scene))
            if area:
                kept.append(annotation | {"bbox": box, "area": area})
        elif is_masked or all(sides):
            kept.append(annotation)
    return kept


def has_mask(entry: Mapping[str, Any]) -> bool:
    """Returns whether an entry has polygons or run lengths."""
    shape = entry.get("segmentation")
    return bool(shape.get("counts") if isinstance(shape, dict) else shape and shape != [[]])


def is_cvat_mask(entry: Mapping[str, Any]) -> bool:
    """Returns whether an entry is one of CVAT's masks, which it wrongly marks as crowds."""
    # CVAT gives every shape the attribute `occluded`.
    is_marked = bool(entry.get("iscrowd")) and "occluded" in _attributes(entry)
    return is_marked and isinstance(entry.get("segmentation"), dict) and not _has_crowd_flag(entry)


def _attributes(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    return attributes if isinstance(attributes := entry.get("attributes"), dict) else {}


def _has_crowd_flag(entry: Mapping[str, Any]) -> bool:
    attributes = _attributes(entry)
    return bool(attributes) and any(
        boxes.is_true(attributes.get(key)) for key in ("iscrowd", "is_crowd")
    )


def _is_outline_of_box(annotation: Annotation) -> bool:
    """Returns whether the mask is a polygon on the corners of the box before its rotation."""
    shape = annotation["segmentation"]
    if not isinstance(shape, list) or len(shape) != 1:
        return False
    gaps = np.reshape(shape[0], (-1, 1, 2)) - boxes.corners_of(annotation["bbox"])
    return bool((abs(gaps).max(axis=2).min(axis=1) < 0.5).all())
