"""A Transformer's layers in the forms that onnxruntime and OpenVINO fuse. It needs the extra."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from vit_jax.export.onnx.nodes import Node, nodes


def matmul(x: Array, kernel: Array, precision: str) -> Array:
    """As `ops.matmul`, on all of the leading axes."""
    return _operator("MatMul", (*x.shape[:-1], kernel.shape[1]), x, kernel)


def affine(x: Array, kernel: Array, bias: Array, precision: str) -> Array:
    """Likewise."""
    y = matmul(x, kernel, precision)
    return _operator("Add", y.shape, y, bias)


def layer_norm(x: Array, scale: Array, bias: Array, eps: float) -> Array:
    """One operator."""
    return _operator("LayerNormalization", x.shape, x, scale, bias, axis=-1, epsilon=float(eps))


def gelu(x: Array, form: str, precision: str = "float32") -> Array:
    """One operator, or the two of which the runtimes make QuickGELU."""
    if form == "quick":
        return x * jax.nn.sigmoid(np.float32(1.702) * x)
    return _operator("Gelu", x.shape, x, approximate="tanh" if form == "tanh" else "none")


def attention(
    query: Array,
    key: Array,
    value: Array,
    precision: str,
    dropout: None = None,
    visible: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """Two products and a softmax, with the images and the heads on axes of their own."""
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

    return nodes(build, (*query.shape[:3], value.shape[3]), None, query, key, value, *added)


def depthwise_3x3(x: Array, kernel: Array, precision: str, bias: Array | None = None) -> Array:
    """With its bias inside the operator."""
    channels, given = x.shape[-1], [] if bias is None else [bias]

    def build(node: Node, x: Any, kernel: Any, *bias: Any) -> Any:
        x = node("Transpose", x, perm=[0, 3, 1, 2])
        kernel = node("Transpose", kernel, perm=[3, 2, 0, 1])
        y = node("Conv", x, kernel, *bias, group=channels, pads=[1] * 4)
        return node("Transpose", y, perm=[0, 2, 3, 1])

    return nodes(build, x.shape, None, x, kernel, *given)


def _operator(name: str, shape: tuple[int, ...], *inputs: Array, **attributes: Any) -> Array:
    floats = (x if x.dtype == np.float32 else x.astype(np.float32) for x in inputs)
    return nodes(lambda node, *values: node(name, *values, **attributes), shape, None, *floats)


STAND_INS = (matmul, affine, layer_norm, gelu, attention, depthwise_3x3)
