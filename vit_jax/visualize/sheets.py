"""Small images in rows, each under a caption."""

import math
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageOps

from vit_jax.data.decode import Pixels
from vit_jax.visualize.text import drawable, font

_SIDE, _GAP, _LINE = 224, 8, 18


def contact_sheet(tiles: Sequence[tuple[str, Pixels]], columns: int) -> Image.Image:
    """A caption may have several lines, and is cut off at its tile's width."""
    images = [ImageOps.contain(Image.fromarray(pixels), (_SIDE, _SIDE)) for _, pixels in tiles]
    above = _LINE * max(caption.count("\n") + 1 for caption, _ in tiles)
    width, height = _SIDE + _GAP, above + max(image.height for image in images) + _GAP
    size = (min(columns, len(tiles)) * width + _GAP, math.ceil(len(tiles) / columns) * height)
    sheet = Image.new("RGB", size, "white")
    for index, ((caption, _), image) in enumerate(zip(tiles, images, strict=True)):
        tile = Image.new("RGB", (_SIDE, height), "white")
        lines = "\n".join(map(drawable, caption.split("\n")))
        ImageDraw.Draw(tile).text((0, 1), lines, "black", font(13))
        tile.paste(image, (0, above))
        sheet.paste(tile, (_GAP + index % columns * width, index // columns * height))
    return sheet
