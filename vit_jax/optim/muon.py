"""Muon (Jordan et al., 2024): a kernel moves along the orthogonal matrix nearest its momentum."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from vit_jax.models.params.roles import Role, Roles, map_roles, roles_of
from vit_jax.ops.matmul import contract

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
# The size of a typical Adam update, so that both can share a rate (Liu et al., arXiv 2502.16982).
_ADAM_RMS = 0.2


def scale_by_muon(
    dtype: Any, precision: str, roles: Roles = roles_of
) -> optax.GradientTransformation:
    """Returns Muon's update for kernels.

    `dtype` is the momentum's type, and `precision` is that of the matmuls.
    """

    def direction(role: Role, momentum: Array) -> Array:
        matrix = _orthogonalised(momentum.reshape(role.inputs(momentum.shape), -1), precision)
        return (_ADAM_RMS * math.sqrt(max(matrix.shape)) * matrix).reshape(momentum.shape)

    return optax.chain(
        optax.trace(0.95, nesterov=True, accumulator_dtype=dtype),
        optax.stateless(lambda momenta, _: map_roles(direction, roles, momenta)),
    )


def _orthogonalised(x: Float[Array, "m n"], precision: str) -> Float[Array, "m n"]:
    """Brings a matrix's singular values near 1 by Newton-Schulz steps."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalised(x.T, precision).T
    a, b, c = _QUINTIC

    def step(_: int, x: Array) -> Array:
        gram = contract("ik,jk->ij", x, x, precision)
        polynomial = b * gram + c * contract("ik,kj->ij", gram, gram, precision)
        return a * x + contract("ik,kj->ij", polynomial, x, precision)

    return jax.lax.fori_loop(0, _ITERATIONS, step, x / (jnp.linalg.norm(x) + 1e-7))
