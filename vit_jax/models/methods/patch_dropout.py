"""Leaving patches out, as MAE and PatchDropout (Liu et al., 2022, arXiv 2208.07220) do."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from vit_jax.models.shapes import Tokens


def random_patches(key: Array, images: int, patches: int, rate: float) -> Int[Array, "images some"]:
    """For each image, in order, the patches that are left when that share of them is dropped."""
    count = max(round((1 - rate) * patches), 1)
    return jnp.sort(jax.lax.top_k(jax.random.uniform(key, (images, patches)), count)[1])


def some_patches(x: Tokens, kept: Int[Array, "batch some"], prefix: int) -> Tokens:
    """The prefix, and then each image's `kept` patches. One row of `x` may serve them all."""
    front = jnp.broadcast_to(jnp.arange(prefix), (len(kept), prefix))
    return jnp.take_along_axis(x, jnp.hstack([front, prefix + kept])[..., None], axis=1)
