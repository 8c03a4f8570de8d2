"""Computes the metrics of single-label classification, and writes out the mistakes."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data.source import Split
from vit_jax.io.spreadsheets import write_table
from vit_jax.metrics.calibration import calibration_gaps
from vit_jax.metrics.intervals import Resampler
from vit_jax.metrics.scorer import MeanScorer, Rows, of_all_hosts

_MEANS = ("top1", "top5", "loss")


class SingleLabelScorer(MeanScorer):
    """The `Scorer` of a `SingleLabel` task. It is given the batches in order.

    Attributes:
      table: after `metrics`, a heading and a row for each class that is a label or a prediction.
      files: the names of the files that `eval --out` writes with this scorer.
    """

    files = (
        *("classes.csv", "predictions.csv", "confusion.csv", "confusion.png"),
        *("mistakes.csv", "mistakes.png"),
    )

    def __init__(self, names: Sequence[str] = ()) -> None:
        super().__init__()
        self._names, self._seen = names, 0
        self._parts: list[list[np.ndarray]] = []
        self.table: list[Sequence[Any]] = []

    def add(self, batch: Rows, scores: Rows, rows: Sequence[int]) -> None:
        """Keeps the labels and the predictions of some rows of a batch."""
        places = self._seen + np.arange(len(batch["label"]))
        kept = (scores[name] for name in ("truth", "predicted", "probability", "loss"))
        self._parts.append([x[rows] for x in (places, *kept)])
        self._seen += len(places)
        super().add(batch, {name: scores[name] for name in _MEANS}, rows)

    def totals(self) -> dict[str, Any]:
        """Returns the sums, the confusion matrix's nonzero cells, and the calibration gaps."""
        _, truth, predicted, probabilities, _ = self._own()
        pairs = collections.Counter(zip(truth.tolist(), predicted.tolist(), strict=True))
        gaps = calibration_gaps(probabilities, truth == predicted)
        counts = [(*pair, count) for pair, count in pairs.items()]
        return super().totals() | {"counts": counts, "gaps": gaps.tolist()}

    def metrics(self, totals: Sequence[Any], examples: int) -> dict[str, float]:
        """Returns the metrics.

        As in scikit-learn, a class that is never a label counts only in the F1 score.
        """
        truth, predicted, counts = np.array([x for host in totals for x in host["counts"]]).T
        classes = np.union1d(truth, predicted)
        sizes, calls, hits = (
            np.bincount(np.searchsorted(classes, x), weights, len(classes))
            for x, weights in (
                (truth, counts),
                (predicted, counts),
                (truth, counts * (truth == predicted)),
            )
        )
        recall, f1 = hits / sizes.clip(1), 2 * hits / (sizes + calls)
        names = [self._names[x] if self._names else str(x) for x in classes]
        columns = (sizes.astype(int), hits / calls.clip(1), recall, f1)
        self.table = [("class", "images", "precision", "recall", "f1")]
        self.table += zip(names, *(x.tolist() for x in columns), strict=True)
        gaps = np.sum([host["gaps"] for host in totals], axis=0)
        return super().metrics(totals, examples) | {
            "balanced_accuracy": float(recall[sizes > 0].mean()),
            "macro_f1": float(f1.mean()),
            "calibration_error": float(np.abs(gaps).sum() / examples),
        }

    def resampler(self) -> Resampler:
        """Returns what scores a resample of the images."""
        means, columns = super().resampler(), [*map(of_all_hosts, self._own())]

        def score(rows: np.ndarray) -> dict[str, float]:
            again = SingleLabelScorer()
            again._parts = [[x[rows] for x in columns]]
            return again.metrics([again.totals()], len(rows)) | dict(means.score(rows))

        return Resampler(means.count, score)

    def write(
        self, split: Split, outputs: Sequence[int], names: Sequence[str], folder: Path
    ) -> None:
        """Writes the predictions, the confusion matrix and the worst mistakes into a folder.

        `outputs` has the model's output index for each of the data's classes, and `names` names the
        model's outputs.
        """
        from scipy import sparse

        from vit_jax.visualize import mistakes  # matplotlib is slow to import.

        places, truth, predicted, probabilities, losses = self._own()
        classes = [*dict.fromkeys(outputs)]
        columns = {x: n for n, x in enumerate(dict.fromkeys([*classes, *np.unique(predicted)]))}
        cells = [columns[x] for x in truth], [columns[x] for x in predicted]
        counts = sparse.csr_array((np.ones(len(truth), int), cells), (len(classes), len(columns)))
        mistakes.write_confusion(counts, [names[x] for x in columns], folder)

        every = [
            mistakes.Mistake(
                split.name_of(int(places[row])),
                *(names[truth[row]], names[predicted[row]]),
                *(float(np.exp(-float(losses[row]))), float(probabilities[row])),
            )
            for row in range(len(places))
        ]
        write_table(folder / "predictions.csv", mistakes.Mistake._fields, every)
        wrong = [row for row in np.argsort(-losses, kind="stable") if truth[row] != predicted[row]]
        found = [
            mistakes.Mistake(*every[row][:3], *(float(f"{x:.4g}") for x in every[row][3:]))
            for row in wrong
        ]
        images = (split.read(int(places[row]))[0] for row in wrong[: mistakes.PICTURED])
        mistakes.write_mistakes(found, images, folder)

    def _own(self) -> list[np.ndarray]:
        return [*map(np.concatenate, zip(*self._parts, strict=True))]
