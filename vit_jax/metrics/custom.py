"""The seam for users' own metrics over a whole split, which the key `metrics` names."""

import abc
import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vit_jax.config import lists
from vit_jax.errors import NotFiniteOutputError, UserError
from vit_jax.metrics.intervals import Resampler
from vit_jax.metrics.scorer import CombinedScorer, Rows, Scorer


class Metric(abc.ABC):
    """A score that is computed from a classifier's outputs for a whole split.

    Attributes:
      lower_is_better: whether `keep_best` should look for the lowest value.

    Example:
      class Kappa(vit_jax.Metric):
          def __call__(self, outputs, targets):
              return sklearn.metrics.cohen_kappa_score(targets, outputs.argmax(-1))

      vit_jax.register("kappa", Kappa())  # --config.metrics=kappa
    """

    lower_is_better: bool = False

    @abc.abstractmethod
    def __call__(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        """Returns the score.

        Args:
          outputs: a row for each image, of logits or of a regression's predicted values.
          targets: each image's class number, or its row of labels or of values.
        """


REGISTERED: dict[str, Metric] = {}


def named(names: str | None) -> dict[str, Metric]:
    """Returns the registered metrics that the key `metrics` names."""
    return lists.registered(names, REGISTERED, "metric")


class MetricScorer:
    """A `Scorer` that keeps every image's `logits` and target, and hands them to some metrics."""

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self._metrics = metrics
        self._batches: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, batch: Rows, scores: Rows, rows: Sequence[int]) -> None:
        """Keeps the outputs and the targets of some rows of a batch."""
        targets = scores.get("truth", batch["label"])  # `truth` numbers classes as the model does.
        self._batches.append((scores["logits"][rows], targets[rows]))

    def totals(self) -> list[np.ndarray]:
        """Returns this host's outputs and targets."""
        return [np.concatenate(column) for column in zip(*self._batches, strict=True)]

    def metrics(self, totals: Sequence[Any], examples: int) -> dict[str, float]:
        """Returns each metric of all the hosts' outputs."""
        nonempty = [host for host in totals if len(host[0])]
        outputs, targets = (np.concatenate(column) for column in zip(*nonempty, strict=True))
        if not np.isfinite(outputs).all():
            raise NotFiniteOutputError
        self._outputs, self._targets = outputs, targets
        results = {name: metric(outputs, targets) for name, metric in self._metrics.items()}
        for name, value in results.items():
            if np.ndim(value) or value is None or not math.isfinite(value):
                raise UserError(f"The metric {name} must return one finite number, not {value!r}.")
        return {name: float(value) for name, value in results.items()}

    def resampler(self) -> Resampler:
        """Returns what scores a resample of the images, with each metric that is defined on it."""

        def score(rows: np.ndarray) -> dict[str, float]:
            values = {}
            for name, metric in self._metrics.items():
                with contextlib.suppress(ValueError):  # scikit-learn's error for a missing class.
                    values[name] = float(metric(self._outputs[rows], self._targets[rows]))
            return {name: value for name, value in values.items() if math.isfinite(value)}

        return Resampler(len(self._targets), score)


def with_metrics(scorer: Scorer, names: str | None) -> Any:
    """Returns a scorer that reports the named metrics after its own."""
    metrics = named(names)
    return CombinedScorer(scorer, MetricScorer(metrics)) if metrics else scorer
