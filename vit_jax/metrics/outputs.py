"""The base of the scorers that need every image's outputs at once."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data.source import Split
from vit_jax.errors import NotFiniteOutputError, UserError
from vit_jax.io.spreadsheets import write_table
from vit_jax.metrics.intervals import Resampler
from vit_jax.metrics.scorer import Rows, Scorer


class WholeSplitScorer(Scorer):
    """A `Scorer` that keeps every image's outputs and labels, for metrics that need them all.

    Attributes:
      table: after `metrics`, a heading and a row for each class.
      files: the names of the files that `eval --out` writes with this scorer.
      is_resample: whether it scores a resample for an interval, and so should log nothing.
    """

    is_resample = False
    files = ("classes.csv", "predictions.csv")

    def __init__(self, names: Sequence[str] = ()) -> None:
        self.names, self._seen = names, 0
        self._parts: list[list[np.ndarray]] = []
        self.table: list[Sequence[Any]] = []

    def add(self, batch: Rows, scores: Rows, rows: Sequence[int]) -> None:
        """Keeps the outputs and the labels of some rows of a batch."""
        places = self._seen + np.arange(len(batch["label"]))
        self._parts.append([x[rows] for x in (places, scores["logits"], batch["label"])])
        self._seen += len(places)

    def totals(self) -> list[Any]:
        """Returns this host's outputs and labels."""
        return self._own()[1:]

    def metrics(self, totals: Sequence[Any], examples: int) -> dict[str, float]:
        """Joins every host's outputs and labels, and returns their metrics."""
        outputs, labels = map(np.concatenate, zip(*(x for x in totals if len(x[0])), strict=True))
        self.outputs = outputs.astype(float)
        self.labels = labels.astype(float if labels.ndim > 1 else int)
        if not np.isfinite(self.outputs).all():
            raise NotFiniteOutputError
        return self.compute(self.predictions_of(self.outputs), self.labels)

    def compute(self, predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """Returns the metrics of a whole split's predictions. Subclasses override it."""
        return {}

    def resampler(self) -> Resampler:
        """Returns what scores a resample of the images."""

        def score(rows: np.ndarray) -> dict[str, float]:
            again = copy.copy(self)
            again.outputs, again.is_resample = self.outputs[rows], True
            try:
                return again.compute(again.predictions_of(again.outputs), self.labels[rows])
            except UserError:  # The resample may have no positives, for example.
                return {}

        return Resampler(len(self.labels), score)

    def predictions_of(self, outputs: np.ndarray) -> np.ndarray:
        """Converts the model's outputs to predictions. By default they are the same."""
        return outputs

    def write(self, split: Split, _: Sequence[int], __: Sequence[str], folder: Path) -> None:
        """Writes this host's predictions.csv, with a label and a prediction for each class."""
        places, outputs, labels = self._own()
        pairs = np.stack([labels, self.predictions_of(outputs.astype(float))], -1).reshape(
            len(places), -1
        )
        heading = [f"{kind}/{name}" for name in self.names for kind in ("label", "predicted")]
        rows = (
            [split.name_of(x), *y.tolist()] for x, y in zip(places.tolist(), pairs, strict=True)
        )
        write_table(folder / "predictions.csv", ["image", *heading], rows)

    def _own(self) -> list[np.ndarray]:
        return [*map(np.concatenate, zip(*self._parts, strict=True))]
