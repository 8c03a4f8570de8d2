"""Draws names on pictures, and lays out small images in rows under their captions.

The font is DejaVu Sans, which comes with matplotlib.
"""

import functools
import math
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from vit_jax.data.decode import Pixels
from vit_jax.names import one_line

_SIDE, _GAP, _LINE = 224, 8, 18  # In pixels: a tile, the gap after it, and a line of text.


def contact_sheet(tiles: Sequence[tuple[str, Pixels]], columns: int) -> Image.Image:
    """Returns a grid of `(caption, pixels)` tiles. Captions are cut off at the tile's width."""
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


@functools.cache
def font(size: int) -> ImageFont.FreeTypeFont:
    """Returns the font for Pillow. It covers Latin, Greek, Cyrillic and several other scripts."""
    return ImageFont.truetype(_font_file(), size)


def drawable(name: str) -> str:
    """Returns a name on one line, with its code in place of each character that the font lacks.

    Chinese names, for example, would otherwise all be drawn as the same empty boxes.
    """
    text = unicodedata.normalize("NFC", one_line(name))
    return "".join(x if x.isascii() or ord(x) in _code_points() else ascii(x)[1:-1] for x in text)


def _font_file() -> str:
    import matplotlib  # It is slow to import, and not needed before the first picture.

    return str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


@functools.cache
def _code_points() -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    return frozenset(FT2Font(_font_file()).get_charmap())
