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
    if boxes is not None:
        images = crop_and_resize(images, boxes, preprocessing.size, preprocessing.filter)
    mean, std = jnp.asarray(preprocessing.mean), jnp.asarray(preprocessing.std)
    return (images.astype(jnp.float32) / 255 - mean) / std
