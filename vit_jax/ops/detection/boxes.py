"""Box geometry, as mmdetection defines it. A box is x1, y1, x2, y2, with no added pixel."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Boxes = Float[Array, "*boxes 4"]

_LEAST_AREA = 1e-6
_LARGEST_LOG_RATIO = math.log(1000 / 16)
_UNSCALED = (1.0, 1.0, 1.0, 1.0)


def area(boxes: Boxes) -> Array:
    """Returns each box's width times its height."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def iou(a: Boxes, b: Boxes) -> Array:
    """Returns the intersection over union. The leading axes broadcast."""
    shared, union = _intersection_and_union(a, b)
    return shared / union


def generalised_iou(a: Boxes, b: Boxes) -> Array:
    """Returns IoU, less the share of the enclosing box that neither covers (Rezatofighi, 2019)."""
    shared, union = _intersection_and_union(a, b)
    sides = jnp.maximum(a[..., 2:], b[..., 2:]) - jnp.minimum(a[..., :2], b[..., :2])
    enclosing = jnp.maximum(sides[..., 0] * sides[..., 1], _LEAST_AREA)
    return shared / union - (enclosing - union) / enclosing


def to_centres(boxes: Boxes) -> Boxes:
    """Converts (x1, y1, x2, y2) to (centre x, centre y, width, height)."""
    low, high = boxes[..., :2], boxes[..., 2:]
    return jnp.concatenate([(low + high) / 2, high - low], axis=-1)


def from_centres(boxes: Boxes) -> Boxes:
    """Converts (centre x, centre y, width, height) to (x1, y1, x2, y2)."""
    centre, half = boxes[..., :2], boxes[..., 2:] / 2
    return jnp.concatenate([centre - half, centre + half], axis=-1)


def extent(size: Int[Array, "*images 2"]) -> Array:
    """Turns an image's (height, width) into (width, height, width, height), to match a box."""
    return jnp.tile(size[..., ::-1], 2)


def encode(anchors: Boxes, targets: Boxes, scales: Sequence[float] = _UNSCALED) -> Boxes:
    """Returns the deltas from anchors to targets: shifts in anchor sizes, and log size ratios."""
    start, end = to_centres(anchors), to_centres(targets)
    shift, ratio = (end[..., :2] - start[..., :2]) / start[..., 2:], end[..., 2:] / start[..., 2:]
    return jnp.concatenate([shift, jnp.log(ratio)], axis=-1) / jnp.asarray(scales)


def decode(
    anchors: Boxes, deltas: Boxes, size: Int[Array, " 2"], scales: Sequence[float] = _UNSCALED
) -> Boxes:
    """Applies deltas to anchors, which undoes `encode`, and clips to an image of `size`."""
    start, deltas = to_centres(anchors), deltas * jnp.asarray(scales)
    ratio = jnp.exp(jnp.clip(deltas[..., 2:], -_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO))
    parts = [start[..., :2] + deltas[..., :2] * start[..., 2:], start[..., 2:] * ratio]
    return jnp.clip(from_centres(jnp.concatenate(parts, axis=-1)), 0, extent(size))


def _intersection_and_union(a: Boxes, b: Boxes) -> tuple[Array, Array]:
    width, height = (
        jnp.maximum(
            jnp.minimum(a[..., n + 2], b[..., n + 2]) - jnp.maximum(a[..., n], b[..., n]), 0
        )
        for n in (0, 1)
    )
    return width * height, jnp.maximum(area(a) + area(b) - width * height, _LEAST_AREA)
