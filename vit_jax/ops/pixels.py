"""Pillow's image operations, on the device. Images are floats that hold whole values, 0 to 255."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

Image = Float[Array, "height width 3"]


def autocontrast(image: Image) -> Image:
    """Stretches each channel to the full range."""
    low, high = image.min((0, 1)), image.max((0, 1))
    return jnp.where(high > low, _truncate((image - low) * 255 / (high - low)), image)


def equalize(image: Image) -> Image:
    """Flattens each channel's histogram."""
    levels, channels = image.astype(jnp.int32), jnp.arange(3)
    counts = jnp.zeros((256, 3), jnp.int32).at[levels, channels].add(1)
    step = (counts.sum(0) - counts[levels.max((0, 1)), channels]) // 255
    table = (counts.cumsum(0) - counts + step // 2) // jnp.maximum(step, 1)
    return jnp.where(step > 0, jnp.minimum(table, 255)[levels, channels], image)


def posterize(image: Image, bits: ArrayLike) -> Image:
    """Keeps the highest `bits` bits of each value."""
    dropped = 8 - jnp.asarray(bits, jnp.int32)
    return (image.astype(jnp.int32) >> dropped << dropped).astype(jnp.float32)


def solarize(image: Image, threshold: ArrayLike) -> Image:
    """Inverts the values at or above the threshold."""
    return jnp.where(image < threshold, image, 255 - image)


def solarize_add(image: Image, amount: ArrayLike) -> Image:
    """Adds `amount` to the values under 128."""
    return jnp.where(image < 128, jnp.minimum(image + amount, 255), image)


def color(image: Image, factor: ArrayLike) -> Image:
    """Scales the saturation: a factor of 0 gives a grey image, and 1 changes nothing."""
    return _blend(_grey(image), image, factor)


def contrast(image: Image, factor: ArrayLike) -> Image:
    """Scales the contrast: a factor of 0 gives the image's mean grey, and 1 changes nothing."""
    return _blend(jnp.floor(_grey(image).mean() + 0.5), image, factor)


def brightness(image: Image, factor: ArrayLike) -> Image:
    """Scales the brightness: a factor of 0 gives black, and 1 changes nothing."""
    return _truncate(image * factor)


def sharpness(image: Image, factor: ArrayLike) -> Image:
    """Scales the sharpness: a factor of 0 smooths all but the border, and 1 changes nothing."""
    rows = image[:-2] + image[1:-1] + image[2:]
    sums = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] + 4 * image[1:-1, 1:-1]
    return _blend(image.at[1:-1, 1:-1].set(jnp.floor(sums / 13 + 0.5)), image, factor)


def warp(image: Image, matrix: Float[Array, "2 3"], fill: ArrayLike, *, bicubic: bool) -> Image:
    """Applies an affine warp, sampling the nearest pixel or else `bicubic`ally.

    `matrix` maps an output's (x, y, 1) to its place in the input. Places outside get `fill`.
    """
    height, width = image.shape[:2]
    rows, columns = jnp.indices((height, width)) + 0.5
    x, y = (a * columns + b * rows + c for a, b, c in matrix)
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)

    def at(y: Array, x: Array) -> Image:
        return image[jnp.clip(y, 0, height - 1).astype(int), jnp.clip(x, 0, width - 1).astype(int)]

    if not bicubic:
        return jnp.where(inside[..., None], at(y, x), fill)
    (top, down), (left, across) = jnp.divmod(y - 0.5, 1), jnp.divmod(x - 0.5, 1)
    lines = [_cubic([at(top + i, left + j) for j in range(-1, 3)], across) for i in range(-1, 3)]
    return jnp.where(inside[..., None], _truncate(_cubic(lines, down)), fill)


def in_boxes(boxes: Float[Array, "*batch 4"], size: tuple[int, ...]) -> Array:
    """Returns a (*batch, height, width, 1) mask of the pixels inside each box (x1, y1, x2, y2)."""
    y, x = jnp.indices((*size, 1))[:2]
    x1, y1, x2, y2 = jnp.moveaxis(boxes, -1, 0)[..., None, None, None]
    return (x >= x1) & (x < x2) & (y >= y1) & (y < y2)


def _cubic(points: list[Image], offset: Array) -> Image:
    """Interpolates between the middle two of four points, by Keys' cubic with a = -1."""
    (a, b, c, d), t = points, offset[..., None]
    return b + t * (c - a + t * (2 * (a - b) + c - d + t * (b - a + d - c)))


def _grey(image: Image) -> Float[Array, "height width 1"]:
    weighted = image.astype(jnp.int32) * jnp.array([19595, 38470, 7471])  # ITU-R 601, in 16 bits.
    return ((weighted.sum(-1, keepdims=True) + 2**15) >> 16).astype(jnp.float32)


def _blend(base: Array, image: Image, factor: ArrayLike) -> Image:
    return _truncate(base + factor * (image - base))


def _truncate(x: Array) -> Array:
    return jnp.clip(jnp.floor(x + 1e-3), 0, 255)  # A whole level may be a rounding error short.
