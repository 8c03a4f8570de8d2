"""Draws a masked autoencoder's reconstructions of some images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vit_jax.io.files import replacing
from vit_jax.visualize.sheets import contact_sheet

SHOWN = 8
_CAPTIONS = ("original", "masked", "reconstructed")


def draw(pictures: Sequence[np.ndarray], folder: Path) -> None:
    """Writes reconstructions.png, given each image as original, masked and reconstructed."""
    tiles = [
        (caption, np.broadcast_to(pixels, (*pixels.shape[:2], 3)).copy())
        for forms in pictures
        for caption, pixels in zip(_CAPTIONS, forms, strict=True)
    ]
    with replacing(folder / "reconstructions.png") as scratch:
        contact_sheet(tiles, columns=2 * len(_CAPTIONS)).save(scratch, "PNG")
