"""Runs a model or a layer on a few images at a time, so that a CPU's arrays stay small."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array

from vit_jax.ops import hardware


def infer_in_chunks(layer: nn.Module, x: Array, values_per_image: int) -> Array:
    """Returns `layer(x, train=False)`, for a layer with that many hidden values for each image.

    This is for one wide layer inside a model. A CPU takes the largest chunks that fit its cache.
    """
    chunks = hardware.chunk_count(x.shape[0], values_per_image)
    # A layer can't create parameters, or write to any collection, from inside the loop.
    if chunks == 1 or layer.scope is None or layer.scope.mutable:
        return layer(x, train=False)

    def step(layer: nn.Module, carry: None, chunk: Array) -> tuple[None, Array]:
        return carry, layer(chunk, train=False)

    # With `remat`, a gradient through the loop does not keep every chunk's hidden values.
    loop = nn.scan(
        nn.remat(step, prevent_cse=False),
        variable_broadcast=True,
        split_rngs={"dropout": True},
        check_constancy_invariants=False,
    )
    _, y = loop(layer, None, x.reshape(chunks, -1, *x.shape[1:]))
    return y.reshape(len(x), *y.shape[2:])


def map_over_chunks(function: Callable[[Array], Any], images: Array, least_pixels: int) -> Any:
    """Returns `function(images)`, for a function whose outputs have one row for each image.

    This is for a whole model, whose last layers are slow on too few images. So a CPU takes the
    smallest equal chunks that have `least_pixels` or more.
    """
    batch, height, width, _ = images.shape
    most = min(batch, batch * height * width // least_pixels) if hardware.platform() == "cpu" else 1
    chunks = max((n for n in range(1, most + 1) if batch % n == 0), default=1)
    if chunks == 1:
        return function(images)
    outputs = jax.lax.map(function, images.reshape(chunks, -1, *images.shape[1:]))
    return jax.tree.map(lambda y: y.reshape(batch, *y.shape[2:]), outputs)
