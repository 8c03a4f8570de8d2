"""Convolutions. Most of XLA's own are slow on a CPU, so there they are matmuls or shifted sums."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.ops import hardware
from vit_jax.ops.cpu import winograd
from vit_jax.ops.derivatives import differentiable, with_derivatives_of
from vit_jax.ops.matmul import contract, has_wide_sums, matmul

Pair = tuple[int, int]

_MAX_ROWS = 7  # In one pass of the loop that sums a depthwise kernel's gradient.
# Winograd's transforms cost more than they save with fewer channels or tiles than these.
_WINOGRAD_CHANNELS, _WINOGRAD_TILES = 64, 64


def convolve(
    x: Float[Array, "batch height width inputs"],
    kernel: Float[Array, "kh kw inputs outputs"],
    stride: Pair,
    padding: str | int,
    precision: str,
) -> Float[Array, "batch rows columns outputs"]:
    """Convolves a map. `padding` is "SAME", or the number of zeros on every side."""
    window = (kernel.shape[0], kernel.shape[1])
    if isinstance(padding, str):
        pads = jax.lax.padtype_to_pads(x.shape[1:3], window, stride, padding)
    else:
        pads = [(padding, padding)] * 2
    by_xla = functools.partial(_xla_convolve, stride=stride, pads=pads, precision=precision)
    by_matmul = functools.partial(_matmul_convolve, stride=stride, pads=pads, precision=precision)
    if window == stride:  # Patches that don't overlap need only a reshape, on any device.
        return by_matmul(x, kernel)
    if hardware.platform() != "cpu":
        return by_xla(x, kernel)
    if precision != "float32" or has_wide_sums():  # Only a matmul is quick in other types.
        return by_matmul(x, kernel)
    # In float32 only the gradient of XLA's convolution is slow, so inference can use it.
    return with_derivatives_of(by_matmul, plain=by_xla)(x, kernel)


def _matmul_convolve(
    x: Array, kernel: Array, stride: Pair, pads: Sequence[Pair], precision: str
) -> Array:
    x, window = jnp.pad(x, ((0, 0), *pads, (0, 0))), (kernel.shape[0], kernel.shape[1])
    if window == stride:
        patches = cut_patches(x, window)
    else:
        patches = jnp.concatenate(shifted_maps(x, window, stride), axis=-1)
    return matmul(patches, kernel.reshape(-1, kernel.shape[-1]), precision)


def convolve_padded(
    x: Float[Array, "batch height width inputs"],
    kernel: Float[Array, "window window inputs_of_a_group outputs"],
    stride: int,
    precision: str,
    *,
    is_last: bool = False,
) -> Float[Array, "batch rows columns outputs"]:
    """Convolves with half a window of padding, in groups if the kernel has fewer inputs than `x`.

    Use it for large maps: its gradient saves only the map, where `convolve` saves every patch.
    An accelerator rounds the result to `precision` too, unless this `is_last` in its model.
    """
    margin, strides, grouped = len(kernel) // 2, (stride, stride), kernel.shape[2] < x.shape[-1]
    if hardware.platform() != "cpu":
        return _xla_convolve(x, kernel, strides, [(margin, margin)] * 2, precision, is_last)
    if not margin and not grouped:
        return matmul(x[:, ::stride, ::stride], kernel[0, 0], precision)
    if (margin, stride, grouped) == (1, 1, False):
        return _dense_3x3(x, kernel, precision)
    return jax.checkpoint(_convolve_groups, static_argnums=(2, 3))(x, kernel, stride, precision)


@hardware.replaceable
def depthwise_3x3(
    x: Float[Array, "batch height width channels"],
    kernel: Float[Array, "3 3 1 channels"],
    precision: str,
    bias: Float[Array, " channels"] | None = None,
) -> Float[Array, "batch height width channels"]:
    """Filters each channel on its own, with one pixel of zero padding."""
    bias = jnp.zeros(x.shape[-1]) if bias is None else bias
    if hardware.platform() != "cpu":
        return _xla_convolve(x, kernel, (1, 1), [(1, 1)] * 2, precision) + bias
    return _depthwise(x, kernel, bias, precision)


def _xla_convolve(
    x: Array,
    kernel: Array,
    stride: Pair,
    pads: Sequence[Pair],
    precision: str,
    is_last: bool = False,
) -> Array:
    # The result has the operands' type. Given float32 at the default precision, an accelerator
    # rounds the operands itself, and still uses its matrix units.
    dtype = "float32" if is_last else precision
    return jax.lax.conv_general_dilated(
        x.astype(dtype),
        kernel.astype(dtype),
        stride,
        pads,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
        precision=jax.lax.Precision.HIGHEST if precision == "float32" else None,
    ).astype(jnp.float32)


def cut_patches(x: Array, window: Pair) -> Array:
    """Cuts a map into a grid of flattened patches that do not overlap, dropping any remainder."""
    (batch, height, width, channels), (kh, kw) = x.shape, window
    rows, columns = height // kh, width // kw
    x = x[:, : rows * kh, : columns * kw].reshape(batch, rows, kh, columns, kw * channels)
    return x.swapaxes(2, 3).reshape(batch, rows, columns, kh * kw * channels)


def shifted_maps(x: Array, window: Pair, stride: Pair) -> list[Array]:
    """Returns, for each position in a window, the map of the pixels that it passes over."""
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


def _convolve_groups(x: Array, kernel: Array, stride: int, precision: str) -> Array:
    (window, _, inputs, outputs), margin = kernel.shape, len(kernel) // 2
    if (groups := x.shape[-1] // inputs) == 1:
        return convolve(x, kernel, (stride, stride), margin, precision)
    x = jnp.pad(x, ((0, 0), (margin, margin), (margin, margin), (0, 0)))
    shifts = shifted_maps(x, (window, window), (stride, stride))
    patches = jnp.concatenate([shift.reshape(-1, groups, inputs) for shift in shifts], axis=-1)
    filters = kernel.reshape(-1, groups, outputs // groups)
    y = contract("gni,gio->gno", patches.swapaxes(0, 1), filters.swapaxes(0, 1), precision)
    return y.swapaxes(0, 1).reshape(*shifts[0].shape[:3], outputs)


def _suits_winograd(x: Array, kernel: Array) -> bool:
    wide = min(kernel.shape[2:]) >= _WINOGRAD_CHANNELS
    return wide and winograd.tile_count(x) >= _WINOGRAD_TILES


@functools.partial(jax.jit, static_argnums=2, inline=True)  # Traces once for each shape.
def _dense_3x3_plain(x: Array, kernel: Array, precision: str) -> Array:
    if _suits_winograd(x, kernel):
        return winograd.convolve(x, kernel)
    if precision == "float32":  # XLA's own is quick in this one direction.
        return _xla_convolve(x, kernel, (1, 1), [(1, 1)] * 2, precision)
    return convolve(x, kernel, (1, 1), 1, precision)


def _dense_3x3_tangent(
    saved: tuple[Array, Array], dx: Array, dkernel: Array, precision: str
) -> Array:
    return _dense_3x3_plain(dx, saved[1], precision) + _dense_3x3_plain(
        saved[0], dkernel, precision
    )


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _dense_3x3_backward(saved: tuple[Array, Array], cotangent: Array, precision: str) -> tuple:
    (x, kernel), cotangent = hardware.materialise((saved, cotangent))
    dx = _dense_3x3(cotangent, kernel[::-1, ::-1].swapaxes(2, 3), precision)
    if _suits_winograd(x, kernel):
        return dx, winograd.kernel_gradient(x, cotangent)
    patches = jnp.concatenate(shifted_maps(_pad_by_one(x, "float32"), (3, 3), (1, 1)), axis=-1)
    rows = (array.reshape(-1, array.shape[-1]) for array in (patches, cotangent))
    return dx, contract("ni,no->io", *rows, precision).reshape(kernel.shape)


_dense_3x3 = differentiable(
    lambda x, kernel, precision: (_dense_3x3_plain(x, kernel, precision), (x, kernel)),
    _dense_3x3_tangent,
    _dense_3x3_backward,
    arrays=2,
)


def _pad_by_one(x: Array, precision: str) -> Array:
    return hardware.stored(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), precision)


def _shifted_sum(padded: Array, kernel: Array) -> Array:
    shifts = shifted_maps(padded, (3, 3), (1, 1))
    terms = [shift * tap for shift, tap in zip(shifts, kernel.reshape(9, -1), strict=True)]
    return sum(terms[1:], terms[0])


def _depthwise_forward(
    x: Array, kernel: Array, bias: Array, precision: str
) -> tuple[Array, tuple[Array, Array]]:
    padded = _pad_by_one(x, precision)
    return _shifted_sum(padded, kernel) + bias, (padded, kernel)


def _depthwise_tangent(
    saved: tuple[Array, Array], dx: Array, dkernel: Array, dbias: Array, precision: str
) -> Array:
    padded, kernel = saved
    moved = _shifted_sum(_pad_by_one(dx, precision), kernel)
    return moved + _shifted_sum(padded, dkernel) + dbias


def _depthwise_backward(
    saved: tuple[Array, Array], cotangent: Array, precision: str
) -> tuple[Array, ...]:
    padded, kernel = saved
    cotangent = _pad_by_one(cotangent, precision)
    return (
        _shifted_sum(cotangent, kernel[::-1, ::-1]),
        _depthwise_kernel_gradient(padded, cotangent),
        cotangent.astype(jnp.float32).sum(axis=(0, 1, 2)),
    )


def _depthwise_kernel_gradient(x: Array, cotangent: Array) -> Float[Array, "3 3 1 channels"]:
    """Sums a few rows of the padded maps at a time, since nine reductions would each copy a map."""
    batch, height, width, channels = len(x), x.shape[1] - 2, x.shape[2] - 2, x.shape[3]
    rows = max(n for n in range(1, _MAX_ROWS + 1) if height % n == 0)

    def add_rows(index: Array, sums: list[Array]) -> list[Array]:
        image, top = jnp.divmod(index * rows, height)

        def lines(padded: Array, row: int, column: int, count: int) -> Array:
            start, size = (image, top + row, column, 0), (1, count, width, channels)
            part = jax.lax.dynamic_slice(padded, start, size, allow_negative_indices=False)
            return part[0].astype(jnp.float32)

        for row in range(rows):
            line = lines(cotangent, row + 1, 1, 1)
            sums = [total + lines(x, row, j, 3) * line for j, total in enumerate(sums)]
        return sums

    zeros = [jnp.zeros((3, width, channels))] * 3
    sums = jax.lax.fori_loop(0, batch * height // rows, add_rows, zeros)
    return jnp.stack([total.sum(axis=1, keepdims=True) for total in sums], axis=1)


_depthwise = differentiable(_depthwise_forward, _depthwise_tangent, _depthwise_backward, arrays=3)
