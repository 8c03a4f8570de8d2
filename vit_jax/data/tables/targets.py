"""Every row's label, in few bytes."""

import logging
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from vit_jax.data.source import Label
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

_CHUNK = 4096
_MOST_BINS, _LEAST_IN_BIN = 10, 20


class Targets(NamedTuple):
    """`values` has for each row a class's number, packed bits, or float32s.

    Attributes:
      known: whether a row has a label.
      ordered: whether the file fixes the order of `classes`.
    """

    problem: str
    classes: tuple[str, ...]
    values: np.ndarray
    known: np.ndarray
    ordered: bool

    def take(self, rows: np.ndarray) -> "Targets":
        """Some of the rows."""
        return self._replace(values=self.values[rows], known=self.known[rows])

    def label(self, row: int) -> Label:
        """As a task takes it."""
        if self.problem == "single_label":
            return int(self.values[row])
        if self.problem == "multi_label":
            return np.unpackbits(self.values[row], count=len(self.classes)).astype(np.float32)
        return self.values[row].copy()

    def sizes(self) -> tuple[int, ...] | None:
        """How many rows have each class."""
        if self.problem == "single_label":
            return tuple(np.bincount(self.values, minlength=len(self.classes)).tolist())
        if self.problem == "multi_label":
            return tuple(np.sum([x.sum(axis=0, dtype=int) for x in self._flags()], axis=0).tolist())
        return None

    def strata(self) -> np.ndarray:
        """What a slice should have its share of: a class, the rarest one, or a range of values."""
        if self.problem == "single_label":
            return self.values
        if self.problem == "multi_label":
            rarest = np.argsort(np.array(self.sizes()), kind="stable")
            ranked = (flags[:, rarest] for flags in self._flags())
            return np.concatenate([(x.argmax(axis=1) + 1) * x.any(axis=1) for x in ranked])
        first = self.values[:, 0]
        bins = np.clip(len(first) // _LEAST_IN_BIN, 1, _MOST_BINS)
        return np.searchsorted(np.quantile(first, np.arange(1, bins) / bins), first)

    def compare(self, splits: Mapping[str, np.ndarray]) -> None:
        """Another split may have placeholders for labels, or numbers where `train` has names."""
        if self.problem != "single_label" or "train" not in splits:
            return
        used = {x: {self.classes[i] for i in np.unique(self.values[splits[x]])} for x in splits}
        for name, classes in used.items():
            if classes.isdisjoint(used["train"]):
                message = f"The {name} split has none of the classes of train"
                if all(map(str.isdecimal, classes)) != all(map(str.isdecimal, used["train"])):
                    raise UserError(
                        f"{message}: one has {min(classes)}, and one {min(used['train'])}."
                    )
                _LOG.warning("%s.", message)
            elif len(classes) == 1 < len(used["train"]):
                _LOG.warning(
                    "All of the %s split is %s, which may be a placeholder.", name, *classes
                )

    def _flags(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self.values), _CHUNK):
            yield np.unpackbits(self.values[start : start + _CHUNK], 1, len(self.classes))
