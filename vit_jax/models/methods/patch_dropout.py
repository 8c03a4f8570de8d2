"""Leaves patches out, as MAE and PatchDropout (Liu et al., 2022, arXiv 2208.07220) do."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from vit_jax.models.shapes import Tokens

PatchIndices = Int[Array, "batch some_patches"]


def random_patches(key: Array, batch_size: int, num_patches: int, drop_rate: float) -> PatchIndices:
    """Draws the sorted indices of the patches that each image keeps. At least one is kept."""
    count = max(round((1 - drop_rate) * num_patches), 1)
    _, kept = jax.lax.top_k(jax.random.uniform(key, (batch_size, num_patches)), count)
    return jnp.sort(kept)


def keep_patches(x: Tokens, kept: PatchIndices, num_prefix: int) -> Tokens:
    """Returns the prefix tokens and then each image's `kept` patches. `x` may have a batch of 1."""
    prefix = jnp.broadcast_to(jnp.arange(num_prefix), (len(kept), num_prefix))
    return jnp.take_along_axis(x, jnp.hstack([prefix, num_prefix + kept])[..., None], axis=1)
