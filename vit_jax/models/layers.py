"""Layers that hold float32 parameters and leave the arithmetic to `ops`."""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float

from vit_jax.models.params.tree import STATISTICS
from vit_jax.models.shapes import Map, Tokens
from vit_jax.ops import convolution, devices, positions
from vit_jax.ops.matmul import affine, matmul
from vit_jax.ops.norm import layer_norm
from vit_jax.ops.positions import Grid

HE_NORMAL = nn.initializers.variance_scaling(2.0, "fan_out", "normal")


def identity(x: Array) -> Array:
    """Returns `x`. It stands in for an optional layer that is off."""
    return x


def parameter(
    module: nn.Module, name: str, init: Callable[..., Array], shape: tuple[int, ...]
) -> Array:
    """Returns `module.param(...)`, but skips flax's slow check of `init` if the shape is right."""
    stored: Array = module.get_variable("params", name)
    return stored if getattr(stored, "shape", None) == shape else module.param(name, init, shape)


class Dense(nn.Module):
    """An affine map from the last `input_axes` axes to axes of shape `features`.

    If its parameters include a `lora` adapter, that low-rank map is added (Hu et al., 2021).
    """

    features: tuple[int, ...]
    precision: str
    kernel_init: Initializer = nn.initializers.lecun_normal()
    bias_init: Initializer = nn.initializers.zeros
    input_axes: int = 1
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, inputs = x.shape[: -self.input_axes], x.shape[-self.input_axes :]
        flat = (math.prod(inputs), math.prod(self.features))

        def kernel_init(key: Array, shape: tuple[int, ...]) -> Array:
            return self.kernel_init(key, flat).reshape(shape)

        kernel = parameter(self, "kernel", kernel_init, (*inputs, *self.features))
        x = x.reshape(*batch, flat[0])
        if self.use_bias:
            bias = parameter(self, "bias", self.bias_init, self.features)
            y = affine(x, kernel.reshape(flat), bias.reshape(-1), self.precision)
        else:
            y = matmul(x, kernel.reshape(flat), self.precision)
        if self.has_variable("params", "lora"):
            lora = self.variables["params"]["lora"]
            narrow = lora["scale"] * matmul(x, lora["down"]["kernel"], self.precision)
            y += matmul(narrow, lora["up"]["kernel"], self.precision)
        return y.reshape(*batch, *self.features)


class Conv(nn.Module):
    """A convolution with `padding` zeros on every side. It is the models' patch embedding."""

    features: int
    window: tuple[int, int]
    stride: tuple[int, int]
    precision: str
    padding: int = 0
    kernel_init: Initializer = nn.initializers.lecun_normal()
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Map) -> Map:
        kernel = parameter(
            self, "kernel", self.kernel_init, (*self.window, x.shape[-1], self.features)
        )
        y = convolution.convolve(x, kernel, self.stride, self.padding, self.precision)
        if not self.use_bias:
            return y
        return y + parameter(self, "bias", nn.initializers.zeros, (self.features,))


