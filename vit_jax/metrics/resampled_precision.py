"""Computes COCO's AP for a resample of the images, without matching their objects again."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np


class _Ranking(NamedTuple):
    """One class's detections in one range of sizes, best first, with a row for each IoU limit."""

    images: np.ndarray  # Each detection's image.
    is_right: np.ndarray
    is_wrong: np.ndarray
    objects: np.ndarray  # The number of true objects in each image.

    @classmethod
    def of(cls, matches: Sequence[dict[str, Any] | None]) -> Self | None:
        """Builds it from pycocotools' entry for each image, or returns None if there are none."""
        present = {image: x for image, x in enumerate(matches) if x}
        if not present:
            return None
        scores, matched, ignored = (
            np.concatenate([x[key] for x in present.values()], axis=-1)
            for key in ("dtScores", "dtMatches", "dtIgnore")
        )
        order = np.argsort(-scores, kind="mergesort")
        images = np.repeat([*present], [len(x["dtScores"]) for x in present.values()])[order]
        matched, counts = matched[:, order] > 0, ~ignored[:, order].astype(bool)
        objects = np.array([np.sum(x["gtIgnore"] == 0) if x else 0 for x in matches])
        return cls(images, matched & counts, ~matched & counts, objects)

    def average_precisions(self, weights: np.ndarray, recalls: np.ndarray) -> np.ndarray | None:
        """Returns the AP at each IoU limit if each image counts `weights` times, or else None."""
        if not (total := weights @ self.objects):
            return None
        right, wrong = (
            (x * weights[self.images]).cumsum(1) for x in (self.is_right, self.is_wrong)
        )
        precision = np.pad(right / np.maximum(right + wrong, 1), ((0, 0), (0, 1)))
        best_later = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        rows = zip(best_later, right / total, strict=True)
        return np.array([best[recall.searchsorted(recalls)].mean() for best, recall in rows])


class ResampledPrecision:
    """Scores resamples from the matches of a `COCOeval` that has been evaluated."""

    def __init__(self, evaluation: Any) -> None:
        self._count, self._recalls = len(evaluation.params.imgIds), evaluation.params.recThrs
        entries, count = evaluation.evalImgs, self._count  # By class, range of sizes and image.
        rankings = [_Ranking.of(entries[n : n + count]) for n in range(0, len(entries), count)]
        ranges = len(evaluation.params.areaRng)
        self._by_size = [[x for x in rankings[size::ranges] if x] for size in range(ranges)]

    def __call__(self, images: np.ndarray) -> list[float | None]:
        """Returns AP, AP50, AP75 and each size's AP. One that has no objects is None."""
        weights, means = np.bincount(images, minlength=self._count), []
        for rankings in self._by_size:
            found = (x.average_precisions(weights, self._recalls) for x in rankings)
            by_class = [x for x in found if x is not None]
            means.append(np.mean(by_class, axis=0) if by_class else None)
        overall, *sizes = means
        parts = [overall] * 3 if overall is None else [overall, overall[0], overall[5]]
        return [None if x is None else float(np.mean(x)) for x in (*parts, *sizes)]
