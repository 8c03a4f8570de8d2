"""Convolutions. XLA's own are slow on CPU, so there they become matmuls and shifted sums."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.ops import hardware
from vit_jax.ops.matmul import matmul

Pair = tuple[int, int]


def convolve(
    x: Float[Array, "batch height width inputs"],
    kernel: Float[Array, "kh kw inputs outputs"],
    stride: Pair,
    padding: str | int,
    precision: str,
) -> Float[Array, "batch rows columns outputs"]:
    """A dense convolution. `padding` is "SAME", or the number of zeros on every side."""
    window = (kernel.shape[0], kernel.shape[1])
    if isinstance(padding, str):
        pads = jax.lax.padtype_to_pads(x.shape[1:3], window, stride, padding)
    else:
        pads = [(padding, padding)] * 2
    tiles = window == stride
    if not tiles and hardware.platform() != "cpu":
        return _native(x, kernel, stride, pads, precision)
    x = jnp.pad(x, ((0, 0), *pads, (0, 0)))
    patches = _tiles(x, window) if tiles else jnp.concatenate(_shifts(x, window, stride), axis=-1)
    return matmul(patches, kernel.reshape(-1, kernel.shape[-1]), precision)


def depthwise_3x3(
    x: Float[Array, "batch height width channels"],
    kernel: Float[Array, "3 3 1 channels"],
    precision: str,
) -> Float[Array, "batch height width channels"]:
    """Filters each channel on its own, with one pixel of zero padding."""
    if hardware.platform() != "cpu":
        return _native(x, kernel, (1, 1), [(1, 1)] * 2, precision)
    return _shifted_sum(x, kernel)


def _native(x: Array, kernel: Array, stride: Pair, pads: Sequence[Pair], precision: str) -> Array:
    return jax.lax.conv_general_dilated(
        x.astype(precision),
        kernel.astype(precision),
        stride,
        pads,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
        precision=jax.lax.Precision.HIGHEST if precision == "float32" else None,
    ).astype(jnp.float32)


def _tiles(x: Array, window: Pair) -> Array:
    """Cuts a map into flattened patches that do not overlap, dropping any remainder."""
    (batch, height, width, channels), (kh, kw) = x.shape, window
    rows, columns = height // kh, width // kw
    x = x[:, : rows * kh, : columns * kw].reshape(batch, rows, kh, columns, kw * channels)
    return x.swapaxes(2, 3).reshape(batch, rows, columns, kh * kw * channels)


def _shifts(x: Array, window: Pair, stride: Pair) -> list[Array]:
    """For each tap of the kernel, in row order, the pixels that it multiplies."""
    (batch, height, width, channels), (kh, kw) = x.shape, window
    return [
        jax.lax.slice(
            x,
            (0, i, j, 0),
            (batch, height - kh + i + 1, width - kw + j + 1, channels),
            (1, *stride, 1),
        )
        for i in range(kh)
        for j in range(kw)
    ]


def _pad_by_one(x: Array) -> Array:
    return jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))


@jax.custom_vjp
def _shifted_sum(x: Array, kernel: Array) -> Array:
    shifts = _shifts(_pad_by_one(x), (3, 3), (1, 1))
    terms = [shift * tap for shift, tap in zip(shifts, kernel.reshape(9, -1), strict=True)]
    return sum(terms[1:], terms[0])


def _shifted_sum_forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return _shifted_sum(x, kernel), (x, kernel)


def _shifted_sum_backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, kernel = saved
    return _shifted_sum(cotangent, kernel[::-1, ::-1]), _kernel_gradient(x, cotangent)


def _kernel_gradient(x: Array, cotangent: Array) -> Float[Array, "3 3 1 channels"]:
    """Adds up one row at a time. Nine whole reductions would each copy the map."""
    batch, height, width, channels = x.shape
    padded = _pad_by_one(x)

    def add_row(index: Array, sums: list[Array]) -> list[Array]:
        image, row = jnp.divmod(index, height)
        rows = jax.lax.dynamic_slice(padded, (image, row, 0, 0), (1, 3, width + 2, channels))
        line = jax.lax.dynamic_slice(cotangent, (image, row, 0, 0), (1, 1, width, channels))
        return [total + rows[0, :, j : j + width] * line[0] for j, total in enumerate(sums)]

    sums = jax.lax.fori_loop(0, batch * height, add_row, [jnp.zeros((3, width, channels))] * 3)
    return jnp.stack([total.sum(axis=1, keepdims=True) for total in sums], axis=1)


_shifted_sum.defvjp(_shifted_sum_forward, _shifted_sum_backward)
