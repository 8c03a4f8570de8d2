"""The ResNet in front of a hybrid ViT, with GroupNorm and standardised convolutions."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from vit_jax.models.shapes import Map
from vit_jax.ops.convolution import convolve

# `numerics` says whose epsilons to use. timm's port differs here and in `StandardisedConv`.
GROUP_NORM_EPS = {"google": 1e-6, "timm": 1e-5}


def _group_norm(numerics: str, **fields: Any) -> nn.Module:
    return nn.GroupNorm(num_groups=32, epsilon=GROUP_NORM_EPS[numerics], **fields)


class StandardisedConv(nn.Module):
    """A convolution whose filters are each brought to zero mean and unit deviation first."""

    features: int
    window: int
    stride: int
    precision: str
    numerics: str

    @nn.compact
    def __call__(self, x: Map) -> Map:
        shape = (self.window, self.window, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        centred = kernel - kernel.mean((0, 1, 2))
        if self.numerics == "timm":
            kernel = centred / jnp.sqrt(kernel.var((0, 1, 2)) + 1e-8)
        else:
            kernel = centred / (kernel.std((0, 1, 2)) + 1e-5)
        return convolve(x, kernel, (self.stride, self.stride), "SAME", self.precision)


class Bottleneck(nn.Module):
    """A residual unit of 1x1, 3x3 and 1x1 convolutions, with `4 * width` outputs."""

    width: int
    stride: int
    precision: str
    numerics: str

    @nn.compact
    def __call__(self, x: Map) -> Map:
        conv = functools.partial(StandardisedConv, precision=self.precision, numerics=self.numerics)
        norm = functools.partial(_group_norm, self.numerics)
        outputs = 4 * self.width
        y = nn.relu(norm(name="gn1")(conv(self.width, 1, 1, name="conv1")(x)))
        y = nn.relu(norm(name="gn2")(conv(self.width, 3, self.stride, name="conv2")(y)))
        y = conv(outputs, 1, 1, name="conv3")(y)
        y = norm(name="gn3", scale_init=nn.initializers.zeros)(y)
        if x.shape[-1] != outputs or self.stride != 1:
            x = norm(name="gn_proj")(conv(outputs, 1, self.stride, name="conv_proj")(x))
        return nn.relu(x + y)


class ResNetStage(nn.Module):
    """A run of bottleneck units. Only the first applies the stride."""

    num_units: int
    width: int
    stride: int
    precision: str
    numerics: str

    @nn.compact
    def __call__(self, x: Map) -> Map:
        for unit in range(1, self.num_units + 1):
            stride = self.stride if unit == 1 else 1
            x = Bottleneck(self.width, stride, self.precision, self.numerics, name=f"unit{unit}")(x)
        return x


def resnet(
    x: Map, layers: tuple[int, ...], width_factor: float, precision: str, numerics: str
) -> Map:
    """Runs the stem, and a stage for each count in `layers`, as children of the calling module."""
    width = int(64 * width_factor)
    x = StandardisedConv(width, 7, 2, precision, numerics, name="conv_root")(x)
    x = nn.relu(_group_norm(numerics, name="gn_root")(x))
    x = nn.max_pool(x, window_shape=(3, 3), strides=(2, 2), padding="SAME")
    for index, num_units in enumerate(layers):
        stride, name = 2 if index else 1, f"block{index + 1}"
        x = ResNetStage(num_units, width * 2**index, stride, precision, numerics, name=name)(x)
    return x


def resnet_stride(layers: tuple[int, ...] | None) -> int:
    """Returns the factor by which the ResNet shrinks an image, or 1 if `layers` is None."""
    return 1 if layers is None else 4 * 2 ** max(len(layers) - 1, 0)
