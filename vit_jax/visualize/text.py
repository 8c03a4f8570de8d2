"""Names on pictures, in DejaVu Sans, the font that comes with matplotlib."""

import functools
import unicodedata
from pathlib import Path

from PIL import ImageFont

from vit_jax.names import one_line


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
