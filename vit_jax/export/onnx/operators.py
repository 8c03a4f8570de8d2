"""Stand-ins for the package's `hardware.replaceable` functions, written as ONNX's own operators.

A stand-in has the name and the signature of the function that it replaces. The layers have the
forms that runtimes fuse. Detection's stand-ins take a batch of one image.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir
from jaxtyping import Array, Float, Int

from vit_jax.data.dense.restore import LOGIT_STRIDE
from vit_jax.export.onnx.nodes import Node, emit
from vit_jax.ops.detection.roi_align import pyramid_level

_ZERO = np.float32(0)  # With a plain 0, the converter's `where` gives float64.


def matmul(x: Array, kernel: Array, precision: str) -> Array:
    """Multiplies the last axis, and keeps the leading ones."""
    return _emit_one("MatMul", (*x.shape[:-1], kernel.shape[1]), x, kernel)


def affine(x: Array, kernel: Array, bias: Array, precision: str) -> Array:
    """Computes a dense layer as MatMul and Add."""
    y = matmul(x, kernel, precision)
    return _emit_one("Add", y.shape, y, bias)


def layer_norm(
    x: Array, scale: Array, bias: Array, eps: float, precision: str = "float32"
) -> Array:
    """Normalises with one operator."""
    return _emit_one("LayerNormalization", x.shape, x, scale, bias, axis=-1, epsilon=float(eps))


def gelu(x: Array, form: str, precision: str = "float32") -> Array:
    """Computes GELU with one operator, or QuickGELU with the two that runtimes fuse."""
    if form == "quick":
        return x * jax.nn.sigmoid(np.float32(1.702) * x)
    return _emit_one("Gelu", x.shape, x, approximate="tanh" if form == "tanh" else "none")


def attention(
    query: Array,
    key: Array,
    value: Array,
    precision: str,
    dropout: None = None,
    visible: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """Computes attention as two batched products around a softmax."""
    added = [] if bias is None else [bias]
    if visible is not None:
        added.append(jnp.where(visible, np.float32(0), np.float32(-np.inf)))
    scale = np.array(query.shape[-1] ** -0.5, np.float32)

    def build(node: Node, query: Any, key: Any, value: Any, *added: Any) -> Any:
        query, value = (node("Transpose", x, perm=[0, 2, 1, 3]) for x in (query, value))
        logits = node("MatMul", query, node("Transpose", key, perm=[0, 2, 3, 1]))
        logits = node("Mul", logits, scale)
        for term in added:
            logits = node("Add", logits, node("Unsqueeze", term, np.array([1, 2], np.int64)))
        attended = node("MatMul", node("Softmax", logits, axis=-1), value)
        return node("Transpose", attended, perm=[0, 2, 1, 3])

    return emit(build, (*query.shape[:3], value.shape[3]), None, query, key, value, *added)


def depthwise_3x3(x: Array, kernel: Array, precision: str, bias: Array | None = None) -> Array:
    """Convolves with one operator, which adds the bias too."""
    channels, given = x.shape[-1], [] if bias is None else [bias]

    def build(node: Node, x: Any, kernel: Any, *bias: Any) -> Any:
        x = node("Transpose", x, perm=[0, 3, 1, 2])
        kernel = node("Transpose", kernel, perm=[3, 2, 0, 1])
        y = node("Conv", x, kernel, *bias, group=channels, pads=[1] * 4)
        return node("Transpose", y, perm=[0, 2, 3, 1])

    return emit(build, x.shape, None, x, kernel, *given)


def _emit_one(name: str, shape: tuple[int, ...], *inputs: Array, **attributes: Any) -> Array:
    floats = (x if x.dtype == np.float32 else x.astype(np.float32) for x in inputs)
    return emit(lambda node, *values: node(name, *values, **attributes), shape, None, *floats)


def _int64(*numbers: int) -> np.ndarray:
    return np.array(numbers, np.int64)


def nms(boxes: Array, scores: Array, threshold: float, count: int) -> tuple[Array, Array, Array]:
    """Suppresses overlapping boxes within each group, and then keeps the best `count` of all."""
    groups, candidates = scores.shape
    rows = max(groups * min(count, candidates), count)

    def build(node: Node, boxes: Any, scores: Any) -> Any:
        limits = np.array([[threshold], [np.finfo(np.float32).min]], np.float32)
        kept = node("NonMaxSuppression", boxes, scores, _int64(count), *limits)
        padded = node("Concat", kept, np.full((rows, 3), -1, np.int64), axis=0)
        return node("Slice", padded, _int64(0), _int64(rows), _int64(0))

    # To ONNX, groups that share their boxes are classes, and others are images.
    kept = emit(build, (rows, 3), np.int32, boxes, scores.reshape(len(boxes), -1, candidates))
    image, label, index = (jnp.maximum(kept[:, n], 0) for n in range(3))
    kept_scores = scores.ravel()[(image + label) * candidates + index]
    best, order = jax.lax.top_k(jnp.where(kept[:, 2] < 0, -jnp.inf, kept_scores), count)
    found, chosen = best > -jnp.inf, boxes.reshape(-1, 4)[(image * candidates + index)[order]]
    return (
        jnp.where(found[:, None], chosen, _ZERO),
        jnp.where(found, best, _ZERO),
        jnp.where(found, (image + label)[order], -1),
    )


def roi_align(
    maps: Sequence[Array], strides: Sequence[int], boxes: Array, size: int, wanted: Any = None
) -> Array:
    """Crops the boxes from every level. On the wrong levels a box is empty, and costs nothing."""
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
        crops = emit(build, shape, np.float32, x, jnp.where(here, boxes[0], _ZERO))
        return jnp.where(here[..., None, None], crops, _ZERO)

    return sum(map(on_level, range(1, len(maps))), on_level(0)).transpose(0, 2, 3, 1)[None]


def map_examples(function: Callable[..., Any], *batches: Any) -> Any:
    """Applies a function to the batch's one image."""
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], batches)))


def _for_objects(function: Callable[..., Array], *arrays: Array) -> Array:
    """Applies Mask R-CNN's function to all of the image's rows, with none skipped."""
    return function(*(x[0] for x in arrays))[None]


def label_map(
    logits: Float[Array, "rows columns classes"], size: Int[Array, " 2"], canvas: tuple[int, int]
) -> Int[Array, "height width"]:
    """Returns each pixel's likeliest class, or -1 on the padding, whose logits are not read."""

    def build(node: Node, planes: Any, size: Any) -> Any:
        size = node("Cast", size, to=int(onnx_ir.DataType.INT64))
        ends = node("Div", node("Add", size, _int64(LOGIT_STRIDE - 1)), _int64(LOGIT_STRIDE))
        planes = node("Slice", planes, _int64(0, 0), ends, _int64(2, 3))
        scales = np.array([1, 1, LOGIT_STRIDE, LOGIT_STRIDE], np.float32)
        planes = node("Resize", planes, None, scales, mode="linear")
        best = node("Squeeze", node("ArgMax", planes, axis=1), _int64(0, 1))
        best = node("Slice", best, _int64(0, 0), size)
        spare = node("Concat", _int64(0, 0), node("Sub", _int64(*canvas), size), axis=0)
        return node("Pad", best, spare, np.array(-1, np.int64))

    return emit(build, canvas, np.int32, logits.transpose(2, 0, 1)[None], size)


LAYERS = (matmul, affine, layer_norm, gelu, attention, depthwise_3x3)
DETECTION = (nms, roi_align, map_examples, _for_objects)
