"""GELU and ReLU, with hand-written gradients that save fewer arrays than autodiff's would."""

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
    """Returns x Phi(x). Weights give wrong outputs with a `form` that they were not trained with.

    Phi is the "exact" normal distribution function, its "tanh" approximation, or CLIP's "quick"
    sigmoid(1.702 x). For the gradient, `x` is rounded to `precision` and saved.
    """
    return _gelu(x, form, precision)


def _phi(x: Array, form: str) -> Array:
    if form == "tanh":
        return 0.5 * (1 + jnp.tanh(_SLOPE * (x + _CUBIC * x**3)))
    if form == "quick":
        return jax.nn.sigmoid(_QUICK_SLOPE * x)
    return 0.5 * (1 + jax.lax.erf(x * math.sqrt(0.5)))


def _gelu_plain(x: Array, form: str, precision: str) -> Array:
    return x * _phi(x, form)


def _gelu_forward(x: Array, form: str, precision: str) -> tuple[Array, tuple[Array]]:
    kept = hardware.stored(x, precision)
    return _gelu_plain(kept.astype(x.dtype), form, precision), (kept,)


def _gelu_tangent(saved: tuple[Array], change: Array, form: str, precision: str) -> Array:
    # Without this barrier, XLA would keep the forward pass's Phi in memory for reuse here.
    x, change = hardware.materialise((saved[0], change))
    if hardware.platform() == "gpu":  # There, a barrier on `change` would store it in float32.
        x = jax.lax.optimization_barrier(x)
    x = x.astype(change.dtype)
    phi = _phi(x, form)
    if form == "tanh":
        density = 2 * phi * (1 - phi) * _SLOPE * (1 + 3 * _CUBIC * x**2)
    elif form == "quick":
        density = _QUICK_SLOPE * phi * (1 - phi)
    else:
        density = jnp.exp(-0.5 * x**2) / math.sqrt(2 * math.pi)
    return change * (phi + x * density)


_gelu = differentiable(_gelu_forward, _gelu_tangent, None, arrays=1, plain=_gelu_plain)


def relu(x: Array) -> Array:
    """Returns max(x, 0). The gradient reads the result, which the next layer saves anyway."""
    return _relu(x)


def _relu_forward(x: Array) -> tuple[Array, tuple[Array]]:
    y = hardware.materialise(jnp.maximum(x, 0))
    return y, (y,)


def _relu_tangent(saved: tuple[Array], change: Array) -> Array:
    return jnp.where(saved[0] > 0, change, 0)


_relu = differentiable(_relu_forward, _relu_tangent, None, arrays=1, plain=lambda x: jax.nn.relu(x))
