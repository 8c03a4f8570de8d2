"""From stored values of any depth, with any transparency, to the 256 levels that a model sees."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Num, UInt8
from PIL import Image

from vit_jax.config.preprocessing import Tones
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

Pixels = UInt8[np.ndarray, "height width 3"]

_MOST_CLIPPED = 0.01  # Of an image's values. A few hot pixels are no reason to refuse it.
_MOST_LOST, _NEARLY_ALL = 0.25, 0.9  # Of an image's ink.
_NEAR = 24  # Grey levels from the ground, within which ink does not show.
_FEW_LEVELS = 20  # 12 bits in 16 get 16, and hot pixels add some.
_SAMPLE = 16_384
_WARNINGS, _QUIET_SECONDS = 10, 600

_warned: dict[str, float] = {}
_lock = threading.Lock()


class UnreadableImageError(UserError):
    """An image that can't be used. The message names it."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"Can't read the image {name}: {cause}.")


class Layers(NamedTuple):
    """An image as it is stored. An `alpha` of 0 is transparent."""

    colour: Num[np.ndarray, "height width 3"]
    alpha: UInt8[np.ndarray, "height width"] | None = None

    def as_bytes(self) -> bytes:
        """To take a digest of."""
        alpha = b"" if self.alpha is None else self.alpha.tobytes()
        return repr(self.colour.shape).encode() + self.colour.tobytes() + alpha


def rendered(layers: Layers, name: str, tones: Tones | None) -> Pixels:
    """With `tones`, an image that they would spoil is refused or warned of."""
    pixels, alpha = layers
    if pixels.dtype != np.uint8:
        pixels = _checked(pixels, name, tones.levels) if tones else scaled(pixels, None)[0]
    if alpha is None or tones is None or alpha.min() == 255:
        return pixels
    lost = lost_share(pixels, alpha, tones.background)
    if lost > (_MOST_LOST if tones.background is None else _NEARLY_ALL):
        fault = "drop its transparency" if tones.background is None else "lay it on their ground"
        raise UnreadableImageError(
            name,
            f"{lost:.0%} of what it shows is lost when these weights {fault}; save it on a "
            "background, or choose one with pp.background in training",
        )
    if lost > _MOST_LOST:
        warn(f"{lost:.0%} of {name} has the colour of the ground that pp.background lays it on.")
    if tones.background is None:
        return pixels
    ground = Image.new("RGB", alpha.shape[::-1], (tones.background,) * 3)
    ground.paste(Image.fromarray(pixels), mask=Image.fromarray(alpha))
    return np.asarray(ground)


def scaled(values: np.ndarray, levels: tuple[float, float] | None) -> tuple[Pixels, int]:
    """In 8 bits, and how many values were clipped. NaN, which marks missing data, is black."""
    low, high = levels or _whole_range(values)
    with np.errstate(over="ignore"):
        x = values.astype(np.promote_types(values.dtype, np.float32), "C")
        x -= low
        x *= 255 / (high - low)
    # A little overshoot, as from resampling, loses nothing that matters.
    clipped = int(np.count_nonzero((x < -16) | (x > 271)))
    return np.rint(np.fmin(np.fmax(x, 0, out=x), 255, out=x), out=x).astype(np.uint8), clipped


def lost_share(pixels: Pixels, alpha: np.ndarray, background: int | None) -> float:
    """How much of the ink has the ground's colour. With None, that is what lies under the alpha."""
    colours, cover = sampled(pixels).astype(np.int16), sampled(alpha)
    if not cover.any():  # A blank page, or an alpha channel that was never filled in.
        return float(background is not None and not alpha.any() and np.ptp(colours, axis=0).any())
    ground: Any = background
    if background is None:
        if cover.min() == cover.max():
            return 0.0
        under = colours[cover == cover.min()]
        ground = under[len(under) // 2]
        if _are_near(under, ground).mean() < 0.5:  # A whole picture lies there.
            return 0.0
        if cover.min() and np.ptp(colours, axis=0).any():  # It is a fourth band.
            return 0.0
    return float(np.average(_are_near(colours, ground), weights=cover))


def sampled(image: np.ndarray) -> np.ndarray:
    """A list of some pixels, spread over every row and column."""
    flat = image.reshape(-1, *image.shape[2:])
    step = len(flat) // _SAMPLE + 1
    return flat[:: next(n for n in itertools.count(step) if math.gcd(n, image.shape[1]) == 1)]


def check_grey_levels(
    pixels: Pixels, name: str, stored: Callable[[], np.ndarray], *, has_levels: bool
) -> None:
    """Refuses a deep image that loses most of its `stored` grey levels on the way to 8 bits.

    Weights that have their own `levels` were trained on that range, so they only get a warning.
    """
    count = np.count_nonzero(np.bincount(sampled(pixels).ravel()))
    if count > _FEW_LEVELS or len(np.unique(sampled(stored()))) <= 2 * count:
        return
    if not has_levels:
        raise UnreadableImageError(
            name,
            f"it has over 8 bits, of which these weights would see {count} grey level(s); scale "
            "it to 8 bits, or set the range with pp.levels in training",
        )
    warn(f"{name} has only {count} grey level(s) in the range that pp.levels sets.")


def warn(message: str) -> None:
    """Never twice, and only a few in ten minutes, so that a large set does not fill the log."""
    with _lock:
        now = time.monotonic()
        recent = sum(now - then < _QUIET_SECONDS for then in _warned.values())
        if message in _warned or recent >= _WARNINGS:
            return
        _warned[message] = now
    _LOG.warning("%s%s", message, " No more are named for now." * (recent + 1 == _WARNINGS))


def _are_near(colours: np.ndarray, ground: Any) -> np.ndarray:
    red, green, blue = (abs(colours - ground) <= _NEAR).T
    return red & green & blue


def _checked(values: np.ndarray, name: str, levels: tuple[float, float] | None) -> Pixels:
    pixels, clipped = scaled(values, levels)
    if np.isnan(values).all():
        raise UnreadableImageError(name, "all its values are NaN")
    if clipped > max(_MOST_CLIPPED * values.size, 3):
        low, high = levels or _whole_range(values)
        raise UnreadableImageError(
            name,
            f"its values run from {np.nanmin(values):g} to {np.nanmax(values):g}, and the model "
            f"takes {low:g} to {high:g}, which pp.levels sets in training",
        )
    check_grey_levels(pixels, name, lambda: values, has_levels=bool(levels))
    return pixels


def _whole_range(values: np.ndarray) -> tuple[float, float]:
    return (0, 1) if values.dtype.kind == "f" else (0, 65535)
