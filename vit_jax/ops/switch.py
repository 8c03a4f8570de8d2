"""A `lax.switch` for each example of a batch. Under `vmap`, each would run every branch."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

_GROUPS = 16  # Smaller groups waste less on padding, but keep the device less busy.


def switch_in_groups(
    chosen: Int[Array, " batch"], branches: Sequence[Callable[..., Array]], x: Array, *rest: Array
) -> Array:
    """Replaces each `x[i]` by `branches[chosen[i]](x[i], *rest[i])`, if there is such a branch.

    Each branch loops over groups of the examples that chose it, and over no others.
    """
    batch, size = len(x), -(-len(x) // _GROUPS)

    def on_group(branch: Callable[..., Array], places: Array, group: Array, x: Array) -> Array:
        members = jax.lax.dynamic_slice_in_dim(places, group * size, size)
        results = jax.vmap(branch)(*(y.at[members].get(mode="clip") for y in (x, *rest)))
        return x.at[members].set(results, mode="drop")

    for number, branch in enumerate(branches):
        (places,) = jnp.nonzero(chosen == number, size=size * _GROUPS, fill_value=batch)
        groups = -(-(chosen == number).sum() // size)
        x = jax.lax.fori_loop(0, groups, functools.partial(on_group, branch, places), x)
    return x
