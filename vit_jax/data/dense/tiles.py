"""Runs a dense model on overlapping tiles of an image, so that small things keep their size."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from vit_jax.data.decode import Pixels
from vit_jax.data.dense.restore import BOXES
from vit_jax.errors import UserError

Detections = dict[str, np.ndarray]  # As `restore.rescale_detections` returns them.

OVERLAP = 0.25  # Neighbouring tiles share at least this much of their side.
_SMALLEST, _MOST_TILES = 32, 10_000
_EDGE = 0.01  # A box that ends within this share of a tile's side from its edge is cut off there.
_SAME_OBJECT = 0.5  # The IoU above which two tiles have found the same object.


class _Span(NamedTuple):
    """A tile's pixels along one axis, and those that are nearer to its middle than to another's."""

    whole: slice
    own: slice


def label_map(predict: Callable[[Pixels], np.ndarray], pixels: Pixels, side: int) -> np.ndarray:
    """Returns each pixel's class, from the tile in which it lies furthest from the edges."""
    labels = np.empty(pixels.shape[:2], np.int16)
    for rows, columns in _tiles(pixels, side):
        inner = [
            slice(x.own.start - x.whole.start, x.own.stop - x.whole.start) for x in (rows, columns)
        ]
        labels[rows.own, columns.own] = predict(pixels[rows.whole, columns.whole])[*inner]
    return labels


def detections(detect: Callable[[Pixels], Detections], pixels: Pixels, side: int) -> Detections:
    """Returns the objects in all the tiles, best first, and each only once.

    A box that a tile's edge cuts off is dropped, since a neighbour has the whole object. One that
    is too large for any tile to hold is taken from a pass over the whole image.
    """
    tiles, whole, parts = list(_tiles(pixels, side)), detect(pixels), []
    if len(tiles) == 1:
        return whole
    extent, fits_a_tile = np.array(pixels.shape[1::-1]), np.zeros(len(whole["boxes"]), bool)
    for rows, columns in tiles:
        low = np.array([columns.whole.start, rows.whole.start])
        high = np.array([columns.whole.stop, rows.whole.stop])
        found = detect(pixels[rows.whole, columns.whole])
        found |= {x: found[x] + np.tile(low, 2).astype(np.float32) for x in BOXES if x in found}
        # The image's own edges cut nothing off.
        low = np.where(low > 0, low + _EDGE * side, -np.inf)
        high = np.where(high < extent, high - _EDGE * side, np.inf)
        parts.append(_rows(found, _lie_within(found["boxes"], low, high)))
        fits_a_tile |= _lie_within(whole["boxes"], low, high)
    parts.append(_rows(whole, ~fits_a_tile))
    joined = {name: _joined([part[name] for part in parts]) for name in whole}
    sources = np.repeat(np.arange(len(parts)), [len(part["scores"]) for part in parts])
    return _rows(joined, _without_repeats(joined, sources))


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenates rows, which differ in shape if they are masks of different canvases."""
    if len({x.shape[1:] for x in arrays}) == 1:
        return np.concatenate(arrays)
    return np.fromiter(itertools.chain.from_iterable(arrays), object)


def _tiles(pixels: Pixels, side: int) -> Iterator[tuple[_Span, _Span]]:
    if side < _SMALLEST:
        raise UserError(f"A tile needs a side of {_SMALLEST} pixels or more, not {side}.")
    rows, columns = (_spans(length, side) for length in pixels.shape[:2])
    if (count := len(rows) * len(columns)) > _MOST_TILES:
        raise UserError(
            f"That makes {count:,} tiles, and the limit is {_MOST_TILES:,}; enlarge them."
        )
    return itertools.product(rows, columns)


def _spans(length: int, side: int) -> list[_Span]:
    """Spreads tiles evenly along an axis."""
    side = min(side, length)
    count = math.ceil((length - side) / (side * (1 - OVERLAP))) + 1
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    borders = [0, *((a + b + side) // 2 for a, b in itertools.pairwise(starts)), length]
    return [
        _Span(slice(start, start + side), slice(*own))
        for start, own in zip(starts, itertools.pairwise(borders), strict=True)
    ]


def _lie_within(boxes: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.asarray(((boxes[:, :2] >= low) & (boxes[:, 2:] <= high)).all(axis=1))


def _rows(found: Detections, rows: np.ndarray) -> Detections:
    return {name: x[rows] for name, x in found.items()}


def _without_repeats(found: Detections, sources: np.ndarray) -> np.ndarray:
    """Returns the rows to keep, best first. A box suppresses only those from other tiles."""
    boxes, labels = found["boxes"].astype(float), found["labels"]
    boxes[:, 2:] -= boxes[:, :2]
    kept, is_repeat = [], np.zeros(len(boxes), bool)
    for row in np.argsort(-found["scores"], kind="stable"):
        if not is_repeat[row]:
            kept.append(row)
            overlaps = coco_mask.iou(boxes, boxes[row, None], [0])[:, 0] > _SAME_OBJECT
            is_repeat |= overlaps & (labels == labels[row]) & (sources != sources[row])
    return np.array(kept, int)
