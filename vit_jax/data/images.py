"""An image in any form that Python has for one: a path, bytes, a Pillow image or an array."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from vit_jax.config.preprocessing import Tones
from vit_jax.data.decode import Pixels, decode_image, decode_layers, read_file
from vit_jax.data.tones import Layers, rendered, warn_if_squeezed
from vit_jax.errors import UserError


def pixels_of(
    image: Any, name: str, needed_side: int | None = None, tones: Tones | None = None
) -> Pixels:
    """`decode_image`, of any form. `name` is for messages, unless the image is a path."""
    if encoded := encoded_of(image, name):
        return decode_image(*encoded, needed_side, tones)
    layers = _layers_in_memory(image, name)
    if layers.colour.dtype == np.uint16 and tones and not tones.levels:
        warn_if_squeezed(layers.colour, name)
    return rendered(layers, name, tones)


def layers_of(image: Any, name: str) -> Layers:
    """`decode_layers`, of any form."""
    encoded = encoded_of(image, name)
    return decode_layers(*encoded) if encoded else _layers_in_memory(image, name)


def encoded_of(image: Any, name: str) -> tuple[bytes, str] | None:
    """The bytes of an image that is a file or its contents, and its name."""
    if isinstance(image, str | os.PathLike):
        return read_file(path := Path(image).expanduser()), str(path)
    return (bytes(image), name) if isinstance(image, bytes | bytearray | memoryview) else None


def _layers_in_memory(image: Any, name: str) -> Layers:
    """A deep image is a Pillow one or has the type uint16. Other arrays say their range by type."""
    is_deep = isinstance(image, Image.Image) and image.mode.startswith(("I", "F"))
    if isinstance(image, Image.Image):
        mode = "RGBA" if image.has_transparency_data else "RGB"
        image = ImageOps.exif_transpose(image)
        image = image if is_deep else image.convert(mode)
    x = np.asarray(image)
    x = x[..., None] if x.ndim == 2 else x
    if x.ndim == 3 and x.shape[0] in (1, 3, 4) and x.shape[2] not in (1, 3, 4):
        x = x.transpose(1, 2, 0)  # As torch has it.
    if x.ndim != 3 or x.shape[2] not in (1, 3, 4) or not x.size or x.dtype.kind not in "uif":
        raise UserError(
            f"The image of {name} must be a path, bytes, a Pillow image or an array of shape "
            f"(height, width, 3), and is a {type(image).__name__} of shape {np.shape(image)}."
        )
    colour, alpha = np.broadcast_to(x[..., :3], (*x.shape[:2], 3)), None
    most = 1 if x.dtype.kind == "f" else 65535 if x.dtype == np.uint16 else 255
    if x.shape[2] == 4:
        alpha = np.rint(x[..., 3] * (255 / most)).clip(0, 255).astype(np.uint8)
    if is_deep or most == 65535:
        return Layers(colour, alpha)
    if x.dtype != np.uint8 and not 0 <= colour.min() <= colour.max() <= most:
        raise UserError(
            f"The image of {name} has {x.dtype} values from {colour.min():g} to {colour.max():g}; "
            "give integers from 0 to 255 or floats from 0 to 1, not normalised: the run does that."
        )
    return Layers((np.rint(colour * 255.0) if most == 1 else colour).astype(np.uint8, "C"), alpha)
