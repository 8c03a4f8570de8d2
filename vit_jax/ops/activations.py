"""The two forms of GELU. Published weights give wrong outputs with the form they did not train on."""

import jax
from jaxtyping import Array


def gelu(x: Array, form: str) -> Array:
    """x Phi(x), with the "exact" normal distribution function or its "tanh" approximation."""
    if form == "tanh":
        return jax.nn.gelu(x, approximate=True)
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))
