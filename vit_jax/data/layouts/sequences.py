"""Data that is given in Python: for each split, any sequence of an image and its label."""

import dataclasses
import hashlib
import operator
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data.decode import Pixels
from vit_jax.data.images import layers_of, pixels_of
from vit_jax.data.layouts.class_folders.folders import held_out, split_named
from vit_jax.data.layouts.list_files import MAX_CLASSES
from vit_jax.data.source import Label, Split, select
from vit_jax.errors import UserError, abridged
from vit_jax.io.console import progress_bar

_AT_ONCE = 256


class SequenceDataset:
    """Reads every example once, for the classes and for a digest by which a resume knows it.

    Labels are all names, which are sorted as class folders are, or all numbers from 0, which a
    sequence's attribute `classes` may name. A split keeps its order, unless that is by class.
    With many labels and in a regression, a label is a row of numbers, which `classes` may name.
    """

    layout = "sequences in Python"

    def __init__(self, splits: Mapping[str, Any], problem: str | None = None) -> None:
        named = {split_named(str(name)) or str(name).lower(): x for name, x in splits.items()}
        if not named or len(named) < len(splits):
            raise UserError(f"The data needs splits with different names, and has {[*splits]}.")
        self._places: list[tuple[str, int]] = []
        self._sequences, self._digests, rows = named, [], {}
        labels: list[Label] = []
        for name, sequence in named.items():
            found = _survey(name, sequence, problem)
            rows[name] = np.arange(len(found)) + len(labels)
            self._places += [(name, index) for index in range(len(found))]
            self._digests += [digest for digest, _ in found]
            labels += [label for _, label in found]
        self.ordered = not isinstance(labels[0], str)
        if any(isinstance(label, np.ndarray) for label in labels):
            self.problem = problem or "multi_label"
            self.classes, self._labels = _stacked(labels, named)
        else:
            self.problem = "single_label"
            self.classes, self._labels = _numbered(labels, named)
        # What a hold-out and a slice keep in proportion.
        self._strata = self._labels if self._labels.ndim == 1 else np.zeros(len(labels), int)
        self.holds_out = rows.keys() == {"train"}
        self.split_names = ("train", "test") if self.holds_out else tuple(rows)
        if self.holds_out:
            rows |= self._with_hold_out(rows["train"]) | {"all": rows["train"]}
        self._rows = {name: self._spread(x).tolist() for name, x in rows.items()}
        if "validation" in rows:
            self._rows["val"] = self._rows["valid"] = self._rows["validation"]

    def split(self, spec: str) -> Split:
        """A split by name, or slices of splits."""
        rows = select(spec.lower(), self._rows)
        labels = self._labels[rows]
        read_label = labels.__getitem__ if labels.ndim > 1 else labels.item

        def read_stored(index: int) -> tuple[Any, str, Label]:
            name, place = self._places[rows[index]]
            return self._sequences[name][place][0], f"{name}[{place}]", read_label(index)

        def read(index: int, needed_side: int | None = None) -> tuple[Pixels, int]:
            image, name, label = read_stored(index)
            return pixels_of(image, name, needed_side), label

        digest = hashlib.sha256(b"".join(self._digests[row] for row in rows) + labels.tobytes())
        sizes = (
            labels.sum(0) if labels.ndim > 1 else np.bincount(labels, minlength=len(self.classes))
        )
        return dataclasses.replace(
            Split(spec, len(rows), read, digest.hexdigest(), read_reduced=read),
            class_sizes=None if self.problem == "regression" else tuple(map(int, sizes)),
            read_label=read_label,
            read_stored=read_stored,
        )

    def evaluation_split(self) -> str:
        """`test` if there is one, and otherwise `validation`."""
        return "test" if "test" in self._rows else "validation"

    def overlap(self, first: str, second: str) -> int:
        """How many of the second split's examples are the first's: all, if it is a copy."""
        ours, theirs = (select(spec.lower(), self._rows) for spec in (first, second))
        digests = {self._digests[row] for row in ours}
        is_copy = all(self._digests[row] in digests for row in theirs)
        return len(theirs) if is_copy else len({*ours} & {*theirs})

    def _with_hold_out(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        shuffled = np.array(sorted(rows.tolist(), key=self._digests.__getitem__))
        members = (shuffled[self._strata[shuffled] == n] for n in np.unique(self._strata))
        held = np.isin(rows, np.concatenate([x[: held_out(len(x))] for x in members]))
        return {"train": rows[~held], "test": rows[held]}

    def _spread(self, rows: np.ndarray) -> np.ndarray:
        """A slice of a split that is sorted by class, such as a sweep takes, would lack classes."""
        if self._labels.ndim > 1:  # They may be in the order of any target.
            return np.array(sorted(rows.tolist(), key=self._digests.__getitem__))
        borders = np.flatnonzero(np.diff(self._labels[rows])) + 1
        if len(borders) >= len(np.unique(self._labels[rows])):
            return rows
        places = [(np.arange(len(x)) + 0.5) / len(x) for x in np.split(rows, borders)]
        return rows[np.concatenate(places).argsort(kind="stable")]


def _survey(split: str, sequence: Any, problem: str | None) -> list[tuple[bytes, Label]]:
    """Each example's digest and label."""
    if isinstance(sequence, str | bytes | Mapping) or not all(
        hasattr(sequence, x) for x in ("__len__", "__getitem__")
    ):
        raise UserError(
            f"The split {split} must have a length and give (image, label) by index, and is a "
            f"{type(sequence).__name__}."
        )
    if not (size := len(sequence)):
        raise UserError(f"The split {split!r} has no images.")

    def survey(index: int) -> tuple[bytes, Label]:
        example, name = sequence[index], f"{split}[{index}]"
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise UserError(f"{name} must be (image, label), and is a {type(example).__name__}.")
        image, label = example
        is_row = problem != "single_label" and (problem or np.size(label) > 1)
        label = _row(label, name, problem) if is_row else _label(label, name)
        return hashlib.sha256(_contents(image, name)).digest(), label

    found: list[tuple[bytes, Label]] = []
    firsts = range(0, size, _AT_ONCE)
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress_bar(split, len(firsts)) as advance:
        for first in firsts:
            found += pool.map(survey, range(size)[first : first + _AT_ONCE])
            advance()
    return found


def _contents(image: Any, name: str) -> bytes:
    """A file is not read. It is known by its folder's name and its own, and by its length."""
    if isinstance(image, str | os.PathLike):
        if not (path := Path(image).expanduser()).is_file():
            raise UserError(f"There is no file {path}, which is the image of {name}.")
        return ascii((path.resolve().parts[-2:], path.stat().st_size)).encode()
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    return layers_of(image, name).as_bytes()


def _label(label: Any, name: str) -> int | str:
    if isinstance(label, str):
        return str(label)
    try:
        number = operator.index(int(label) if isinstance(label, np.bool_) else label)
    except TypeError:
        number = -1
    if not 0 <= number < MAX_CLASSES:
        raise UserError(
            f"The label of {name} must be a name or a whole number from 0 to {MAX_CLASSES - 1}, "
            f"and is {label!r}; a value to predict needs problem=regression."
        )
    return int(number)


def _row(label: Any, name: str, problem: str | None) -> np.ndarray:
    try:
        row = np.atleast_1d(np.asarray(label, np.float32))
    except (TypeError, ValueError):
        row = np.array([np.nan])
    usable = np.isfinite(row) if problem == "regression" else np.isin(row, (0, 1))
    if row.ndim > 1 or not row.size or not usable.all():
        wanted = "finite numbers" if problem == "regression" else "a 0 or a 1 for each class"
        hint = "" if problem else "; values to predict need problem=regression"
        raise UserError(f"The label of {name} must be {wanted}, and is {label!r}{hint}.")
    return row


def _stacked(
    labels: Sequence[Label], sequences: Mapping[str, Any]
) -> tuple[tuple[str, ...], np.ndarray]:
    """The classes or targets, and the rows."""
    classes = _classes_of(sequences) or tuple(map(str, range(np.size(labels[0]))))
    if len(lengths := {len(classes), *map(np.size, labels)}) > 1:
        raise UserError(
            f"The labels and any `classes` need one length, and have {sorted(lengths)}."
        )
    return classes, np.stack(labels)


def _classes_of(sequences: Mapping[str, Any]) -> tuple[str, ...] | None:
    lists = {tuple(map(str, x.classes)) for x in sequences.values() if hasattr(x, "classes")}
    if len(lists) > 1:
        raise UserError(
            f"The splits number different classes: {' and '.join(map(abridged, sorted(lists)))}."
        )
    return lists.pop() if lists else None


def _numbered(
    labels: Sequence[int | str], sequences: Mapping[str, Any]
) -> tuple[tuple[str, ...], np.ndarray]:
    """The classes, and each label's place among them."""
    names = sorted({label for label in labels if isinstance(label, str)})
    if names:
        numbers: dict[int | str, int] = {name: number for number, name in enumerate(names)}
        if not numbers.keys() >= set(labels):
            raise UserError("Some labels are names and some are numbers; use one kind.")
        return tuple(names), np.array([numbers[label] for label in labels], np.int32)
    places = np.array(labels, np.int32)
    classes = _classes_of(sequences) or tuple(map(str, range(places.max() + 1)))
    if places.max() >= len(classes):
        raise UserError(
            f"There is a label {places.max()}, and the data names {len(classes)} classes."
        )
    return classes, places
