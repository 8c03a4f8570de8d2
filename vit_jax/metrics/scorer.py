"""The interface through which an evaluation turns each batch's scores into metrics."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from vit_jax.devices import hosts
from vit_jax.metrics.intervals import Resampler

Rows = Mapping[str, np.ndarray]  # Arrays on the host, with a row for each example.


class Scorer(Protocol):
    """Turns a task's `scores` into metrics, on the host. One serves a single evaluation.

    Its metrics get intervals if it also has a method `resampler`; see `intervals.Resampler`.
    """

    def add(self, batch: Rows, scores: Rows, rows: Sequence[int]) -> None:
        """Takes this host's part of a batch and its scores. Only `rows` hold real images."""

    def totals(self) -> Any:
        """Returns what this host has seen, in a form that can be sent to the others as JSON."""

    def metrics(self, totals: Sequence[Any], examples: int) -> dict[str, float]:
        """Returns the metrics, given every host's `totals` and the number of examples."""


class MeanScorer:
    """The default `Scorer`: each metric is the mean of the examples' values."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._values: dict[str, list[np.ndarray]] = collections.defaultdict(list)

    def add(self, batch: Rows, scores: Rows, rows: Sequence[int]) -> None:
        """Adds the scores of some rows of a batch to the sums."""
        for name, values in scores.items():
            self._sums[name] += float(values[rows].sum(dtype=np.float64))
            self._values[name].append(values[rows])

    def totals(self) -> dict[str, float]:
        """Returns this host's sum of each score."""
        return self._sums

    def metrics(self, totals: Sequence[Any], examples: int) -> dict[str, float]:
        """Returns the mean of each score over all the hosts."""
        return {name: sum(host[name] for host in totals) / examples for name in self._sums}

    def resampler(self) -> Resampler:
        """Returns what takes the means of a resample of the images."""
        values = {name: of_all_hosts(np.concatenate(x)) for name, x in self._values.items()}
        count = max(map(len, values.values()), default=1)
        return Resampler(
            count,
            lambda rows: {name: float(x[rows].sum()) / count for name, x in values.items()},
        )


class CombinedScorer:
    """A `Scorer` that reports the metrics of two others. Its other members are the first one's."""

    def __init__(self, first: Scorer, second: Scorer) -> None:
        self._scorers = first, second

    def add(self, batch: Rows, scores: Rows, rows: Sequence[int]) -> None:
        """Hands some rows of a batch to both scorers."""
        for scorer in self._scorers:
            scorer.add(batch, scores, rows)

    def totals(self) -> list[Any]:
        """Returns both scorers' totals."""
        return [scorer.totals() for scorer in self._scorers]

    def metrics(self, totals: Sequence[Any], examples: int) -> dict[str, float]:
        """Returns both scorers' metrics. Where they share a name, the second one's stands."""
        first, second = zip(*totals, strict=True)
        return self._scorers[0].metrics(first, examples) | self._scorers[1].metrics(
            second, examples
        )

    def resampler(self) -> Resampler:
        """Returns what scores a resample of the images with whichever of the two scorers can."""
        parts = [x.resampler() for x in self._scorers if hasattr(x, "resampler")]
        return Resampler(
            max((part.count for part in parts), default=1),
            lambda rows: {name: x for part in parts for name, x in part.score(rows).items()},
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scorers[0], name)


def of_all_hosts(rows: np.ndarray) -> np.ndarray:
    """Joins every host's rows. All the hosts must call it."""
    return np.concatenate([x for x in hosts.gather(rows) if len(x)])
