"""An image in any form that Python has for one: a path, bytes, a Pillow image or an array."""

import os
import threading
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vit_jax.config.preprocessing import Tones
from vit_jax.data.decode import Pixels, decode_image, decode_layers, pillow_layers, read_file
from vit_jax.data.pixel_range import Layers, rendered
from vit_jax.errors import UserError

_loading = threading.Lock()  # Pillow reads a file when it must, and two threads may have one image.


def pixels_of(
    image: Any, name: str, needed_side: int | None = None, tones: Tones | None = None
) -> Pixels:
    """`decode_image`, of any form. `name` is for messages, unless the image is a path."""
    if encoded := encoded_of(image, name):
        return decode_image(*encoded, needed_side, tones)
    return rendered(_layers_in_memory(image, name, tones.levels if tones else None), name, tones)


def layers_of(image: Any, name: str) -> Layers:
    """`decode_layers`, of any form. An array has 8 bits if that loses nothing."""
    if encoded := encoded_of(image, name):
        return decode_layers(*encoded)
    layers = _layers_in_memory(image, name, None)
    if not isinstance(image, Image.Image) and np.asarray(image).dtype.kind == "f":
        stored = _split(_channels_last(image, name))
        if not np.allclose(stored.colour * 255.0, layers.colour, 0, 0.01):
            return stored
    return layers


def encoded_of(image: Any, name: str) -> tuple[bytes, str] | None:
    """The bytes of an image that is a file or its contents, and its name."""
    if isinstance(image, str | os.PathLike):
        return read_file(path := Path(image).expanduser()), str(path)
    return (bytes(image), name) if isinstance(image, bytes | bytearray | memoryview) else None


def _layers_in_memory(image: Any, name: str, levels: tuple[float, float] | None) -> Layers:
    """As its file would be read. Without `levels`, values that fit 8 bits are taken as those."""
    if isinstance(image, Image.Image):
        with _loading:
            layers = pillow_layers(image, name)
        if levels and image.format and image.mode.startswith("RGB") and layers.colour.max() < 16:
            raise UserError(
                f"{name} is nearly black, as Pillow drops the low bits of colour; give the file."
            )
        is_eight_bits = image.mode == "I" and not levels and _is_within(layers.colour, 255)
        return layers._replace(colour=layers.colour.astype(np.uint8)) if is_eight_bits else layers
    colour, alpha = layers = _split(_channels_last(image, name))
    if colour.dtype == np.uint8:
        return layers
    is_float = colour.dtype.kind == "f"
    if levels and not (is_float and _looks_scaled(colour, levels)):
        return layers
    if not levels and _is_within(colour, 1 if is_float else 255):
        return Layers((np.rint(colour * 255.0) if is_float else colour).astype(np.uint8), alpha)
    if not is_float and colour.dtype.itemsize == 2:
        return layers
    wanted = (
        f"values from {levels[0]:g} to {levels[1]:g}, or uint8"
        if levels
        else "integers from 0 to 255, 16-bit integers or floats from 0 to 1"
    )
    raise UserError(
        f"The image of {name} has {colour.dtype} values from {colour.min():g} to "
        f"{colour.max():g}; give {wanted}, not normalised: that is done for you."
    )


def _channels_last(image: Any, name: str) -> np.ndarray:
    try:
        x = np.asarray(image)
    except ValueError:  # Lists of several lengths.
        x = np.asarray(None)
    shape, x = x.shape, x[..., None] if x.ndim == 2 else x
    if x.ndim == 3 and x.shape[0] in (1, 3, 4) and x.shape[2] not in (1, 3, 4):
        x = x.transpose(1, 2, 0)  # As torch has it.
    if x.ndim != 3 or x.shape[2] > 4 or not x.size or x.dtype.kind not in "buif":
        raise UserError(
            f"The image of {name} must be a path, bytes, a Pillow image or an array of shape "
            f"(height, width, 3), and is a {type(image).__name__} of shape {shape}."
        )
    return x * np.uint8(255) if x.dtype.kind == "b" else x


def _split(x: np.ndarray) -> Layers:
    """A second or a fourth channel is alpha."""
    colour = np.ascontiguousarray(x[..., :3] if x.shape[2] > 2 else x[..., [0, 0, 0]])
    if x.shape[2] % 2:
        return Layers(colour.copy() if np.may_share_memory(colour, x) else colour)
    opaque = 1 if x.dtype.kind == "f" else 255 if x.max() <= 255 else 65535
    alpha = np.nan_to_num(np.rint(x[..., -1] * (255 / opaque)))
    return Layers(colour, alpha.clip(0, 255).astype(np.uint8))


def _is_within(values: np.ndarray, most: int) -> bool:
    return bool(0 <= values.min() <= values.max() <= most)


def _looks_scaled(values: np.ndarray, levels: tuple[float, float]) -> bool:
    """Whether floats are of the size of normalised ones, and the weights' own are much larger."""
    return bool(levels[1] - levels[0] > 32 and -3 < values.min() < values.max() < 3)
