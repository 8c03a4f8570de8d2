"""Layers that hold float32 parameters and leave the arithmetic to `ops`."""

import math
from collections.abc import Callable
from typing import TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float

from vit_jax.models.shapes import Map, Tokens
from vit_jax.ops import convolution, positions
from vit_jax.ops.matmul import affine, matmul
from vit_jax.ops.norm import layer_norm
from vit_jax.ops.positions import Grid

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def parameter(
    module: nn.Module, name: str, init: Callable[..., Array], shape: tuple[int, ...]
) -> Array:
    """`module.param`, without tracing `init` to learn the shape of a parameter that exists."""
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

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch, inputs = x.shape[: -self.input_axes], x.shape[-self.input_axes :]
        flat = (math.prod(inputs), math.prod(self.features))

        def kernel_init(key: Array, shape: tuple[int, ...]) -> Array:
            return self.kernel_init(key, flat).reshape(shape)

        kernel = parameter(self, "kernel", kernel_init, (*inputs, *self.features))
        bias = parameter(self, "bias", self.bias_init, self.features)
        x = x.reshape(-1, flat[0])
        y = affine(x, kernel.reshape(flat), bias.reshape(-1), self.precision)
        if self.has_variable("params", "lora"):
            lora = self.variables["params"]["lora"]
            narrow = lora["scale"] * matmul(x, lora["down"]["kernel"], self.precision)
            y += matmul(narrow, lora["up"]["kernel"], self.precision)
        return y.reshape(*batch, *self.features)


class Conv(nn.Module):
    """A convolution with a bias and `padding` zeros on every side."""

    features: int
    window: tuple[int, int]
    stride: tuple[int, int]
    precision: str
    padding: int = 0
    kernel_init: Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x: Map) -> Map:
        kernel = parameter(
            self, "kernel", self.kernel_init, (*self.window, x.shape[-1], self.features)
        )
        bias = parameter(self, "bias", nn.initializers.zeros, (self.features,))
        return convolution.convolve(x, kernel, self.stride, self.padding, self.precision) + bias


class LayerNorm(nn.Module):
    """Normalises the last axis."""

    eps: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = parameter(self, "scale", nn.initializers.ones, x.shape[-1:])
        bias = parameter(self, "bias", nn.initializers.zeros, x.shape[-1:])
        return layer_norm(x, scale, bias, self.eps)


class DropPath(nn.Module):
    """Stochastic depth (Huang et al., 2016). Unlike `nn.Dropout`, it takes a rate from a scan."""

    rate: float | Array

    def __call__(self, x: Tokens, *, train: bool) -> Tokens:
        if not train or (not isinstance(self.rate, jax.Array) and self.rate == 0):
            return x
        kept = jax.random.bernoulli(self.make_rng("dropout"), 1 - self.rate, (len(x), 1, 1))
        return jnp.where(kept, x / (1 - self.rate), 0)


class PositionEmbedding(nn.Module):
    """Adds a learned table, which is stored for one grid and resized to any other."""

    stored_grid: Grid
    resize_rule: str

    @nn.compact
    def __call__(self, x: Tokens, grid: Grid, *, class_slot: bool) -> Tokens:
        shape = (1, class_slot + math.prod(self.stored_grid), x.shape[-1])
        table = parameter(self, "pos_embedding", nn.initializers.normal(0.02), shape)
        table = positions.resize_table(table, self.stored_grid, grid, self.resize_rule)
        return x + table[:, -x.shape[1] :]  # The class slot is unused if `x` has no class token.


def in_chunks(
    module: ModuleT, layers: Callable[[ModuleT, Array], Array], x: Array, chunks: int
) -> Array:
    """`layers(module, x)` on one part of the batch at a time, recomputed for the gradient."""
    if chunks == 1 or module.is_initializing():
        return layers(module, x)
    loop = nn.scan(
        nn.remat(lambda module, _, part: (None, layers(module, part)), prevent_cse=False),
        variable_broadcast="params",
        split_rngs={"dropout": True},
        check_constancy_invariants=False,
    )
    _, y = loop(module, None, x.reshape(chunks, -1, *x.shape[1:]))
    return y.reshape(len(x), *y.shape[2:])


def prepend(token: Float[Array, "1 1 width"], x: Tokens) -> Float[Array, "batch tokens+1 width"]:
    """Puts one token in front of every sequence."""
    return jnp.concatenate([jnp.broadcast_to(token, (len(x), *token.shape[1:])), x], axis=1)


def to_map(x: Tokens, grid: Grid) -> Map:
    """Lays tokens out on their grid, row by row."""
    return x.reshape(len(x), *grid, x.shape[-1])


def to_tokens(x: Map) -> tuple[Tokens, Grid]:
    """The inverse of `to_map`."""
    batch, height, width, channels = x.shape
    return x.reshape(batch, height * width, channels), (height, width)
