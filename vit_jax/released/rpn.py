"""`models.dense.rpn.losses`, which reads the head's whole maps."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

from vit_jax.models.dense import rpn
from vit_jax.models.dense.base import Targets, Terms
from vit_jax.models.shapes import Map


def losses(
    maps: Sequence[Map], moves: Sequence[Map], targets: Targets, key: Array, samples: int
) -> Terms:
    """As `rpn.sampled_losses`."""

    def at(places: Array, levels: Sequence[Map], width: int) -> Array:
        rows = jnp.concatenate([x.reshape(len(x), -1, width) for x in levels], axis=1)
        return jnp.take_along_axis(rows, places[..., None], axis=1)

    return rpn.sampled_losses(
        lambda places: (at(places, maps, 1), at(places, moves, 4)), maps, targets, key, samples
    )
