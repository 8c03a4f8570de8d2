"""Defines `Targets`, which holds the label of every row of a table in few bytes."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from vit_jax.data.source import Label
from vit_jax.errors import UserError

_CHUNK = 4096
_MOST_BINS, _LEAST_IN_BIN = 10, 20


class Targets(NamedTuple):
    """The labels of some rows.

    Attributes:
      values: for each row a class's number, the packed bits of its classes, or float32 targets.
      known: whether a row has a label.
      ordered: whether the file fixes the order of `classes`.
    """

    problem: str
    classes: tuple[str, ...]
    values: np.ndarray
    known: np.ndarray
    ordered: bool

    def take(self, rows: np.ndarray) -> "Targets":
        """Returns the labels of some rows."""
        return self._replace(values=self.values[rows], known=self.known[rows])

    def label(self, row: int) -> Label:
        """Returns a row's class number, or a float32 for each class or target."""
        if self.problem == "single_label":
            return int(self.values[row])
        if self.problem == "multi_label":
            return np.unpackbits(self.values[row], count=len(self.classes)).astype(np.float32)
        return self.values[row].copy()

    def class_sizes(self) -> tuple[int, ...] | None:
        """Returns how many rows have each class, or None in a regression."""
        if self.problem == "single_label":
            return tuple(np.bincount(self.values, minlength=len(self.classes)).tolist())
        if self.problem == "multi_label":
            return tuple(np.sum([x.sum(axis=0, dtype=int) for x in self._flags()], axis=0).tolist())
        return None

    def strata(self) -> np.ndarray:
        """Returns each row's stratum: its class, its rarest class, or its first target's bin."""
        if self.problem == "single_label":
            return self.values
        if self.problem == "multi_label":
            rarest = np.argsort(np.array(self.class_sizes()), kind="stable")
            ranked = (flags[:, rarest] for flags in self._flags())
            return np.concatenate([(x.argmax(axis=1) + 1) * x.any(axis=1) for x in ranked])
        first = self.values[:, 0]
        bins = np.clip(len(first) // _LEAST_IN_BIN, 1, _MOST_BINS)
        return np.searchsorted(np.quantile(first, np.arange(1, bins) / bins), first)

    def check_splits(self, splits: Mapping[str, np.ndarray], are_classes: bool) -> None:
        """Refuses a split whose labels are placeholders, or are not spelled as those of `train`.

        Args:
          splits: each split's rows.
          are_classes: whether the user has said that the labels are classes, however they look.
        """
        if "train" not in splits:
            return
        trained, test = self.values[splits["train"]], self.values[splits.get("test", [])]
        if self.problem == "single_label":
            for name in sorted(splits.keys() & {"test", "validation"}):
                if not np.isin(values := self.values[splits[name]], trained).any():
                    raise UserError(
                        f"The {name} split has none of the classes of train: it has "
                        f"{self.classes[values[0]]}, and train has {self.classes[trained[0]]}. "
                        "Spell the classes alike, or leave its labels blank if they are unknown."
                    )
        if len(test) < 2 or (test != test[0]).any() or (trained == test[0]).all():
            return
        if self.problem != "single_label":
            is_placeholder, advice = self.problem == "regression" or not test.any(), ""
        else:
            is_placeholder = self.classes[test[0]].isdecimal() and not are_classes
            advice = ", or set problem=single_label if they are true"
        if is_placeholder:
            raise UserError(
                f"All {len(test)} rows of the test split have the same label, which looks like a "
                f"placeholder. Leave those labels blank{advice}."
            )

    def _flags(self) -> Iterator[np.ndarray]:
        """Yields the unpacked bits of a multi-label problem, a chunk of rows at a time."""
        for start in range(0, len(self.values), _CHUNK):
            yield np.unpackbits(self.values[start : start + _CHUNK], 1, len(self.classes))
