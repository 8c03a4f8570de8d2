"""Gives each score a 95% interval, which shows how much it depends on the images that were drawn.

An accuracy gets Wilson's interval. Any other score gets a bootstrap's: the images are drawn again
with replacement, and scored again. Neither covers the variation between two trainings.
"""

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

INTERVALS = "intervals"  # The entry of the results that has a low and a high end for each score.

RESAMPLES = 200
_Z = 1.959964  # A normal variable lies within so many deviations of its mean 95% of the time.
_ACCURACIES = ("top1", "top5")
_SHARES = ("balanced_", "macro_", "mean_ap", "miou", "pixel_", "iou/", "box_ap", "mask_ap")
_NEVER_NEGATIVE = ("loss", "mae", "rmse", "calibration_error")


class Resampler(NamedTuple):
    """What a scorer's optional method `resampler` returns, once its `metrics` has been called.

    Attributes:
      count: the number of images that were scored, on all the hosts.
      score: returns the metrics of the images at some indices, which may repeat. It leaves out any
        metric that those images don't define.
    """

    count: int  # type: ignore[assignment]
    score: Callable[[np.ndarray], Mapping[str, float]]


def resampled_scores(scorer: Any) -> dict[str, list[float]]:
    """Returns each metric's values on the resamples, which are the same for any two models."""
    if not hasattr(scorer, "resampler"):
        return {}
    (count, score), rng = scorer.resampler(), np.random.default_rng(0)
    values = collections.defaultdict(list)
    for _ in range(RESAMPLES):
        for name, value in score(rng.integers(count, size=count)).items():
            values[name].append(value)
    return dict(values)


def intervals_of(
    resamples: Mapping[str, list[float]], metrics: Mapping[str, float]
) -> dict[str, list[float]]:
    """Returns the ends of the interval of each metric, given a scorer's `resampled_scores`."""
    count, intervals = int(metrics["examples"]), {}
    for name, values in resamples.items():
        if name in _ACCURACIES:
            intervals[name] = wilson(metrics[name], count)
        elif name in metrics:
            intervals[name] = _from_resamples(name, metrics[name], values, count)
    return intervals


def wilson(share: float, count: int) -> list[float]:
    """Returns Wilson's interval for a share of `count` trials. It has a width even at 0 and 1."""
    spread = _Z * math.sqrt(max(share * (1 - share), 0) / count + _Z**2 / (4 * count**2))
    middle, scale = share + _Z**2 / (2 * count), 1 + _Z**2 / count
    return [max((middle - spread) / scale, 0.0), min((middle + spread) / scale, 1.0)]


def interval_of_mean(scores: list[float], intervals: list[list[float]]) -> list[float]:
    """Combines the intervals of scores on separate images, as Zou and Donner (2008) do."""
    below, above = np.linalg.norm(np.array(intervals) - np.array(scores)[:, None], axis=0)
    mean = float(np.mean(scores))
    return [mean - float(below) / len(scores), mean + float(above) / len(scores)]


def _from_resamples(name: str, score: float, values: list[float], count: int) -> list[float]:
    # Resamples lean to one side of scores such as the calibration error, so they are centred.
    lowest, median, highest = np.quantile(values, [0.025, 0.5, 0.975]).tolist()
    low, high = score + lowest - median, score + highest - median
    if name.startswith(_SHARES):
        # Resampling a perfect score gives only perfect scores, however few the images are.
        wide = wilson(score, count)
        return [
            max(min(low, wide[0]) if highest >= 1 - 1e-9 else low, 0.0),
            min(max(high, wide[1]) if lowest <= 0 else high, 1.0),
        ]
    return [
        max(low, 0.0) if name in _NEVER_NEGATIVE else low,
        min(high, 1) if name == "r2" else high,
    ]
