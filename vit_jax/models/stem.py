"""A few convolutions in front of a ViT, which let it learn from far fewer images.

The idea is that of Xiao et al. (arXiv 2106.14881) and Hassani et al. (arXiv 2104.05704).
"""

import flax.linen as nn

from vit_jax.models.layers import BatchNorm, Conv, LayerNorm
from vit_jax.models.shapes import Map
from vit_jax.ops.activations import gelu


class ConvStem(nn.Module):
    """For each width: a 3x3 convolution, 2x2 max pooling, a LayerNorm and a GELU."""

    widths: tuple[int, ...]
    gelu: str
    norm_eps: float
    precision: str

    @nn.compact
    def __call__(self, x: Map) -> Map:
        for index, width in enumerate(self.widths):
            x = Conv(width, (3, 3), (1, 1), self.precision, padding=1, name=f"conv{index}")(x)
            x = gelu(LayerNorm(self.norm_eps, name=f"norm{index}")(_max_pool(x)), self.gelu)
        return x


class StridedStem(nn.Module):
    """MobileCLIP's stem. For each width: a non-overlapping convolution, a BatchNorm and a GELU."""

    widths: tuple[int, ...]
    strides: tuple[int, ...]
    precision: str

    @nn.compact
    def __call__(self, x: Map, train: bool) -> Map:
        for index, (width, stride) in enumerate(zip(self.widths, self.strides, strict=True)):
            window = (stride, stride)
            x = Conv(width, window, window, self.precision, use_bias=False, name=f"conv{index}")(x)
            x = gelu(BatchNorm(train, name=f"norm{index}")(x), "exact")
        return x


def _max_pool(x: Map) -> Map:
    """Applies 2x2 max pooling by a reshape, since `nn.max_pool`'s gradient is slow on a CPU."""
    rows, columns = x.shape[1] // 2, x.shape[2] // 2
    x = x[:, : 2 * rows, : 2 * columns]
    return x.reshape(-1, rows, 2, columns, 2, x.shape[3]).max((2, 4))
