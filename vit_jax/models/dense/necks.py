"""Necks, which turn a backbone's maps into a pyramid: the FPN, and ViTDet's for a plain ViT."""

import functools
from collections.abc import Sequence
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from vit_jax.models.layers import LayerNorm, PaddedConv, Upsample
from vit_jax.models.shapes import Images, Map
from vit_jax.ops.activations import gelu
from vit_jax.ops.resize import resize

STRIDES = (4, 8, 16, 32)


class FPN(nn.Module):
    """The feature pyramid (Lin et al., arXiv 1612.03144), as mmdetection builds it.

    Attributes:
      extra: coarser levels. `subsampled` adds every second pixel of the last. `convolved` adds two
        strided convolutions of the backbone's last map, with nothing between them.
    """

    channels: int
    precision: str
    extra: Literal["none", "subsampled", "convolved"] = "none"

    @nn.compact
    def __call__(self, maps: Sequence[Map]) -> list[Map]:
        conv = functools.partial(
            PaddedConv,
            self.channels,
            precision=self.precision,
            kernel_init=nn.initializers.xavier_uniform(),
        )
        merged = [conv(1, name=f"lateral{level}")(x) for level, x in enumerate(maps)]
        for level in reversed(range(len(maps) - 1)):
            merged[level] += _nearest(merged[level + 1], merged[level].shape)
        pyramid = [conv(3, name=f"output{level}")(x) for level, x in enumerate(merged)]
        if self.extra == "subsampled":
            pyramid.append(pyramid[-1][:, ::2, ::2])
        elif self.extra == "convolved":
            pyramid.append(conv(3, stride=2, name=f"output{len(pyramid)}")(maps[-1]))
            pyramid.append(conv(3, stride=2, name=f"output{len(pyramid)}")(pyramid[-1]))
        return pyramid


class SimplePyramid(nn.Module):
    """Makes a map for each stride from a single one (Li et al., arXiv 2203.16527).

    Finer maps come from transposed convolutions that halve the width, and coarser ones from
    pooling. Patches such as 14 pixels leave a remainder, which is resized.
    """

    input_stride: int
    strides: tuple[int, ...]
    precision: str

    @nn.compact
    def __call__(self, tokens: Map, image_size: tuple[int, ...]) -> list[Map]:
        maps = []
        for stride in self.strides:
            x = tokens
            for step in range(round(np.log2(self.input_stride / stride))):
                if step:
                    x = gelu(LayerNorm(1e-6, name=f"stride{stride}_norm{step}")(x), "exact")
                width = max(x.shape[-1] // 2, 1)
                x = Upsample(width, self.precision, name=f"stride{stride}_upsample{step}")(x)
            rows, columns = (-(-side // stride) for side in image_size)
            rule = "adaptive_mean" if rows < x.shape[1] else "bilinear_aliased"
            maps.append(resize(x, (rows, columns), rule))
        return maps


def whole_patches(images: Images, patch: int) -> Images:
    """Stretches images so that patches cover them, since a ViT drops any remainder."""
    rows, columns = (-(-side // patch) * patch for side in images.shape[1:3])
    return resize(images, (rows, columns), "bilinear_aliased")


def _nearest(x: Map, shape: tuple[int, ...]) -> Map:
    """Enlarges a map as torch's nearest mode does: output i is input floor(i * length / size)."""
    for axis in (1, 2):
        length, size = x.shape[axis], shape[axis]
        doubles = size == 2 * length  # Repeating has the quicker gradient.
        x = x.repeat(2, axis) if doubles else jnp.take(x, np.arange(size) * length // size, axis)
    return x
