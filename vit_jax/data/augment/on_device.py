"""The part of preprocessing that runs on the device."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt8

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.ops.pixels import in_boxes
from vit_jax.ops.resize import crop_and_resize, resize

_LUMA = (19595, 38470, 7471)  # ITU-R 601 in 16 bits, as in Pillow. float32 holds the sums exactly.


def to_model_input(
    images: UInt8[Array, "batch height width 3"],
    boxes: Float[Array, "batch 4"] | None,
    preprocessing: Preprocessing,
) -> Float[Array, "batch rows columns channels"]:
    """Enlarges each image's box, if the host left that undone, and normalises the pixels."""
    return normalise(enlarge(images, boxes, preprocessing), preprocessing)


def on_canvas(
    images: UInt8[Array, "batch height width 3"],
    sizes: Int[Array, "batch 2"],
    preprocessing: Preprocessing,
) -> Float[Array, "batch height width channels"]:
    """Normalises padded images. The padding is zero afterwards, as in the authors' code."""
    corners = jnp.pad(sizes[:, ::-1], ((0, 0), (2, 0)))
    inside = in_boxes(corners, images.shape[1:3])
    return jnp.where(inside, normalise(images.astype(jnp.float32), preprocessing), 0)


def enlarge(
    images: UInt8[Array, "batch height width 3"],
    boxes: Float[Array, "batch 4"] | None,
    preprocessing: Preprocessing,
) -> Float[Array, "batch rows columns 3"]:
    """Returns each image's box at the model's size, as floats with whole values from 0 to 255."""
    if boxes is None:
        return images.astype(jnp.float32)
    return crop_and_resize(images, boxes, preprocessing.size, preprocessing.filter)


def convert_preprocessing(images: Array, given: Preprocessing, wanted: Preprocessing) -> Array:
    """Converts RGB images that are prepared for one model to the size and scale of another."""
    if (given.size, given.mean, given.std) == (wanted.size, wanted.mean, wanted.std):
        return images
    levels = 255 * (images * jnp.asarray(given.std) + jnp.asarray(given.mean))
    return normalise(resize(levels, wanted.size, wanted.filter), wanted)


def normalise(levels: Float[Array, "*pixels 3"], preprocessing: Preprocessing) -> Array:
    """Normalises pixel values from 0 to 255 for the model. A one-channel model gets their luma."""
    preprocessing.require_rgb_or_grey()
    if preprocessing.channels == 1:
        sums = (levels * jnp.asarray(_LUMA, jnp.float32)).sum(axis=-1, keepdims=True)
        levels = jnp.floor((sums + 2**15) / 2**16)
    return (levels / 255 - jnp.asarray(preprocessing.mean)) / jnp.asarray(preprocessing.std)
