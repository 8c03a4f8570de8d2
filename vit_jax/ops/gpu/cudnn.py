"""Gives cuDNN's attention, which has only a gradient, `jvp` and second derivatives too.

The result and the gradient come from the fused kernel. Whatever differentiates further gets the
derivatives of a plain form of the same function, which costs nothing unless it is asked for.
"""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

from vit_jax.ops.derivatives import differentiable

Attend = Callable[[Array, Array, Array], Array]  # Of the queries, the keys and the values.


def with_all_derivatives(fused: Attend, plain: Attend) -> Attend:
    """Returns `fused`, with the derivatives of `plain` wherever its own `custom_vjp` has none."""

    def forward(*operands: Array) -> tuple[Array, tuple[Array, ...]]:
        # The kernel sees no tangent, so it is never asked for a derivative that it lacks.
        result, pull = jax.vjp(fused, *jax.lax.stop_gradient(operands))
        return _varying_as(plain, result, *operands), (*operands, *jax.tree.leaves(pull))

    def tangent(saved: tuple[Array, ...], *changes: Array) -> Array:
        return jax.jvp(plain, saved[:3], changes)[1]

    def backward(saved: tuple[Array, ...], cotangent: Array) -> Any:
        operands, residuals = saved[:3], saved[3:]
        structure = jax.tree.structure(jax.eval_shape(lambda *x: jax.vjp(fused, *x)[1], *operands))
        gradients = jax.tree.unflatten(structure, residuals)(jax.lax.stop_gradient(cotangent))
        return _varying_as(
            lambda cotangent, *x: jax.vjp(plain, *x)[1](cotangent), gradients, cotangent, *operands
        )

    return differentiable(forward, tangent, backward, arrays=3, plain=fused)


def _varying_as(function: Callable[..., Any], value: Any, *inputs: Array) -> Any:
    """Returns `value`, which equals `function(*inputs)`, with the derivatives of that function."""
    known = jax.custom_jvp(lambda value, *inputs: value)
    known.defjvp(
        lambda primals, changes: (known(*primals), jax.jvp(function, primals[1:], changes[1:])[1])
    )
    return known(value, *inputs)
