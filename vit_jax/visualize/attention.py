"""Draws attention maps over the image that the model was given."""

import matplotlib
import numpy as np
from PIL import Image

from vit_jax.data.image_files import AnyImage
from vit_jax.model import Model
from vit_jax.visualize.sheets import contact_sheet

_OPACITY = 0.65


def draw_attention(model: Model, file: AnyImage, block: int = -1) -> Image.Image:
    """Returns a sheet with the image and each of `model.attention_maps`, on its own colour scale.

    Args:
      model: a ViT or a PVT.
      file: one image, in any form that `model.predict` takes.
      block: the ViT block whose heads are drawn.
    """
    images, pp = model.preprocess(file), model.preprocessing
    maps = {name: values[0] for name, values in model.attention_maps(images, block).items()}
    pixels = np.round((images[0] * pp.std + pp.mean) * 255).astype(np.uint8)
    pixels = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
    tiles = [("input", pixels)]
    for name, values in maps.items():
        shades = (values - values.min()) / (np.ptp(values) or 1)
        heat = matplotlib.colormaps["inferno"](shades, bytes=True)[..., :3]
        grey = pixels.mean(axis=-1, keepdims=True)
        tiles.append((name, (_OPACITY * heat + (1 - _OPACITY) * grey).astype(np.uint8)))
    if "rollout" in maps:
        return contact_sheet(tiles, columns=7)
    half = 1 + len(maps) // 2  # A stage's two maps share a column.
    return contact_sheet([*tiles[:half], tiles[0], *tiles[half:]], columns=half)
