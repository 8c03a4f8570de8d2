"""Converts an image of any depth and transparency to the 8-bit RGB that a model reads.

A deep image, which is one that isn't stored as uint8, is scaled from the model's `levels`. A
transparent image is laid on the model's `background`. The thresholds in this module never change
a pixel: they only decide when so much of an image is lost that the user must be told.
"""

import itertools
import logging
import math
import threading
import time
from typing import NamedTuple

import numpy as np
from jaxtyping import Num, UInt8
from PIL import Image

from vit_jax.config.preprocessing import PixelOptions
from vit_jax.data.damage import UnsuitableImageError

_LOG = logging.getLogger(__name__)

Pixels = UInt8[np.ndarray, "height width 3"]

MAX_HIDDEN = 0.25  # The share of an image's visible pixels that may match their background.
_NEARLY_ALL = 0.9
_SAME_COLOUR = 24  # Colours look alike if no channel differs by more grey levels than this.
_MAX_CLIPPED = 0.01  # The share of an image's values that may lie outside the levels.
_FEW_GREY_LEVELS = 20  # A 12-bit image that is scaled as a 16-bit one has 16.
_MAX_WARNINGS, _WARNING_PERIOD_SECONDS = 10, 600

_warned: dict[str, float] = {}  # When each message was logged.
_lock = threading.Lock()


class Layers(NamedTuple):
    """An image's colours in their stored type, and its alpha, in which 0 is transparent."""

    colour: Num[np.ndarray, "height width 3"]
    alpha: UInt8[np.ndarray, "height width"] | None = None

    def as_bytes(self) -> bytes:
        """Returns the shape and the values, for hashing."""
        alpha = b"" if self.alpha is None else self.alpha.tobytes()
        return repr(self.colour.shape).encode() + self.colour.tobytes() + alpha


def to_rgb(image: Layers, name: str, options: PixelOptions | None) -> Pixels:
    """Returns an image as 8-bit RGB, or refuses it if a model's `options` would spoil it.

    Without `options`, it scales the type's whole range, drops any alpha, and checks nothing.
    """
    values, alpha = image
    pixels = to_8_bits(values, options.levels if options else None)
    if options is None:
        return pixels
    if values.dtype != np.uint8:
        _check_levels(values, name, options.levels)
    if alpha is None or alpha.min() == 255:
        return pixels
    _check_background(pixels, alpha, name, options.background)
    if options.background is None:
        return pixels
    canvas = Image.new("RGB", alpha.shape[::-1], (options.background,) * 3)
    canvas.paste(Image.fromarray(pixels), mask=Image.fromarray(alpha))
    return np.asarray(canvas)


def to_8_bits(values: np.ndarray, levels: tuple[float, float] | None) -> np.ndarray:
    """Scales deep values so that the two `levels` become 0 and 255. NaN becomes 0."""
    if values.dtype == np.uint8:
        return values
    if values.dtype == np.uint16 and not levels:  # Image libraries keep the high byte.
        return (values >> 8).astype(np.uint8)
    low, high = levels or _default_levels(values)
    with np.errstate(over="ignore"):
        scaled = values.astype(np.promote_types(values.dtype, np.float32), "C")
        scaled -= low
        scaled *= 255 / (high - low)
    return np.rint(np.fmin(np.fmax(scaled, 0), 255)).astype(np.uint8)


def loses_contrast(values: np.ndarray, levels: tuple[float, float] | None) -> bool:
    """Returns whether scaling to 8 bits merges many deep values into a few grey levels."""
    kept = np.count_nonzero(np.bincount(to_8_bits(values, levels).ravel()))
    return bool(kept <= _FEW_GREY_LEVELS and len(np.unique(values)) > 2 * kept)


