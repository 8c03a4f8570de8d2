"""The 95% interval of the difference between two settings' mean scores.

Two things could have made that difference by chance: the seeds, and the images that were scored.
The seeds' share is Welch's. The images' share is from a bootstrap that draws the same images for
every run, so an image that is hard for both settings cancels out.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class Scores(NamedTuple):
    """One setting's score for each seed and, if they were stored, on each resample."""

    by_seed: Float[np.ndarray, " seeds"]
    resampled: Float[np.ndarray, "seeds resamples"] | None


class Difference(NamedTuple):
    """A difference, the distance from it to its interval's ends, and what that interval covers."""

    value: float
    margin: float | None
    covers_seeds: bool
    covers_images: bool


def paired_difference(first: Scores, other: Scores) -> Difference:
    """Returns how much higher `other` scores than `first`."""
    from scipy import stats  # Importing it takes a noticeable time.

    value, sides = float(other.by_seed.mean() - first.by_seed.mean()), (first, other)
    # A setting with one seed is taken to vary as much as the other does.
    repeated = [side for side in sides if len(side.by_seed) > 1]
    stand_ins = [side if len(side.by_seed) > 1 else (repeated or [side])[0] for side in sides]
    counts = np.array([len(side.by_seed) for side in sides])
    of_seeds = np.array([_variance(side.by_seed) for side in stand_ins]) / counts

    of_images, covers_images = 0.0, first.resampled is not None and other.resampled is not None
    if first.resampled is not None and other.resampled is not None:
        whole = _variance(other.resampled.mean(axis=0) - first.resampled.mean(axis=0))
        # Seeds get different images right by chance. That is part of `whole`, and of the variance
        # over the seeds too, so it is counted only once.
        chance = sum(_chance(side) / n for side, n in zip(stand_ins, counts, strict=True))
        of_images = max(whole - chance, 0.0)
        if not of_seeds.any():  # One seed each, or seeds that tie on a few images.
            of_images = whole
    elif not repeated:
        return Difference(value, None, False, False)

    variance = float(of_seeds.sum() + of_images)
    # Satterthwaite's degrees of freedom. The images' share is known almost exactly.
    # If only one setting has several seeds, both shares were estimated from those.
    shares = of_seeds if len(repeated) == 2 else of_seeds.sum(keepdims=True)
    doubt = sum(x**2 / (len(side.by_seed) - 1) for x, side in zip(shares, repeated, strict=False))
    quantile = stats.t.ppf(0.975, variance**2 / doubt) if doubt else stats.norm.ppf(0.975)
    return Difference(value, float(quantile) * math.sqrt(variance), bool(repeated), covers_images)


def _variance(values: np.ndarray) -> float:
    return float(values.var(ddof=1)) if len(values) > 1 else 0.0


def _chance(side: Scores) -> float:
    """Returns the variance that resampling gives one seed's score, beyond what all seeds share."""
    assert side.resampled is not None
    centred = side.resampled - side.resampled.mean(axis=1, keepdims=True)
    return float(centred.var(axis=0, ddof=1).mean()) if len(centred) > 1 else 0.0
