"""Layer normalisation that keeps one array for its gradient, in the matmuls' precision."""

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array

from vit_jax.ops.derivatives import differentiable

_Saved = tuple[Array, Array, Array]  # The normalised input, 1 / its deviation, and the scale.


def _forward(
    x: Array, scale: Array, bias: Array, eps: float, precision: str
) -> tuple[Array, _Saved]:
    # Left to itself, XLA stores the tokens with the batch axis last, and transposes them for every
    # matmul. The constraint only informs the compiler, and is no kernel.
    x = with_layout_constraint(x, Layout(tuple(range(x.ndim))))
    mean = x.mean(axis=-1, keepdims=True)
    variance = jnp.maximum((x * x).mean(axis=-1, keepdims=True) - mean * mean, 0)
    inverse_std = jax.lax.rsqrt(variance + eps)
    normalised = (x - mean) * inverse_std
    # Without the barrier, XLA would keep `x` instead, which is twice as large.
    kept = jax.lax.optimization_barrier(normalised.astype(precision))
    return normalised * scale + bias, (kept, inverse_std, scale)


def _tangent(saved: _Saved, dx: Array, dscale: Array, dbias: Array, *_: object) -> Array:
    normalised, inverse_std, scale = saved
    return inverse_std * _projected(dx, normalised) * scale + normalised * dscale + dbias


def _backward(saved: _Saved, cotangent: Array, *_: object) -> _Saved:
    normalised, inverse_std, scale = saved
    dx = inverse_std * _projected(cotangent * scale, normalised)
    batch_axes = tuple(range(dx.ndim - 1))
    return dx, (cotangent * normalised).sum(batch_axes), cotangent.sum(batch_axes)


def _projected(change: Array, normalised: Array) -> Array:
    """Removes the parts of a change that would alter only a row's mean or its variance."""
    along = (change * normalised).mean(axis=-1, keepdims=True)
    return change - change.mean(axis=-1, keepdims=True) - normalised * along


# Takes `x`, `scale`, `bias`, `eps` and `precision`, as `ops.norm.layer_norm` does.
layer_norm = differentiable(_forward, _tangent, _backward, arrays=3)