def hidden_share(pixels: Pixels, alpha: np.ndarray, background: int | None) -> float:
    """Returns the share of an image's visible pixels that can't be told from its background.

    A `background` of None drops the alpha, which uncovers the transparent pixels' stored colour.
    """
    colours, opacity = sample_pixels(pixels).astype(np.int16), sample_pixels(alpha)
    is_one_colour = not np.ptp(colours, axis=0).any()
    if not opacity.any():  # A picture whose alpha was never filled in would vanish altogether.
        return float(background is not None and not alpha.any() and not is_one_colour)
    if background is not None:
        return float(np.average(_look_alike(colours, background), weights=opacity))
    if is_one_colour:  # Whatever it shows is in the alpha.
        return float(opacity.min() < opacity.max())
    uncovered = colours[opacity == 0]
    if not len(uncovered):
        return 0.0
    fill = uncovered[len(uncovered) // 2]
    is_flat = _look_alike(uncovered, fill).mean() >= 0.5  # Otherwise a whole picture lies there.
    return float(np.average(_look_alike(colours, fill), weights=opacity)) if is_flat else 0.0


def sample_pixels(image: np.ndarray, count: int = 16_384) -> np.ndarray:
    """Returns a list of up to `count` pixels, spread over an image's rows and columns."""
    pixels, width = image.reshape(-1, *image.shape[2:]), image.shape[1]
    steps = itertools.count(len(pixels) // count + 1)
    return pixels[:: next(step for step in steps if math.gcd(step, width) == 1)]


def warn(message: str) -> None:
    """Logs a warning once, and only ten in ten minutes, so that a data set can't fill the log."""
    with _lock:
        now = time.monotonic()
        recent = sum(now - then < _WARNING_PERIOD_SECONDS for then in _warned.values())
        if message in _warned or recent >= _MAX_WARNINGS:
            return
        _warned[message] = now
    is_last = recent + 1 == _MAX_WARNINGS
    _LOG.warning("%s", f"{message} No more are named for now." if is_last else message)


def _check_levels(values: np.ndarray, name: str, levels: tuple[float, float] | None) -> None:
    """Refuses a deep image whose values don't suit the levels."""
    if np.isnan(values).all():
        raise UnsuitableImageError(name, "all its values are NaN")
    low, high = levels or _default_levels(values)
    margin = (high - low) / 16  # A little overshoot, as from resampling, loses nothing.
    clipped = np.count_nonzero((values < low - margin) | (values > high + margin))
    if clipped > max(_MAX_CLIPPED * values.size, 3):  # Any image may have one stray RGB pixel.
        raise UnsuitableImageError(
            name,
            f"its values run from {np.nanmin(values):g} to {np.nanmax(values):g}, and the model "
            f"takes {low:g} to {high:g}, which pp.levels sets in training",
        )
    if not loses_contrast(sample_pixels(values), levels):
        return
    if not levels:
        raise UnsuitableImageError(
            name,
            "it has over 8 bits, of which these weights would see only a few grey levels; scale it "
            "to 8 bits, or set the range with pp.levels in training",
        )
    # The weights were trained on this range, so the image is just a dark or a flat one.
    warn(f"{name} has only a few grey levels in the range that pp.levels sets.")


def _check_background(pixels: Pixels, alpha: np.ndarray, name: str, background: int | None) -> None:
    """Refuses a transparent image that wouldn't show on the background."""
    hidden = hidden_share(pixels, alpha, background)
    if hidden > (MAX_HIDDEN if background is None else _NEARLY_ALL):
        action = "drop its transparency" if background is None else "lay it on their background"
        raise UnsuitableImageError(
            name,
            f"{hidden:.0%} of what it shows is lost when these weights {action}; save it on a "
            "background, or choose one with pp.background in training",
        )
    if hidden > MAX_HIDDEN:
        warn(f"{hidden:.0%} of {name} has the colour that pp.background lays it on.")


def _look_alike(colours: np.ndarray, other: np.ndarray | int) -> np.ndarray:
    red, green, blue = (abs(colours - other) <= _SAME_COLOUR).T
    return red & green & blue


def _default_levels(values: np.ndarray) -> tuple[float, float]:
    return (0, 1) if values.dtype.kind == "f" else (0, 65535)
