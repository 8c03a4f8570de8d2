"""Running a wide layer on a few images at a time, so that it stays in a CPU's cache."""

from collections.abc import Callable
from typing import TypeVar

import flax.linen as nn
from jaxtyping import Array

from vit_jax.ops import hardware

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def in_cache(layer: nn.Module, x: Array, values_per_image: int, *, train: bool) -> Array:
    """`layer(x, train=train)`, for a layer whose time goes on moving so many values about.

    Training keeps them all for the gradient, so it gains nothing from chunks. Nor can a layer write
    to a collection from inside the loop.
    """
    is_whole = train or layer.scope is None or bool(layer.scope.mutable)
    chunks = 1 if is_whole else hardware.chunk_count(x.shape[0], values_per_image)
    return in_chunks(layer, lambda layer, x: layer(x, train=train), x, chunks)


def in_chunks(
    module: ModuleT, layers: Callable[[ModuleT, Array], Array], x: Array, chunks: int
) -> Array:
    """`layers(module, x)` on one part of the batch at a time, recomputed for the gradient."""
    if chunks == 1 or module.is_initializing():
        return layers(module, x)
    loop = nn.scan(
        nn.remat(lambda module, _, part: (None, layers(module, part)), prevent_cse=False),
        variable_broadcast=True,
        split_rngs={"dropout": True},
        check_constancy_invariants=False,
    )
    _, y = loop(module, None, x.reshape(chunks, -1, *x.shape[1:]))
    return y.reshape(len(x), *y.shape[2:])
