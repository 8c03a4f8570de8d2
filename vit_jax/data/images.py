"""Reads an image in any form that Python has for one: a path, bytes, a Pillow image or an array.

Each function takes a `name` for error messages. An image that is a path is named by that path.
"""

import os
import threading
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vit_jax.config.preprocessing import PixelOptions
from vit_jax.data.decode import decode_image, decode_layers, from_pillow, read_file
from vit_jax.data.pixel_range import Layers, Pixels, to_rgb
from vit_jax.errors import UserError

_pillow_lock = threading.Lock()  # Pillow loads a file lazily, and two threads may share an image.


def pixels_of(
    image: Any, name: str, needed_side: int | None = None, pixel_options: PixelOptions | None = None
) -> Pixels:
    """Returns an image's upright, 8-bit RGB pixels, as `decode_image` does for a file's bytes."""
    if encoded := encoded_of(image, name):
        return decode_image(*encoded, needed_side, pixel_options)
    return to_rgb(
        _load_from_memory(image, name, pixel_options.levels if pixel_options else None),
        name,
        pixel_options,
    )


def layers_of(image: Any, name: str) -> Layers:
    """Returns an image's colours and alpha as stored. An array is uint8 if that loses nothing."""
    if encoded := encoded_of(image, name):
        return decode_layers(*encoded)
    layers = _load_from_memory(image, name, None)
    if not isinstance(image, Image.Image) and np.asarray(image).dtype.kind == "f":
        unrounded = _from_array(image, name)
        if not np.allclose(unrounded.colour * 255.0, layers.colour, rtol=0, atol=0.01):
            return unrounded
    return layers


def encoded_of(image: Any, name: str) -> tuple[bytes, str] | None:
    """Returns an image file's bytes and name, or None for an array or a Pillow image."""
    if isinstance(image, str | os.PathLike):
        path = Path(image).expanduser()
        return read_file(path), str(path)
    return (bytes(image), name) if isinstance(image, bytes | bytearray | memoryview) else None


def _load_from_memory(image: Any, name: str, levels: tuple[float, float] | None) -> Layers:
    """Reads a Pillow image or an array. Without `levels`, values that fit 8 bits become uint8."""
    if isinstance(image, Image.Image):
        with _pillow_lock:
            layers = from_pillow(image, name)
        if levels and image.format and image.mode.startswith("RGB") and layers.colour.max() < 16:
            raise UserError(
                f"{name} is nearly black, as Pillow drops the low bits of colour; give the file."
            )
        fits_8_bits = image.mode == "I" and not levels and _is_within(layers.colour, 255)
        return Layers(layers.colour.astype(np.uint8), layers.alpha) if fits_8_bits else layers

    colour, alpha = layers = _from_array(image, name)
    if colour.dtype == np.uint8:
        return layers
    is_float = colour.dtype.kind == "f"
    if levels:
        if not (is_float and _looks_normalised(colour, levels)):
            return layers
        wanted = f"values from {levels[0]:g} to {levels[1]:g}, or uint8"
    else:
        if _is_within(colour, 1 if is_float else 255):
            return Layers((np.rint(colour * 255.0) if is_float else colour).astype(np.uint8), alpha)
        if not is_float and colour.dtype.itemsize == 2:
            return layers
        wanted = "integers from 0 to 255, 16-bit integers or floats from 0 to 1"
    raise UserError(
        f"The image of {name} has {colour.dtype} values from {colour.min():g} to "
        f"{colour.max():g}; give {wanted}, not normalised: that is done for you."
    )


def _from_array(image: Any, name: str) -> Layers:
    """Copies an array's colours and its alpha, which is any second or fourth channel."""
    array = _channels_last(image, name)
    channels = array.shape[2]
    colour = (array[..., :3] if channels > 2 else array[..., [0, 0, 0]]).copy()
    if channels in (1, 3):
        return Layers(colour)
    opaque = 1 if array.dtype.kind == "f" else 255 if array.max() <= 255 else 65535
    alpha = np.nan_to_num(np.rint(array[..., -1] * (255 / opaque)))
    return Layers(colour, alpha.clip(0, 255).astype(np.uint8))


def _channels_last(image: Any, name: str) -> np.ndarray:
    try:
        given = np.asarray(image)
    except ValueError:  # Lists of several lengths.
        given = np.asarray(None)
    array = given[..., None] if given.ndim == 2 else given
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)  # Torch has the channels first.
    if array.ndim != 3 or array.shape[2] > 4 or not array.size or array.dtype.kind not in "buif":
        raise UserError(
            f"The image of {name} must be a path, bytes, a Pillow image or an array of shape "
            f"(height, width, 3), and is a {type(image).__name__} of shape {given.shape}."
        )
    return array * np.uint8(255) if array.dtype.kind == "b" else array


def _is_within(values: np.ndarray, highest: int) -> bool:
    return bool(0 <= values.min() <= values.max() <= highest)


def _looks_normalised(values: np.ndarray, levels: tuple[float, float]) -> bool:
    """Returns whether floats are as small as normalised ones, though the levels are far wider."""
    return bool(levels[1] - levels[0] > 32 and -3 < values.min() < values.max() < 3)
