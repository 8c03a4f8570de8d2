"""Refuses a COCO file whose boxes are not x, y, width and height in pixels.

A file doesn't say how its `bbox` is meant, and converters often write another form. The evidence
is in the file itself: each object's area, its mask and the edges of its image.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vit_jax.data.dense import masks
from vit_jax.data.dense.source import Annotation, Scene
from vit_jax.data.layouts.coco.annotation_fields import has_mask
from vit_jax.errors import UserError

_SLACK = 1.5  # Pixels, for tools that round or count from 1.
_MASKS_COMPARED = 1000
_ENOUGH_OVERHANGS = 3  # Fewer boxes may all cross the right or the bottom edge by chance.


def require_xywh(scenes: Sequence[Scene], path: Path) -> None:
    """Raises `UserError` if the areas, masks or image sizes show that the boxes mean otherwise."""
    objects = [(x, scene) for scene in scenes for x in scene.objects]
    if not objects:
        return
    stored = np.array([x["bbox"] for x, _ in objects])
    sizes = np.array([scene.size[::-1] * 2 for _, scene in objects])  # Width, height, and again.
    areas = np.array([x["area"] for x, _ in objects])
    # Each box's corners: as COCO means it, if it is a centre and a size, and around its mask.
    corners = np.hstack([stored[:, :2], stored[:, :2] + stored[:, 2:]])
    centred = corners - np.tile(stored[:, 2:] / 2, 2)
    of_masks = np.full(stored.shape, np.nan)
    for index in range(0, len(objects), len(objects) // _MASKS_COMPARED + 1):
        of_masks[index] = _mask_corners(*objects[index])
    half_of_masks = np.isfinite(of_masks[:, 0]).sum() / 2
    is_confirmed = _are_close(corners, of_masks)
    overhangs = (corners > sizes + _SLACK).any(axis=1) & ~is_confirmed

    def refuse(suspects: np.ndarray, fault: str) -> None:
        if suspects.any():
            annotation, scene = objects[suspects.argmax()]
            raise UserError(
                f"In {path}, {annotation['name']} has the bbox {annotation['bbox']} on an image of "
                f"{scene.size[1]}x{scene.size[0]} pixels. {fault}. Write every bbox as the left, "
                "top, width and height in pixels, within its image."
            )

    is_small = (stored <= 1.01).all(axis=1) & (sizes.min(axis=1) > 2)
    is_fraction = ((stored > 0) & (stored < 1)).all(axis=1)
    refuse(is_small & (is_small.all() | is_fraction), "It holds fractions of the image's sides")

    as_corners = np.isclose(_areas(stored), areas, 1e-3) & ~np.isclose(_areas(corners), areas, 1e-3)
    as_corners &= ~is_confirmed & (overhangs | (as_corners.mean() > 0.5))
    refuse(as_corners, "Its area shows that it holds two corners")

    many_overhang = len(np.unique(stored[overhangs], axis=0)) >= _ENOUGH_OVERHANGS
    is_mostly_outside = _areas(np.clip(corners, 0, sizes)) < _areas(corners) / 2
    for form, other, suspects in (
        ("two corners", stored, overhangs & (many_overhang | is_mostly_outside)),
        ("a centre and a size", centred, overhangs & many_overhang),
    ):
        matches = _are_close(other, of_masks) & ~is_confirmed
        refuse(matches & (matches.sum() > half_of_masks), f"Its mask shows that it holds {form}")
        all_fit = ((other >= -_SLACK) & (other <= sizes + _SLACK)).all() and _areas(other).all()
        if all_fit and not is_confirmed.any():
            refuse(suspects, f"It leaves the image, and all the file's boxes would fit as {form}")

    shared = np.hstack([np.maximum(corners, of_masks)[:, :2], np.minimum(corners, of_masks)[:, 2:]])
    misses = _areas(shared) < _areas(of_masks) / 2
    refuse(misses & (misses.sum() > half_of_masks), "Most masks lie outside their boxes")


def _mask_corners(annotation: Annotation, scene: Scene) -> list[float]:
    """Returns the corners of the box around an object's mask, or NaN if it has no usable mask."""
    with contextlib.suppress(UserError):  # A model that needs masks reports a malformed one.
        if has_mask(annotation):
            (x, y, width, height), area = masks.box_and_area(masks.rle_of(annotation, scene))
            if area:
                return [x, y, x + width, y + height]
    return [np.nan] * 4


def _areas(corners: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(corners[:, 2:] - corners[:, :2], 0).prod(axis=1))


def _are_close(corners: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.asarray((abs(corners - others) <= _SLACK).all(axis=1))
