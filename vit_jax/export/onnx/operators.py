"""ONNX's own operators, in the place of loops that were written for XLA. It needs the extra."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir
from jaxtyping import Array, Float, Int

from vit_jax.export.onnx.nodes import Node, nodes
from vit_jax.ops.detection.roi_align import pyramid_level

LOGIT_STRIDE = 4
_ZERO = np.float32(0)  # With a plain 0, the converter's `where` gives float64.


def _whole(*numbers: int) -> np.ndarray:
    return np.array(numbers, np.int64)


def nms(boxes: Array, scores: Array, threshold: float, count: int) -> tuple[Array, Array, Array]:
    """As `ops.nms`. ONNX suppresses each group, and the best of all are then chosen."""
    groups, candidates = scores.shape
    rows = max(groups * min(count, candidates), count)

    def build(node: Node, boxes: Any, scores: Any) -> Any:
        limits = np.array([[threshold], [np.finfo(np.float32).min]], np.float32)
        kept = node("NonMaxSuppression", boxes, scores, _whole(count), *limits)
        padded = node("Concat", kept, np.full((rows, 3), -1, np.int64), axis=0)
        return node("Slice", padded, _whole(0), _whole(rows), _whole(0))

    # To ONNX, groups that share their boxes are classes, and others are images.
    kept = nodes(build, (rows, 3), np.int32, boxes, scores.reshape(len(boxes), -1, candidates))
    image, kind, index = (jnp.maximum(kept[:, n], 0) for n in range(3))
    chances = jnp.where(
        kept[:, 2] < 0, -jnp.inf, scores.ravel()[(image + kind) * candidates + index]
    )
    best, order = jax.lax.top_k(chances, count)
    found, chosen = best > -jnp.inf, boxes.reshape(-1, 4)[(image * candidates + index)[order]]
    return (
        jnp.where(found[:, None], chosen, _ZERO),
        jnp.where(found, best, _ZERO),
        jnp.where(found, (image + kind)[order], -1),
    )


def roi_align(
    maps: Sequence[Array], strides: Sequence[int], boxes: Array, size: int, wanted: Any = None
) -> Array:
    """As `ops.roi_align`, for one image. A box is empty, and so free, on the other levels."""
    levels = pyramid_level(boxes[0], len(maps))
    levels = levels if wanted is None else jnp.where(wanted[0], levels, -1)

    def on_level(level: int) -> Array:
        def build(node: Node, x: Any, regions: Any) -> Any:
            return node(
                *("RoiAlign", x, regions, np.zeros(len(levels), np.int64)),
                coordinate_transformation_mode="half_pixel",
                output_height=size,
                output_width=size,
                sampling_ratio=0,
                spatial_scale=1 / strides[level],
            )

        x, here = maps[level].transpose(0, 3, 1, 2), (levels == level)[:, None]
        shape = (len(levels), x.shape[1], size, size)
        crops = nodes(build, shape, np.float32, x, jnp.where(here, boxes[0], _ZERO))
        return jnp.where(here[..., None, None], crops, _ZERO)

    return sum(map(on_level, range(1, len(maps))), on_level(0)).transpose(0, 2, 3, 1)[None]


def map_examples(function: Callable[..., Any], *batches: Any) -> Any:
    """As `hardware.map_examples`, for one image."""
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], batches)))


def _for_objects(function: Callable[..., Array], *arrays: Array) -> Array:
    """As Mask R-CNN's, for one image, with no row skipped."""
    return function(*(x[0] for x in arrays))[None]


def label_map(
    logits: Float[Array, "rows columns classes"], size: Int[Array, " 2"], canvas: tuple[int, int]
) -> Int[Array, "height width"]:
    """Each pixel's likeliest class, from the logits that an image touches. Padding gets -1."""

    def build(node: Node, planes: Any, size: Any) -> Any:
        size = node("Cast", size, to=int(onnx_ir.DataType.INT64))
        ends = node("Div", node("Add", size, _whole(LOGIT_STRIDE - 1)), _whole(LOGIT_STRIDE))
        planes = node("Slice", planes, _whole(0, 0), ends, _whole(2, 3))
        scales = np.array([1, 1, LOGIT_STRIDE, LOGIT_STRIDE], np.float32)
        planes = node("Resize", planes, None, scales, mode="linear")
        best = node("Squeeze", node("ArgMax", planes, axis=1), _whole(0, 1))
        best = node("Slice", best, _whole(0, 0), size)
        spare = node("Concat", _whole(0, 0), node("Sub", _whole(*canvas), size), axis=0)
        return node("Pad", best, spare, np.array(-1, np.int64))

    return nodes(build, canvas, np.int32, logits.transpose(2, 0, 1)[None], size)


STAND_INS = (nms, roi_align, map_examples, _for_objects)
