"""What a classifier's run asks of each kind of target: one label, many labels, or values."""

import abc
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Array

from vit_jax.data.source import Split
from vit_jax.errors import NotFiniteOutputError
from vit_jax.io.spreadsheets import write_table
from vit_jax.models.head import Scaling
from vit_jax.models.params.tree import Params
from vit_jax.tasks.classification.losses import Classification
from vit_jax.tasks.job import Arrays, Rows, Scorer

CALIBRATION_BINS = 15


@dataclasses.dataclass(frozen=True)
class Problem(Classification, abc.ABC):
    """A bound task, whose methods below run on the host.

    Attributes:
      scaling: from what the head learns to give to what the saved model gives.
      score_names: those of its metrics. The first is what a sweep compares.
    """

    scaling: Scaling | None = None
    score_names: ClassVar[tuple[str, ...]]

    def fitted(self, train: Split, *, can_scale: bool) -> Self:
        """With whatever it needs to know of the training labels."""
        return self

    @abc.abstractmethod
    def balancing(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What makes the classes count equally: `class_weights`, or each image's chance."""

    def guessing(self, train: Split, *, is_balanced: bool) -> float | None:
        """The training loss of a model that ignores the image, if a fall back to it is a fault."""
        return None

    @abc.abstractmethod
    def scorer(self, names: Sequence[str]) -> Any:
        """A `Scorer` that also has `write(split, outputs, names, folder)`, for its predictions."""

    @abc.abstractmethod
    def calibrated(self, outputs: np.ndarray, labels: np.ndarray, doubt: float) -> Scaling:
        """What best fits some outputs to their labels, each wrong with the chance `doubt`."""

    def scores(self, params: Params, batch: Arrays) -> dict[str, Array]:
        """The `logits` that stand for the data's classes."""
        return {"logits": self._logits(params, batch)[:, np.array(self.outputs)]}


class Outputs(Scorer):
    """Keeps every image's outputs and labels, for scores that are no mean over the images.

    Attributes:
      table: after `metrics`, a heading and a row for each class.
      files: the names of the files that `eval --out` writes with this scorer.
    """

    files = ("classes.csv", "predictions.csv")

    def __init__(self, names: Sequence[str] = ()) -> None:
        self.names, self._seen = names, 0
        self._parts: list[list[np.ndarray]] = []
        self.table: list[Sequence[Any]] = []

    def add(self, batch: Rows, scores: Rows, rows: Sequence[int]) -> None:
        """Adds some examples."""
        places = self._seen + np.arange(len(batch["label"]))
        self._parts.append([x[rows] for x in (places, scores["logits"], batch["label"])])
        self._seen += len(places)

    def totals(self) -> list[Any]:
        """This host's outputs and labels."""
        return self._own()[1:]

    def metrics(self, totals: Sequence[Any], examples: int) -> dict[str, float]:
        """`of` every host's."""
        outputs, labels = map(np.concatenate, zip(*(x for x in totals if len(x[0])), strict=True))
        self.outputs = outputs.astype(float)
        self.labels = labels.astype(float if labels.ndim > 1 else int)
        if not np.isfinite(self.outputs).all():
            raise NotFiniteOutputError
        return self.of(self.shown(self.outputs), self.labels)

    def of(self, predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """The metrics."""
        return {}

    def shown(self, outputs: np.ndarray) -> np.ndarray:
        """The predictions that outputs stand for."""
        return outputs

    def write(self, split: Split, _: Sequence[int], __: Sequence[str], folder: Path) -> None:
        """predictions.csv, on one host: for each class, the label and then the prediction."""
        places, outputs, labels = self._own()
        pairs = np.stack([labels, self.shown(outputs.astype(float))], -1).reshape(len(places), -1)
        heading = [f"{kind}/{name}" for name in self.names for kind in ("label", "predicted")]
        rows = (
            [split.name_of(x), *y.tolist()] for x, y in zip(places.tolist(), pairs, strict=True)
        )
        write_table(folder / "predictions.csv", ["image", *heading], rows)

    def _own(self) -> list[np.ndarray]:
        return [*map(np.concatenate, zip(*self._parts, strict=True))]


def calibration_gaps(probabilities: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """For each bin of probability, the events expected less those that happened (Guo et al.)."""
    bins = np.ceil(np.nan_to_num(probabilities) * CALIBRATION_BINS).astype(int) - 1
    gaps = probabilities.astype(float) - outcomes
    return np.bincount(bins.clip(0, CALIBRATION_BINS - 1).ravel(), gaps.ravel(), CALIBRATION_BINS)
