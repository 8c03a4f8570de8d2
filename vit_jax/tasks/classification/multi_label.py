"""Multi-label classification, in which each class has its own sigmoid."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from vit_jax.data.source import Split
from vit_jax.errors import UserError, abridged
from vit_jax.io.spreadsheets import write_table
from vit_jax.metrics.calibration import calibration_gaps
from vit_jax.metrics.outputs import WholeSplitScorer
from vit_jax.models.head import Scaling
from vit_jax.tasks.classification.problem import Problem
from vit_jax.tasks.job import Arrays

_LOG = logging.getLogger(__name__)

_MOST_COLUMNS, _LIKELIEST = 1000, 20


@dataclasses.dataclass(frozen=True)
class MultiLabel(Problem):
    """Binary cross-entropy, summed over the classes. `class_weights` weigh the positives."""

    score_names = ("mean_ap", "macro_auroc", "macro_f1", "loss", "calibration_error")

    def fitted(self, train: Split, *, can_scale: bool) -> Self:
        """Adds biases with which a zero head predicts each class's frequency, and not a half."""
        positives = np.array(train.class_sizes or np.sum(train.labels(), axis=0))
        odds = np.log((positives + 1) / (train.size - positives + 1))
        return dataclasses.replace(self, scaling=Scaling.of(1, odds)) if can_scale else self

    def balancing(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns weights that balance each class's positives with its negatives, and chances.

        An image's chance of being drawn follows its rarest class.
        """
        positives = labels.sum(axis=0, dtype=float)
        weights = (len(labels) - positives).clip(1) / positives.clip(1)
        chances = (labels / positives.clip(1)).max(axis=1)
        return weights, np.where(chances, chances, 1 / max(np.sum(chances == 0), positives.max()))

    def scorer(self, names: Sequence[str]) -> "MultiLabelScorer":
        """Returns a new scorer. `names` are those of the model's outputs."""
        return MultiLabelScorer([names[x] for x in self.outputs])

    def calibrated(self, outputs: np.ndarray, labels: np.ndarray, doubt: float) -> Scaling:
        """Fits Platt scaling, with one slope for all classes and another for their mean logits."""
        from scipy import optimize, special

        means = outputs.mean(axis=0)
        terms = np.stack(np.broadcast_arrays(outputs - means, means, 1)).reshape(3, -1)
        targets = ((1 - doubt) * labels + doubt * labels.mean(axis=0)).ravel()

        def loss(slopes: np.ndarray) -> tuple[float, np.ndarray]:
            logits = slopes @ terms
            total = np.sum(np.logaddexp(0, logits) - targets * logits)
            return total, terms @ (special.expit(logits) - targets)

        limits = [(0.05, 200), (0, 200), (None, None)]
        scale, of_means, shift = optimize.minimize(loss, [1, 1, 0], jac=True, bounds=limits).x
        return Scaling.of(scale, (of_means - scale) * means + shift)

    def _targets(self, batch: Arrays, classes: int) -> Array:
        return (1 - self.label_smoothing) * batch["label"] + self.label_smoothing / 2

    def _losses(self, logits: Array, targets: Array) -> Array:
        logits = self.scaling.applied(logits) if self.scaling else logits
        positive = jnp.asarray(self.class_weights or 1) * targets * jax.nn.log_sigmoid(logits)
        return -(positive + (1 - targets) * jax.nn.log_sigmoid(-logits)).sum(axis=-1)


class MultiLabelScorer(WholeSplitScorer):
    """The multi-label `Scorer`. It averages over the classes with both positives and negatives."""

    def predictions_of(self, outputs: np.ndarray) -> np.ndarray:
        """Converts logits to probabilities."""
        return np.exp(-np.logaddexp(0, -outputs))

    def write(
        self, split: Split, outputs: Sequence[int], names: Sequence[str], folder: Path
    ) -> None:
        """Writes predictions.csv. With very many classes it has a row for an image and a class.

        The rows are then only those of each image's labels and of its likeliest classes.
        """
        if len(self.names) <= _MOST_COLUMNS:
            super().write(split, outputs, names, folder)
            return

        def rows() -> Iterator[tuple[str, str, float, float]]:
            for place, logits, labels in zip(*self._own(), strict=True):
                image, likeliest = split.name_of(int(place)), np.argpartition(-logits, _LIKELIEST)
                kept = np.union1d(np.flatnonzero(labels), likeliest[:_LIKELIEST])
                for x, probability in zip(
                    kept, self.predictions_of(logits[kept].astype(float)), strict=True
                ):
                    yield image, self.names[int(x)], float(labels[x]), float(probability)

        write_table(folder / "predictions.csv", ["image", "class", "label", "predicted"], rows())

    def compute(self, predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """Returns the metrics. F1 takes a class as predicted if its probability is over a half."""
        from sklearn import metrics  # It takes a second.

        self.table, unscored = [("class", "images", "ap", "auroc", "f1")], []
        for name, truth, found in zip(self.names, labels.T, predictions.T, strict=True):
            if truth.min() == truth.max():
                unscored.append(name)
                continue
            ranks = (
                x(truth, found) for x in (metrics.average_precision_score, metrics.roc_auc_score)
            )
            f1 = 2 * truth[found > 0.5].sum() / (truth.sum() + np.sum(found > 0.5))
            self.table.append((name, int(truth.sum()), *map(float, (*ranks, f1))))
        if len(self.table) == 1:
            raise UserError("No class has both positives and negatives among the scored images.")
        if unscored and not self.is_resample:
            _LOG.warning("Not scored, as all images or none have it: %s.", abridged(unscored))
        means = np.mean([row[2:] for row in self.table[1:]], axis=0).tolist()
        losses = np.logaddexp(0, self.outputs) - labels * self.outputs
        error = np.abs(calibration_gaps(predictions, labels)).sum() / labels.size
        values = (*means, float(losses.sum(axis=1).mean()), float(error))
        return dict(zip(MultiLabel.score_names, values, strict=True))
