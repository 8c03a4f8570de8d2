"""Computes the feature maps of chosen layers, for `Model.features`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from vit_jax.errors import UserError
from vit_jax.models.backbone import backbone_of, require_maps
from vit_jax.models.inference import infer
from vit_jax.models.methods.block_outputs import BlockOutputs
from vit_jax.models.shapes import Images, Map
from vit_jax.models.vit import VisionTransformer


def feature_maps(
    module: Any, variables: dict[str, Any], images: Images, layers: Sequence[int] | None
) -> list[Map]:
    """Returns the usual maps, or those of some `layers`: a ViT's blocks or a pyramid's stages."""
    require_maps(module)
    model = backbone_of(module)
    if layers is None:
        return list(infer(module, "features", variables, images))
    if isinstance(model, VisionTransformer):
        method = _MapsOfBlocks(_indices(layers, model.num_layers, "blocks"))
        return list(infer(module, method, variables, images))
    if len(model.strides) == 1:
        raise UserError(f"{type(model).__name__} gives only its last map, so leave out layers.")
    stages = _indices(layers, len(model.strides), "stages")
    maps = infer(module, "features", variables, images)
    return [maps[index] for index in stages]


@dataclasses.dataclass(frozen=True)
class _MapsOfBlocks:
    """A method for `apply`. Equal ones share a compiled program."""

    blocks: tuple[int, ...]

    def __call__(self, module: Any, images: Images, *, train: bool) -> list[Map]:
        collect = BlockOutputs(self.blocks)
        (joined,) = backbone_of(module).features(images, train=train, run_blocks=collect)
        return jnp.split(joined, len(self.blocks), axis=-1)


def _indices(layers: Any, count: int, what: str) -> tuple[int, ...]:
    """Checks a list of indices, and counts the negative ones from the end."""
    chosen = list(layers) if hasattr(layers, "__iter__") else []
    if not chosen or not all(hasattr(x, "__index__") and -count <= x < count for x in chosen):
        raise UserError(
            f"layers is a list of some of the model's {count} {what}, counted from 0, or from -1 "
            f"for the last. It is {layers!r}."
        )
    return tuple(int(index) % count for index in chosen)
