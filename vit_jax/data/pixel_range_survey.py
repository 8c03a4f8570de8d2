"""Chooses a new run's `levels` and `background`, from a sample of its images.

Unless the config sets them, the levels are the lowest and the highest value in the sample's deep
images, and the background is white. Where that would spoil the images, an error names the key.
"""

import dataclasses
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from vit_jax.config import lists
from vit_jax.config.preprocessing import BACKGROUNDS, Preprocessing
from vit_jax.config.settings import ImageSettings
from vit_jax.data import images, pixel_range, sample_hashes
from vit_jax.data.damage import UnreadableImageError
from vit_jax.data.decode import is_opaque_8_bit
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

_IMAGES_PER_SPLIT, _PIXELS_PER_IMAGE = 512, 4096


class _Sample(NamedTuple):
    """Some pixels of one image, as an image of one row.

    `extremes` has a deep image's lowest and highest finite value. `alpha` is None unless it varies.
    """

    name: str
    colour: np.ndarray
    alpha: np.ndarray | None
    extremes: tuple[float, float] | None


def with_pixel_range(
    preprocessing: Preprocessing, pp: ImageSettings, splits: Sequence[Any]
) -> Preprocessing:
    """Returns the starting weights' `preprocessing`, with the levels and background for a run."""
    preprocessing.require_rgb_or_grey()
    places = [
        (split, index)
        for split in splits
        if getattr(split, "read_stored", None)
        for index in sample_hashes.spread_indices(split.size, _IMAGES_PER_SPLIT)
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        samples = list(filter(None, pool.map(lambda place: _read_sample(*place), places)))
    levels = lists.levels(pp) or _choose_levels(samples) or preprocessing.levels
    name = pp.background or _choose_background(samples, levels)
    background = BACKGROUNDS[name] if name else preprocessing.background
    if levels:
        _LOG.info("Images of over 8 bits are black at %g and white at %g (pp.levels).", *levels)
    if background is not None and (name or samples):
        _LOG.info("Transparent images are laid on %s (pp.background).", name or background)
    return dataclasses.replace(preprocessing, background=background, levels=levels)


def _read_sample(split: Any, index: int) -> _Sample | None:
    """Returns a sample of an image, or None for an opaque 8-bit file or a damaged one."""
    try:
        image, name = split.read_stored(index)[:2]
        if encoded := images.encoded_of(image, name):
            image, name = encoded
            if is_opaque_8_bit(image, name):
                return None
        colour, alpha = images.layers_of(image, name)
    except UnreadableImageError:  # The loader reports it.
        return None

    def sample(layer: np.ndarray) -> np.ndarray:
        return pixel_range.sample_pixels(layer, _PIXELS_PER_IMAGE)[None].copy()

    extremes = None
    if colour.dtype != np.uint8 and len(finite := colour[np.isfinite(colour)]):
        extremes = float(finite.min()), float(finite.max())
    if alpha is None or alpha.min() == alpha.max():
        return _Sample(name, sample(colour), None, extremes)
    return _Sample(name, sample(colour), sample(alpha), extremes)


def _choose_levels(samples: Sequence[_Sample]) -> tuple[float, float] | None:
    """Returns the range of the deep images' values, or 0 to 1 if they lie within that."""
    extremes = [value for sample in samples for value in sample.extremes or ()]
    if not extremes:
        return None
    low, high = min(extremes), max(extremes)
    if low == high:  # The images are blank.
        low, high = min(low, 0.0), max(high, 1.0)
    levels = (0.0, 1.0) if low >= 0 and high <= 1 else (low, high)
    values = np.concatenate([sample.colour.ravel() for sample in samples if sample.extremes])
    values = np.sort(values[np.isfinite(values)])
    usual = values[len(values) // 100 : len(values) - len(values) // 100]
    if pixel_range.loses_contrast(usual, levels):
        raise UserError(
            f"The images of over 8 bits would have almost no contrast between {levels[0]:g} and "
            f"{levels[1]:g}, because nearly all their values are from {usual[0]:g} to "
            f"{usual[-1]:g}. Say which values are black and white, as in "
            f"--config.pp.levels={usual[0]:g},{usual[-1]:g}."
        )
    return levels


def _choose_background(
    samples: Sequence[_Sample], levels: tuple[float, float] | None
) -> str | None:
    """Returns "white" if some images are transparent, and otherwise None."""
    transparent = [(name, colour, alpha) for name, colour, alpha, _ in samples if alpha is not None]
    if not transparent:
        return None
    if not any(_is_drawing_or_cut_out(colour, alpha) for _, colour, alpha in transparent):
        raise UserError(
            f"The alpha channel of {transparent[0][0]} may be transparency, or data such as "
            "infrared. Add --config.pp.background=white to lay the images on white, or "
            "--config.pp.background=none to drop that channel."
        )
    for name, colour, alpha in transparent:
        pixels = pixel_range.to_8_bits(colour, levels)
        if pixel_range.hidden_share(pixels, alpha, BACKGROUNDS["white"]) > pixel_range.MAX_HIDDEN:
            raise UserError(
                f"{name} is transparent, and much of it wouldn't show on white. Choose a "
                "background with --config.pp.background=black, grey or white."
            )
    return "white"


def _is_drawing_or_cut_out(colour: np.ndarray, alpha: np.ndarray) -> bool:
    """Returns whether an image has one colour, or most of its pixels are clear or opaque."""
    return bool((colour == colour[0, 0]).all() or np.isin(alpha, (0, 255)).mean() > 0.5)
