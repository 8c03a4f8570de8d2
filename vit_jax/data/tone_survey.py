"""Choosing one `Tones` for a whole data set. What the choice does not fit is caught on reading."""

import contextlib
import dataclasses
import logging
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from vit_jax.config import lists
from vit_jax.config.preprocessing import BACKGROUNDS, Preprocessing
from vit_jax.config.settings import ImageSettings
from vit_jax.data import images
from vit_jax.data.decode import UnreadableImageError, is_plain

_LOG = logging.getLogger(__name__)

SURVEYED = 512  # Images of each split, spread evenly through it.

_DARK, _LIGHT = 48, 208


class _Seen(NamedTuple):
    """`ink` is the mean level of what stands on a transparent ground."""

    span: tuple[float, float] | None = None
    is_float: bool = False
    ink: float | None = None


def with_tones(
    preprocessing: Preprocessing, pp: ImageSettings, splits: Sequence[Any]
) -> Preprocessing:
    """As `pp` says, or else as the images need, or else as it was. A split has `read_stored`."""
    places = [
        (split.read_stored, index)
        for split in splits
        if getattr(split, "read_stored", None)
        for index in np.linspace(0, split.size - 1, min(split.size, SURVEYED), dtype=int).tolist()
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        seen = [*pool.map(lambda place: _look(*place), places)]
    levels = lists.levels(pp) or _levels(seen) or preprocessing.levels
    if pp.background:
        background = BACKGROUNDS[pp.background]
    elif inks := [x.ink for x in seen if x.ink is not None]:
        background = _ground_for(inks)
    else:
        background = preprocessing.background
    if levels:
        _LOG.info("Images of over 8 bits are black at %g and white at %g (pp.levels).", *levels)
    if background is not None:
        name = next((x for x in BACKGROUNDS if BACKGROUNDS[x] == background), background)
        _LOG.info("Transparent images are laid on %s (pp.background).", name)
    return dataclasses.replace(preprocessing, background=background, levels=levels)


def _look(read_stored: Any, index: int) -> _Seen:
    with contextlib.suppress(UnreadableImageError):  # The loader names it.
        image, name = read_stored(index)[:2]
        if (encoded := images.encoded_of(image, name)) and is_plain(*encoded):
            return _Seen()
        colour, alpha = images.layers_of(image, name)
        seen = _Seen(is_float=colour.dtype.kind == "f")
        if colour.dtype != np.uint8 and len(values := colour[np.isfinite(colour)]):
            low, high = np.quantile(values[:: len(values) // 100_000 + 1], (0.001, 0.999))
            seen = seen._replace(span=(float(low), float(high)))
        # A fourth band, such as infrared, is seldom at its ends, and an unset one is all 0.
        if alpha is not None and alpha.any() and _is_mask(alpha):
            white = seen.span[1] if seen.span else 255
            ink = np.average(colour.mean(axis=-1), weights=alpha) * 255 / (white or 1)
            seen = seen._replace(ink=float(ink))
        return seen
    return _Seen()


def _is_mask(alpha: np.ndarray) -> bool:
    return bool(alpha.min() == 0 and np.mean((alpha == 0) | (alpha == 255)) > 0.5)


def _ground_for(inks: Sequence[float]) -> int | None:
    """One on which every image shows."""
    if max(inks) < _LIGHT:
        return BACKGROUNDS["white"]
    return BACKGROUNDS["black" if min(inks) > _DARK else "grey"]


def _levels(seen: Sequence[_Seen]) -> tuple[float, float] | None:
    """A sensor's own range if the values fill half of it, and otherwise theirs with a margin."""
    spans = [x.span for x in seen if x.span]
    if not spans:
        return None
    low, high = min(x[0] for x in spans), max(x[1] for x in spans)
    if any(x.is_float for x in seen) and low >= 0 and high <= 1:
        top, share = 1.0, 0.25
    else:
        top, share = 2.0 ** math.ceil(math.log2(max(high, 1) + 1)) - 1, 0.5
    if low >= 0 and (high - low >= share * top or high == low):
        return 0.0, top
    margin = (high - low) / 10 or 1.0
    return float(np.float32(low - margin)), float(np.float32(high + margin))
