"""A new backbone under a dense head: a small ConvNeXt (Liu et al., arXiv 2201.03545).

`__call__` makes it a classifier. `features` and `strides` give it all four dense heads.

    python examples/new_backbone.py runs/convnext ade20k/
    vit-jax --import=examples/new_backbone.py --config=retinanet:convnext --workdir=runs/boxes
"""

import sys
from typing import Any

import flax.linen as nn
from jaxtyping import Array

import vit_jax


class Block(nn.Module):
    """A depthwise convolution mixes the places, and an MLP the channels."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Keeps the map's shape."""
        width = x.shape[-1]
        y = nn.LayerNorm()(nn.Conv(width, (7, 7), feature_group_count=width)(x))
        y = nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(y)))
        return x + y * self.param("layer_scale", nn.initializers.constant(1e-2), (width,))


class ConvNeXt(nn.Module):
    """Four stages. Each shrinks the map, and then applies its blocks."""

    num_classes: int
    widths: tuple[int, ...] = (40, 80, 160, 320)
    depths: tuple[int, ...] = (2, 2, 6, 2)

    strides = (4, 8, 16, 32)

    @nn.compact
    def features(self, x: Array, *, train: bool) -> list[Array]:
        """Each stage's map, from fine to coarse."""
        maps = []
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True)):
            step = (2, 2) if stage else (4, 4)
            x = nn.LayerNorm()(nn.Conv(width, step, step)(x))
            for _ in range(depth):
                x = Block()(x)
            maps.append(x)
        return maps

    @nn.compact
    def __call__(self, images: Array, *, train: bool) -> Array:
        """Logits, from the mean of the last map."""
        pooled = self.features(images, train=train)[-1].mean(axis=(1, 2))
        return nn.Dense(self.num_classes, name="head")(pooled)


vit_jax.register("convnext", ConvNeXt(num_classes=1000))


def main(workdir: str, dataset: str, **changes: Any) -> dict[str, Any]:
    """Trains Semantic FPN on it, from scratch, on a folder in ADE20K's layout."""
    keys = {"dataset": dataset, "pp.crop": 128, "batch": 8, "total_steps": 200, "base_lr": 1e-3}
    return vit_jax.train("semantic_fpn:convnext", workdir, keys | changes)


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
