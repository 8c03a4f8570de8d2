"""GELU and ReLU. Weights give wrong outputs with a form of GELU that they did not train on."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from vit_jax.ops import hardware
from vit_jax.ops.derivatives import differentiable

_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_QUICK_SLOPE = 1.702


@hardware.replaceable
def gelu(x: Array, form: str, precision: str = "float32") -> Array:
    """x Phi(x), with the "exact" normal distribution function or its "tanh" approximation.

    CLIP's "quick" form takes sigmoid(1.702 x) for Phi.
    For a gradient, `x` is rounded to `precision` and kept.
    """
    return _gelu(x, form, precision)


def _phi(x: Array, form: str) -> Array:
    if form == "tanh":
        return 0.5 * (1 + jnp.tanh(_SLOPE * (x + _CUBIC * x**3)))
    if form == "quick":
        return jax.nn.sigmoid(_QUICK_SLOPE * x)
    return 0.5 * (1 + jax.lax.erf(x * math.sqrt(0.5)))


def _plain(x: Array, form: str, precision: str) -> Array:
    return x * _phi(x, form)


def _forward(x: Array, form: str, precision: str) -> tuple[Array, tuple[Array]]:
    kept = hardware.stored(x, precision)
    return _plain(kept.astype(x.dtype), form, precision), (kept,)


def _times_slope(saved: tuple[Array], change: Array, form: str, precision: str) -> Array:
    x, change = hardware.materialise((saved[0], change))  # Or XLA keeps the forward pass's Phi.
    x = x.astype(change.dtype)
    phi = _phi(x, form)
    if form == "tanh":
        density = 2 * phi * (1 - phi) * _SLOPE * (1 + 3 * _CUBIC * x**2)
    elif form == "quick":
        density = _QUICK_SLOPE * phi * (1 - phi)
    else:
        density = jnp.exp(-0.5 * x**2) / math.sqrt(2 * math.pi)
    return change * (phi + x * density)


# Autodiff would keep more arrays of this size, the largest in a block, for the gradient.
_gelu = differentiable(_forward, _times_slope, lambda *given: (_times_slope(*given),), 1, _plain)


def relu(x: Array) -> Array:
    """max(x, 0). Its gradient reads the result, which the next layer keeps anyway, and not `x`."""
    return _relu(x)


def _rectified(x: Array) -> tuple[Array, tuple[Array]]:
    y = hardware.materialise(jnp.maximum(x, 0))
    return y, (y,)


def _where_active(saved: tuple[Array], change: Array) -> Array:
    return jnp.where(saved[0] > 0, change, 0)


_relu = differentiable(
    _rectified, _where_active, lambda *given: (_where_active(*given),), 1, lambda x: jax.nn.relu(x)
)
