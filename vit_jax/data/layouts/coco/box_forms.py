"""Refusing a COCO file whose boxes are not x, y, width and height in pixels.

Nothing in the format says how a `bbox` is meant, and converters often write another form. The
evidence is in the file itself: each object's area, its mask and the edges of its image.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vit_jax.data.dense import masks
from vit_jax.data.dense.boxes import Annotation
from vit_jax.data.dense.source import Scene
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
    sizes = np.array([scene.size[::-1] for _, scene in objects])
    areas = np.array([x["area"] for x, _ in objects])
    start, sides = stored[:, :2], stored[:, 2:]
    corners, centred = np.hstack([start, start + sides]), np.hstack([start - sides / 2] * 2)
    centred[:, 2:] += sides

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

    extents = np.full(stored.shape, np.nan)
    for index in range(0, len(objects), len(objects) // _MASKS_COMPARED + 1):
        extents[index] = _mask_corners(*objects[index])
    half = np.isfinite(extents[:, 0]).sum() / 2  # Of the masks that are compared.
    is_confirmed = _are_close(corners, extents)
    leaves = (corners[:, 2:] > sizes + _SLACK).any(axis=1) & ~is_confirmed
    inside = _areas(np.clip(corners, 0, np.tile(sizes, 2)))
    is_many = len(np.unique(stored[leaves], axis=0)) >= _ENOUGH_OVERHANGS

    as_corners = np.isclose(_areas(stored), areas, 1e-3) & ~np.isclose(_areas(corners), areas, 1e-3)
    as_corners &= ~is_confirmed & (leaves | (as_corners.mean() > 0.5))
    refuse(as_corners, "Its area shows that it holds two corners")
    for form, other in {"two corners": stored, "a centre and a size": centred}.items():
        matches = _are_close(other, extents) & ~is_confirmed
        refuse(matches & (matches.sum() > half), f"Its mask shows that it holds {form}")
        fits = (other >= -_SLACK) & (other <= np.tile(sizes, 2) + _SLACK)
        if fits.all() and _areas(other).all() and not is_confirmed.any():
            is_far_out = (inside < _areas(corners) / 2) & (other is stored)
            fault = f"It leaves the image, and all the file's boxes would fit as {form}"
            refuse(leaves & (is_many | is_far_out), fault)

    shared = np.hstack([np.maximum(corners, extents)[:, :2], np.minimum(corners, extents)[:, 2:]])
    misses = _areas(shared) < _areas(extents) / 2
    refuse(misses & (misses.sum() > half), "Most masks lie outside their boxes")


def _mask_corners(annotation: Annotation, scene: Scene) -> list[float]:
    """Returns the corners of the box around an object's mask, or NaN if it has no usable mask."""
    with contextlib.suppress(UserError):  # A model that needs masks reports a malformed one.
        if has_mask(annotation):
            (x, y, width, height), area = masks.extent(masks.rle_of(annotation, scene))
            if area:
                return [x, y, x + width, y + height]
    return [np.nan] * 4


def _areas(corners: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(corners[:, 2:] - corners[:, :2], 0).prod(axis=1))


def _are_close(corners: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.asarray((abs(corners - others) <= _SLACK).all(axis=1))
