"""A dense layer that writes its result and its input's gradient in bfloat16, as autocast does.

Sums are still taken in float32, and the gradients of the parameters stay in float32. Arrays are
reshaped only once they are in bfloat16, since XLA tends to store whatever a reshape reads.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from vit_jax.ops.derivatives import differentiable

_Saved = tuple[Array, Array]


def _as_rows(x: Array) -> Array:
    return x.astype(jnp.bfloat16).reshape(-1, x.shape[-1])


def _product(a: Array, b: Array, spec: str = "ni,io->no") -> Array:
    return jnp.einsum(spec, _as_rows(a), _as_rows(b), preferred_element_type=jnp.float32)


def _rounded(rows: Array, like: Array) -> Array:
    """Rounds a matrix, behind a barrier so that XLA must, and gives it `like`'s leading axes."""
    shaped = rows.astype(jnp.bfloat16).reshape(*like.shape[:-1], rows.shape[-1])
    return jax.lax.optimization_barrier(shaped).astype(jnp.float32)


def _forward(x: Array, kernel: Array, bias: Array) -> tuple[Array, _Saved]:
    x, kernel = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    return _rounded(_product(x, kernel) + bias, x), (x, kernel)


def _tangent(saved: _Saved, dx: Array, dkernel: Array, dbias: Array) -> Array:
    x, kernel = saved
    return (_product(dx, kernel) + _product(x, dkernel) + dbias).reshape(*x.shape[:-1], len(dbias))


def _backward(saved: _Saved, cotangent: Array) -> tuple[Array, Array, Array]:
    x, kernel = saved
    cotangent = jax.lax.optimization_barrier(cotangent.astype(jnp.bfloat16))
    dx = _rounded(_product(cotangent, kernel, "no,io->ni"), x)
    dbias = _as_rows(cotangent).sum(axis=0, dtype=jnp.float32)
    return dx, _product(x, cotangent, "ni,no->io"), dbias


# Takes `x`, a matrix `kernel` and a `bias`, all in float32, and returns `x @ kernel + bias`.
affine = differentiable(_forward, _tangent, _backward, arrays=3)
