"""Attention in bfloat16 from XLA's own operations, for the cases that cuDNN's kernel can't take."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.ops.derivatives import differentiable
from vit_jax.ops.matmul import contract


def attention(
    query: Float[Array, "batch queries heads d"],
    key: Float[Array, "batch keys heads d"],
    value: Float[Array, "batch keys heads d"],
    dropout: Callable[[Array], Array] | None,
    offsets: Float[Array, "batch keys"] | None,
) -> Float[Array, "batch queries heads d"]:
    """Returns dropout(softmax(q k^T / sqrt(d) + offsets)) v.

    The logits stay in float32. Trained models have some over 100, which bfloat16 rounds by a half.
    """
    logits = contract("bqhd,bkhd->bhqk", query, key, "bfloat16") * key.shape[-1] ** -0.5
    weights = _softmax(logits if offsets is None else logits + offsets[:, None, None])
    weights = weights if dropout is None else dropout(weights)
    # With `einsum`, JAX would put the values first, which costs XLA another transpose.
    over_keys = (((3,), (1,)), ((0, 1), (0, 2)))
    attended = jax.lax.dot_general(
        weights.astype(jnp.bfloat16), value.astype(jnp.bfloat16), over_keys
    )
    return attended.swapaxes(1, 2).astype(jnp.float32)


def _softmax_forward(logits: Array) -> tuple[Array, tuple[Array]]:
    weights = jax.nn.softmax(logits).astype(jnp.bfloat16)
    return weights.astype(jnp.float32), (weights,)


def _softmax_tangent(saved: tuple[Array], change: Array) -> Array:
    weights = jax.lax.optimization_barrier(saved[0]).astype(jnp.float32)
    return weights * (change - (weights * change).sum(axis=-1, keepdims=True))


# It saves only its rounded result. Its Jacobian is symmetric, so one rule serves both directions.
_softmax = differentiable(_softmax_forward, _softmax_tangent, None, arrays=1)
