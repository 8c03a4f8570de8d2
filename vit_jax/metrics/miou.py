"""Mean intersection over union, from one confusion matrix over a whole split."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vit_jax.data.dense import restore
from vit_jax.data.dense.source import Scenes
from vit_jax.errors import UserError
from vit_jax.metrics.intervals import Resampler
from vit_jax.metrics.scorer import Rows, of_all_hosts


class MeanIouScorer:
    """A `Scorer` that counts the pixels of each true and predicted class, at the images' size."""

    def __init__(self, split: Scenes) -> None:
        self._split = split
        self._counts = np.zeros((len(split.classes),) * 2, np.int64)
        self._images: list[np.ndarray] = []  # Each one's `_tallies`.

    def add(self, batch: Rows, scores: Rows, rows: Sequence[int]) -> None:
        """Adds the pixels of some rows of a batch to the confusion matrix."""
        for row in rows:
            scene = self._split.scenes[batch["index"][row]]
            assert scene.read_labels
            truth = scene.read_labels()
            guess = restore.label_map(scores["logits"][row], batch["size"][row], scene.size)
            cells = (truth.astype(np.int64) * len(self._counts) + guess)[truth >= 0]
            counts = np.bincount(cells, minlength=self._counts.size).reshape(self._counts.shape)
            self._counts += counts
            self._images.append(_tallies(counts))

    def totals(self) -> Any:
        """Returns this host's confusion matrix."""
        return self._counts.tolist()

    def metrics(self, totals: Sequence[Any], examples: int) -> dict[str, float]:
        """Returns the IoUs, leaving out any class that is neither present nor predicted."""
        counts = np.sum(totals, axis=0)
        if not counts.any():
            raise UserError(f"Every pixel of {self._split.name} is ignored, so it has no score.")
        return self._scores(_tallies(counts))

    def resampler(self) -> Resampler:
        """Returns what scores a resample of the images."""
        images = of_all_hosts(np.array(self._images))
        return Resampler(len(images), lambda rows: self._scores(images[rows].sum(axis=0)))

    def _scores(self, tallies: np.ndarray) -> dict[str, float]:
        right, true, predicted = tallies
        if not true.any():
            return {}
        unions = true + predicted - right
        each = {
            f"iou/{name}": float(hits / union)
            for name, hits, union in zip(self._split.classes, right, unions, strict=True)
            if union
        }
        accuracy = float(right.sum() / true.sum())
        return {"miou": sum(each.values()) / len(each), "pixel_accuracy": accuracy, **each}


def _tallies(counts: np.ndarray) -> np.ndarray:
    """Returns each class's right, true and predicted pixels, from a confusion matrix."""
    return np.stack([counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0)])
