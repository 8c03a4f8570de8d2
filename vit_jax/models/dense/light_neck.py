"""The neck of the light heads, which are small enough to train on a few hundred images.

A plain ViT's map says what is in each patch, and little about where an edge lies within it. So the
neck enlarges that map, and adds to it a shallow view of the image's own pixels.
"""

import functools
from collections.abc import Sequence

import flax.linen as nn

from vit_jax.models.layers import Conv, Dense, LayerNorm, PaddedConv
from vit_jax.models.shapes import Images, Map
from vit_jax.ops.activations import relu
from vit_jax.ops.convolution import depthwise_3x3
from vit_jax.ops.resize import resize

STRIDE = 8  # Of the neck's fine map.


class SeparableBlock(nn.Module):
    """Adds a 3x3 depthwise and a 1x1 convolution, which a CPU runs far faster than a full one."""

    precision: str

    @nn.compact
    def __call__(self, x: Map) -> Map:
        width = x.shape[-1]
        kernel = self.param("kernel", nn.initializers.normal(1 / 3), (3, 3, 1, width))
        mixed = depthwise_3x3(x, kernel, self.precision)
        return relu(x + Dense((width,), self.precision, name="pointwise")(mixed))


class LightNeck(nn.Module):
    """Returns a coarse map on the backbone's grid, and a fine one at `STRIDE`.

    It reads a plain ViT's only map, or the two coarsest maps of a pyramid.
    """

    width: int
    fine_width: int
    dropout: float
    precision: str

    @nn.compact
    def __call__(self, maps: Sequence[Map], images: Images, *, train: bool) -> tuple[Map, Map]:
        dense = functools.partial(Dense, precision=self.precision)
        maps = maps[-2:]
        grid, projected = (maps[0].shape[1], maps[0].shape[2]), []
        for level, x in enumerate(maps):
            x = LayerNorm(1e-6, name=f"norm{level}")(x)
            x = nn.Dropout(self.dropout, broadcast_dims=(1, 2))(x, not train)  # Whole channels.
            x = dense((self.width,), name=f"projection{level}")(x)
            projected.append(resize(x, grid, "bilinear_aliased"))
        coarse = relu(sum(projected[1:], projected[0]))
        he = nn.initializers.he_normal()
        context = PaddedConv(self.width, 3, self.precision, kernel_init=he, name="context")
        coarse = relu(coarse + context(coarse))
        coarse = LayerNorm(1e-6, name="context_norm")(coarse)

        cell = (STRIDE, STRIDE)
        pixels = relu(Conv(self.fine_width, cell, cell, self.precision, name="pixels")(images))
        enlarged = dense((self.fine_width,), name="narrowing")(coarse)
        fine = pixels + resize(enlarged, (pixels.shape[1], pixels.shape[2]), "bilinear_aliased")
        for index in range(3):
            fine = SeparableBlock(self.precision, name=f"fine{index}")(fine)
        return coarse, fine
