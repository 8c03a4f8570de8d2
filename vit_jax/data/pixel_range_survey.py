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
from vit_jax.data import images, sample_hashes
from vit_jax.data.decode import UnreadableImageError, is_plain
from vit_jax.data.pixel_range import lost_share, sampled, scaled

_LOG = logging.getLogger(__name__)

SURVEYED = 512  # Images of each split, spread evenly through it.

_GROUNDS = (255, 0, 128)
_LITTLE = 0.05


class _Seen(NamedTuple):
    """One image.

    Attributes:
      spans: if it is deep, its low and high values: without the thousandth at each end, where hot
        pixels are, and then with them.
      lost: if it is transparent, the share of its ink that each of `_GROUNDS` would hide.
    """

    spans: np.ndarray | None = None
    is_float: bool = False
    lost: tuple[float, ...] = ()


def with_tones(
    preprocessing: Preprocessing, pp: ImageSettings, splits: Sequence[Any]
) -> Preprocessing:
    """As `pp` says, or else as the images need, or else as it was. A split has `read_stored`."""
    preprocessing.require_rgb_or_grey()
    places = [
        (split.read_stored, index)
        for split in splits
        if getattr(split, "read_stored", None)
        for index in sample_hashes.spread(split.size, SURVEYED)
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        seen = [*pool.map(lambda place: _look(*place), places)]
    levels = lists.levels(pp) or _levels(seen) or preprocessing.levels
    if pp.background:
        background = BACKGROUNDS[pp.background]
    elif lost := [x.lost for x in seen if x.lost]:
        background = _ground_for(lost)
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
        seen = _values_of(colour)
        if alpha is not None and _is_mask(colour, alpha):
            pixels = colour if seen.spans is None else scaled(colour, _levels([seen]))[0]
            lost = tuple(lost_share(pixels, alpha, ground) for ground in _GROUNDS)
            seen = seen._replace(lost=lost)
        return seen
    return _Seen()


def _values_of(colour: np.ndarray) -> _Seen:
    if colour.dtype == np.uint8 or not len(finite := colour[np.isfinite(colour)]):
        return _Seen()
    values = sampled(colour)
    values = np.sort(values[np.isfinite(values)] if np.isfinite(values).any() else finite)
    hot = 3 * math.ceil(len(values) / 3000) * (len(values) > 100)
    span, extremes = (values[hot], values[-1 - hot]), (finite.min(), finite.max())
    return _Seen(np.array([span, extremes], float), colour.dtype.kind == "f")


def _is_mask(colour: np.ndarray, alpha: np.ndarray) -> bool:
    """A fourth band, such as infrared, is seldom at its ends, and an unset one is all 0."""
    if alpha.min() == alpha.max():
        return False
    is_cut_out = alpha.min() == 0 and np.mean((alpha == 0) | (alpha == 255)) > 0.5
    return bool(is_cut_out or (colour == colour[0, 0]).all())


def _ground_for(lost: Sequence[tuple[float, ...]]) -> int:
    """The first on which every image shows, or else the one on which the worst shows best."""
    return _GROUNDS[np.max(lost, axis=0).clip(_LITTLE).argmin()]


def _levels(seen: Sequence[_Seen]) -> tuple[float, float] | None:
    """A sensor's own range if the values fill half of it, and otherwise theirs with a margin."""
    spans = np.array([x.spans for x in seen if x.spans is not None])
    if not len(spans):
        return None
    usual, extremes = zip(
        spans.min(axis=(0, 2)).tolist(), spans.max(axis=(0, 2)).tolist(), strict=True
    )
    low, high = usual if usual[0] < usual[1] else extremes  # A few spots may be all there is.
    if any(x.is_float for x in seen) and low >= 0 and high <= 1:
        top, share = 1.0, 0.25
    else:
        top, share = 2.0 ** math.ceil(math.log2(max(high, 1) + 1)) - 1, 0.5
    if low >= 0 and (high - low >= share * top or high == low):
        return 0.0, top
    margin = (high - low) / 10 or 1.0
    return low - margin, high + margin
