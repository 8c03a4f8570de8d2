"""The part of preprocessing that runs on the device."""

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.ops.resize import crop_and_resize


def to_model_input(
    images: UInt8[Array, "batch height width 3"],
    boxes: Float[Array, "batch 4"] | None,
    preprocessing: Preprocessing,
) -> Float[Array, "batch rows columns 3"]:
    """Enlarges each image's box, if the host left that undone, and normalises the pixels."""
    return normalise(enlarge(images, boxes, preprocessing), preprocessing)


def enlarge(
    images: UInt8[Array, "batch height width 3"],
    boxes: Float[Array, "batch 4"] | None,
    preprocessing: Preprocessing,
) -> Float[Array, "batch rows columns 3"]:
    """Whole grey levels from 0 to 255, at the model's size."""
    if boxes is None:
        return images.astype(jnp.float32)
    return crop_and_resize(images, boxes, preprocessing.size, preprocessing.filter)


def normalise(levels: Float[Array, "*pixels 3"], preprocessing: Preprocessing) -> Array:
    """From grey levels to what the model reads."""
    return (levels / 255 - jnp.asarray(preprocessing.mean)) / jnp.asarray(preprocessing.std)
