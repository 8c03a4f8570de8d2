"""The two forms of GELU. Weights give wrong outputs with the form that they did not train on."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from vit_jax.ops import hardware

_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


# Autodiff would keep more arrays of this size, the largest in a block, for the gradient.
@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def gelu(x: Array, form: str, precision: str = "float32") -> Array:
    """x Phi(x), with the "exact" normal distribution function or its "tanh" approximation.

    For a gradient, `x` is rounded to `precision` and kept.
    """
    return x * _phi(x, form)


def _phi(x: Array, form: str) -> Array:
    if form == "tanh":
        return 0.5 * (1 + jnp.tanh(_SLOPE * (x + _CUBIC * x**3)))
    return 0.5 * (1 + jax.lax.erf(x * math.sqrt(0.5)))


def _forward(x: Array, form: str, precision: str) -> tuple[Array, Array]:
    kept = hardware.stored(x, precision)
    return gelu(kept.astype(x.dtype), form), kept


def _backward(form: str, precision: str, x: Array, cotangent: Array) -> tuple[Array]:
    x, cotangent = hardware.materialise((x, cotangent))  # Or XLA keeps the forward pass's Phi.
    x = x.astype(cotangent.dtype)
    phi = _phi(x, form)
    if form == "tanh":
        density = 2 * phi * (1 - phi) * _SLOPE * (1 + 3 * _CUBIC * x**2)
    else:
        density = jnp.exp(-0.5 * x**2) / math.sqrt(2 * math.pi)
    return (cotangent * (phi + x * density),)


gelu.defvjp(_forward, _backward)