class PaddedConv(nn.Module):
    """A square convolution for large maps, padded by half of its window.

    It has no bias if `bias_init` is None. A `scale` multiplies each output channel's filter.
    A layer that gives logits or box offsets `is_last`, so that its result is never rounded.
    """

    features: int
    window: int
    precision: str
    stride: int = 1
    groups: int = 1
    kernel_init: Initializer = HE_NORMAL
    bias_init: Initializer | None = nn.initializers.zeros
    is_last: bool = False

    @nn.compact
    def __call__(self, x: Map, scale: Float[Array, " features"] | None = None) -> Map:
        shape = (self.window, self.window, x.shape[-1] // self.groups, self.features)
        kernel = parameter(self, "kernel", self.kernel_init, shape)
        kernel = kernel if scale is None else kernel * scale
        y = convolution.convolve_padded(
            x, kernel, self.stride, self.precision, is_last=self.is_last
        )
        return y + parameter(self, "bias", self.bias_init, shape[-1:]) if self.bias_init else y


class Upsample(nn.Module):
    """A 2x2 transposed convolution with a stride of 2: each pixel becomes four."""

    features: int
    precision: str

    @nn.compact
    def __call__(self, x: Map) -> Map:
        batch, rows, columns, inputs = x.shape
        kernel = parameter(self, "kernel", HE_NORMAL, (2, 2, inputs, self.features))
        y = matmul(x, kernel.transpose(2, 0, 1, 3).reshape(inputs, -1), self.precision)
        y = y.reshape(batch, rows, columns, 2, -1).swapaxes(2, 3)
        bias = parameter(self, "bias", nn.initializers.zeros, (self.features,))
        return y.reshape(batch, 2 * rows, 2 * columns, -1) + bias


class BatchNorm(nn.Module):
    """Normalises by the batch's statistics on all devices if `from_batch`, or by the running ones.

    As in torch, and unlike in `nn.BatchNorm`, the running variance is the unbiased one.
    """

    from_batch: bool
    scale_init: Initializer = nn.initializers.ones
    eps: float = 1e-5
    update_rate: float = 0.1

    @nn.compact
    def __call__(self, x: Map) -> Map:
        shape = x.shape[-1:]
        running_mean = self.variable(STATISTICS, "mean", jnp.zeros, shape)
        running_variance = self.variable(STATISTICS, "var", jnp.ones, shape)
        mean, variance = running_mean.value, running_variance.value
        if self.from_batch and not self.is_initializing():
            count = math.prod(x.shape[:-1]) * devices.count()
            mean = devices.total(x.sum(axis=(0, 1, 2))) / count
            variance = devices.total(jnp.square(x - mean).sum(axis=(0, 1, 2))) / count
            unbiased = variance * (count / max(count - 1, 1))
            running_mean.value += self.update_rate * (mean - running_mean.value)
            running_variance.value += self.update_rate * (unbiased - running_variance.value)
        scale = parameter(self, "scale", self.scale_init, shape)
        bias = parameter(self, "bias", nn.initializers.zeros, shape)
        return (x - mean) * (scale * jax.lax.rsqrt(variance + self.eps)) + bias

    @nn.nowrap
    def after_conv(self, conv: PaddedConv, x: Map, *, train: bool) -> Map:
        """Returns `self(conv(x))`, for a `conv` with no bias.

        Training with frozen statistics folds them into the kernel, which saves storing a map.
        """
        if self.from_batch or not train or self.is_initializing():
            return self(conv(x))
        params, stored = self.variables["params"], self.variables[STATISTICS]
        scale = params["scale"] * jax.lax.rsqrt(stored["var"] + self.eps)
        return conv(x, scale) + (params["bias"] - stored["mean"] * scale)


class LayerNorm(nn.Module):
    """Normalises the last axis, and applies a learned scale and bias (Ba et al., 2016)."""

    eps: float
    precision: str = "float32"  # Of what a GPU keeps for the gradient.

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = parameter(self, "scale", nn.initializers.ones, x.shape[-1:])
        bias = parameter(self, "bias", nn.initializers.zeros, x.shape[-1:])
        return layer_norm(x, scale, bias, self.eps, self.precision)


class RmsNorm(nn.Module):
    """Divides the last axis by its root mean square (Zhang and Sennrich, 2019)."""

    eps: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = parameter(self, "scale", nn.initializers.ones, x.shape[-1:])
        return x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + self.eps) * scale


class LayerScale(nn.Module):
    """A learned factor for each channel of a residual branch (Touvron et al., 2021)."""

    initial: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return x * parameter(self, "gamma", nn.initializers.constant(self.initial), x.shape[-1:])


class DropPath(nn.Module):
    """Stochastic depth (Huang et al., 2016), which zeroes whole examples. `rate` may be traced."""

    rate: float | Array

    def __call__(self, x: Array, *, train: bool) -> Array:
        if not train or (not isinstance(self.rate, jax.Array) and self.rate == 0):
            return x
        shape = (len(x), *[1] * (x.ndim - 1))
        kept = jax.random.bernoulli(self.make_rng("dropout"), 1 - self.rate, shape)
        return jnp.where(kept, x / (1 - self.rate), 0)


class PositionEmbedding(nn.Module):
    """Adds a learned table, which is stored for one grid and resized to any other.

    `class_slot` is the number of the table's rows in front of the grid's, such as 1 for a class
    token. The table is aligned with the end of the sequence, so tokens with no row get nothing.
    """

    stored_grid: Grid
    resize_rule: str

    @nn.compact
    def __call__(self, x: Tokens, grid: Grid, *, class_slot: int) -> Tokens:
        shape = (1, class_slot + math.prod(self.stored_grid), x.shape[-1])
        table = parameter(self, "pos_embedding", nn.initializers.normal(0.02), shape)
        table = positions.resize_table(table, self.stored_grid, grid, self.resize_rule)
        if (lacking := x.shape[1] - table.shape[1]) > 0:
            table = jnp.pad(table, ((0, 0), (lacking, 0), (0, 0)))
        return x + table[:, -x.shape[1] :]  # The class slot is unused if `x` has no class token.


def prepend(token: Float[Array, "1 new width"], x: Tokens) -> Float[Array, "batch more width"]:
    """Puts the same tokens in front of every sequence."""
    return jnp.concatenate([jnp.broadcast_to(token, (x.shape[0], *token.shape[1:])), x], axis=1)


def to_map(x: Tokens, grid: Grid) -> Map:
    """Lays tokens out on their grid, row by row."""
    return x.reshape(x.shape[0], *grid, x.shape[-1])


def to_tokens(x: Map) -> tuple[Tokens, Grid]:
    """Flattens a map into tokens, row by row, and returns them with the map's grid."""
    batch, height, width, channels = x.shape
    return x.reshape(batch, height * width, channels), (height, width)
