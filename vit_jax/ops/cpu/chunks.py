"""Runs a wide layer on a few images at a time, so that its activations stay in a CPU's cache."""

import flax.linen as nn
from jaxtyping import Array

from vit_jax.ops import hardware


def infer_in_chunks(layer: nn.Module, x: Array, values_per_image: int) -> Array:
    """Returns `layer(x, train=False)`, for a layer with that many hidden values for each image."""
    chunks = hardware.chunk_count(x.shape[0], values_per_image)
    # A layer can't create parameters, or write to any collection, from inside the loop.
    if chunks == 1 or layer.scope is None or layer.scope.mutable:
        return layer(x, train=False)

    def step(layer: nn.Module, carry: None, chunk: Array) -> tuple[None, Array]:
        return carry, layer(chunk, train=False)

    loop = nn.scan(
        nn.remat(step, prevent_cse=False),
        variable_broadcast=True,
        split_rngs={"dropout": True},
        check_constancy_invariants=False,
    )
    _, y = loop(layer, None, x.reshape(chunks, -1, *x.shape[1:]))
    return y.reshape(len(x), *y.shape[2:])
