"""From stored values of any depth, with any transparency, to the 256 levels that a model sees."""

import itertools
import logging
from typing import NamedTuple

import numpy as np
from jaxtyping import Num, UInt8

from vit_jax.config.preprocessing import Tones
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

Pixels = UInt8[np.ndarray, "height width 3"]

_MOST_CLIPPED = 0.01  # Of an image's values. A few hot pixels are no reason to refuse it.
_WARNINGS = 10
_warned = itertools.count(1)


class UnreadableImageError(UserError):
    """An image that can't be used. The message names it."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"Can't read the image {name}: {cause}.")


class Layers(NamedTuple):
    """An image as it is stored. An `alpha` of 0 is transparent."""

    colour: Num[np.ndarray, "height width 3"]
    alpha: UInt8[np.ndarray, "height width"] | None = None


def rendered(layers: Layers, name: str, tones: Tones | None) -> Pixels:
    """With `tones`, an image that they would spoil is refused or warned of."""
    pixels, alpha = layers
    if pixels.dtype != np.uint8:
        pixels = _in_eight_bits(pixels, name, tones)
    if alpha is None or tones is None:
        return pixels
    if tones.background is None:
        if alpha.min() < alpha.max() and not np.ptp(pixels, axis=(0, 1)).any():
            _warn(f"{name} is blank without its transparency, which these weights drop.")
        return pixels
    cover = alpha[..., None].astype(np.uint16)
    return ((pixels * cover + tones.background * (255 - cover) + 127) // 255).astype(np.uint8)


def warn_if_squeezed(values: np.ndarray, name: str) -> None:
    """For weights that take 16 bits at their full range."""
    if 0 < (most := int(values.max())) < 4096:
        _warn(
            f"{name} has 16-bit values up to {most}, which these weights see as "
            f"{most // 256 + 1} grey level(s); pp.levels sets the range in training."
        )


def _in_eight_bits(values: np.ndarray, name: str, tones: Tones | None) -> Pixels:
    whole_range = (0, 1) if values.dtype.kind == "f" else (0, 65535)
    low, high = (tones and tones.levels) or whole_range
    levels = (values.astype(np.float32) - np.float32(low)) * np.float32(255 / (high - low))
    # A little overshoot, as from resampling, loses nothing that matters.
    if tones and np.mean(~((levels > -16) & (levels < 271))) > _MOST_CLIPPED:
        raise UnreadableImageError(
            name,
            f"its values run from {values.min():g} to {values.max():g}, and the model takes "
            f"{low:g} to {high:g}, which pp.levels sets in training",
        )
    return np.rint(np.nan_to_num(levels).clip(0, 255)).astype(np.uint8)


def _warn(message: str) -> None:
    if (count := next(_warned)) <= _WARNINGS:
        _LOG.warning("%s%s", message, " No more of these are named." * (count == _WARNINGS))
