"""Resizes maps and images, by the exact rule of each library that published weights rely on.

Every rule is separable, so each is a matrix that is applied to the rows and then the columns.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from vit_jax.ops.matmul import contract


def resize(
    x: Float[Array, "batch height width channels"], size: tuple[int, int], rule: str
) -> Float[Array, "batch rows columns channels"]:
    """Resizes maps by one of these rules.

    - `bilinear_corners`: the corner samples stay in place (scipy's `zoom`).
    - `bilinear_aliased`, `bicubic_aliased`: no antialiasing (torch's `interpolate`).
    - `bilinear`, `bicubic`: antialiased (Pillow).
    - `crop`: the middle, so that neighbours stay neighbours. It enlarges as `bicubic_aliased`.
    - `area`: the mean over the covered area (TensorFlow).
    - `adaptive_mean`: the mean of every pixel touched (torch's `adaptive_avg_pool2d`).
    """
    if x.shape[1:3] == size:
        return x
    rows, columns = (
        _resize_matrix(length, target, 0, length, rule)
        for length, target in zip(x.shape[1:3], size, strict=True)
    )
    x = contract("ih,bhwc->biwc", rows, x, "float32")
    return contract("jw,biwc->bijc", columns, x, "float32")


def crop_and_resize(
    images: UInt8[Array, "batch height width 3"],
    boxes: Float[Array, "batch 4"],
    size: tuple[int, int],
    rule: str,
) -> Float[Array, "batch rows columns 3"]:
    """Resizes each image's box (x1, y1, x2, y2), rounding to grey levels as Pillow does."""

    def matrices(axis: int, start: Array, stop: Array) -> Array:
        matrix = functools.partial(_resize_matrix, images.shape[1 + axis], size[axis], rule=rule)
        return jax.vmap(matrix)(start, stop)

    def to_levels(x: Array) -> Array:
        return jnp.clip(jnp.floor(x + 0.5), 0, 255)

    x1, y1, x2, y2 = boxes.T
    x = to_levels(contract("bjw,bhwc->bhjc", matrices(1, x1, x2), images, "float32"))
    return to_levels(contract("bih,bhjc->bijc", matrices(0, y1, y2), x, "float32"))


def _resize_matrix(
    length: int, target: int, start: Array | int, stop: Array | int, rule: str
) -> Float[Array, "target length"]:
    """Returns the weights that resample an axis, from `start` to `stop`, to `target` samples."""
    sample, pixel = jnp.arange(target)[:, None], jnp.arange(length)
    step = (stop - start) / target
    centre = start + (sample + 0.5) * step - 0.5
    match rule:
        case "bilinear_corners":
            weights = _triangle(sample * (length - 1) / max(target - 1, 1) - pixel)
        case "bilinear_aliased":
            weights = _triangle(centre - pixel)
        case "bicubic_aliased":
            taps = jnp.arange(-2, length + 2)  # Those past the edge repeat the edge pixel.
            nearest = jnp.clip(taps, 0, length - 1)[:, None] == pixel
            weights = contract("ot,tp->op", _cubic(centre - taps, -0.75), nearest, "float32")
        case "bilinear":
            weights = _triangle((centre - pixel) / jnp.maximum(step, 1))
        case "bicubic":
            weights = _cubic((centre - pixel) / jnp.maximum(step, 1), -0.5)
        case "crop" if target <= length:
            weights = 1.0 * (sample + (length - target) // 2 == pixel)
        case "crop":
            return _resize_matrix(length, target, start, stop, "bicubic_aliased")
        case "area":
            left = start + sample * step
            weights = jnp.maximum(jnp.minimum(left + step, pixel + 1) - jnp.maximum(left, pixel), 0)
        case "adaptive_mean":
            after_start = (pixel + 1) * target > sample * length
            weights = 1.0 * (after_start & (pixel * target < (sample + 1) * length))
        case _:
            raise ValueError(f"There is no resizing rule {rule!r}.")
    return weights / weights.sum(axis=1, keepdims=True)


def _triangle(offset: Array) -> Array:
    return jnp.maximum(1 - abs(offset), 0)


def _cubic(offset: Array, a: float) -> Array:
    """Evaluates Keys' cubic kernel, which has the slope `a` at distance one."""
    t = abs(offset)
    near = ((a + 2) * t - (a + 3)) * t**2 + 1
    far = a * (t - 1) * (t - 2) ** 2
    return jnp.where(t < 1, near, jnp.where(t < 2, far, 0))
