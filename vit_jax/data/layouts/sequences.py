"""Reads data that is given in Python: for each split, any sequence of (image, label)."""

import hashlib
import operator
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data.images import layers_of
from vit_jax.data.layouts.class_folders.folders import held_out, split_named
from vit_jax.data.layouts.list_files import MAX_CLASSES
from vit_jax.data.source import Label, Split, decoding_reader, select
from vit_jax.errors import UserError, abridged
from vit_jax.io.console import progress_bar

_AT_ONCE = 256


class SequenceDataset:
    """A data set of Python sequences. Opening it reads every example once, to hash it.

    The labels are all names, all class numbers, or all vectors for multi-label and regression
    problems. A sequence's attribute `classes` may name the numbers or the vectors' entries.
    A "row" here is an example's position among the examples of all the splits.
    """

    layout = "sequences in Python"

    def __init__(self, splits: Mapping[str, Any], problem: str | None = None) -> None:
        named = {split_named(str(name)) or str(name).lower(): x for name, x in splits.items()}
        if not named or len(named) < len(splits):
            raise UserError(f"The data needs splits with different names, and has {[*splits]}.")
        self._places: list[tuple[str, int]] = []  # Each row's split, and its index there.
        self._sequences, self._digests, rows = named, [], {}
        labels: list[Label] = []
        for name, sequence in named.items():
            found = _read_examples(name, sequence, problem)
            rows[name] = np.arange(len(found)) + len(labels)
            self._places += [(name, index) for index in range(len(found))]
            self._digests += [digest for digest, _ in found]
            labels += [label for _, label in found]
        self.ordered = not isinstance(labels[0], str)
        if any(isinstance(label, np.ndarray) for label in labels):
            self.problem = problem or "multi_label"
            self.classes, self._labels = _stack_vectors(labels, named)
        else:
            self.problem = "single_label"
            self.classes, self._labels = _number_classes(labels, named)
        self.holds_out = rows.keys() == {"train"}
        self.split_names = ("train", "test") if self.holds_out else tuple(rows)
        if self.holds_out:
            rows |= self._hold_out(rows["train"]) | {"all": rows["train"]}
        self._rows = {name: self._mix_classes(x).tolist() for name, x in rows.items()}
        if "validation" in rows:
            self._rows["val"] = self._rows["valid"] = self._rows["validation"]

    def split(self, spec: str) -> Split:
        """Returns a split by its name, or slices of splits."""
        rows = select(spec.lower(), self._rows)
        labels = self._labels[rows]
        read_label = labels.__getitem__ if labels.ndim > 1 else labels.item

        def read_stored(index: int) -> tuple[Any, str, Label]:
            name, place = self._places[rows[index]]
            return self._sequences[name][place][0], f"{name}[{place}]", read_label(index)

        read = decoding_reader(read_stored)
        digest = hashlib.sha256(b"".join(self._digests[row] for row in rows) + labels.tobytes())
        sizes = (
            labels.sum(0) if labels.ndim > 1 else np.bincount(labels, minlength=len(self.classes))
        )
        return Split(
            spec,
            len(rows),
            read,
            digest.hexdigest(),
            read_reduced=read,
            class_sizes=None if self.problem == "regression" else tuple(map(int, sizes)),
            read_label=read_label,
            read_stored=read_stored,
        )

    def evaluation_split(self) -> str:
        """Returns `test` if there is one, and otherwise `validation`."""
        return "test" if "test" in self._rows else "validation"

    def overlap(self, first: str, second: str) -> int:
        """Returns how many examples two splits share, which is all if the second is a copy."""
        ours, theirs = (select(spec.lower(), self._rows) for spec in (first, second))
        digests = {self._digests[row] for row in ours}
        is_copy = all(self._digests[row] in digests for row in theirs)
        return len(theirs) if is_copy else len({*ours} & {*theirs})

    def _hold_out(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Splits rows into `train` and `test`, with the same share of each class in `test`."""
        shuffled = self._sort_by_hash(rows)
        classes = self._labels[shuffled] if self._labels.ndim == 1 else np.zeros(len(rows))
        members = (shuffled[classes == label] for label in np.unique(classes))
        held = np.isin(rows, np.concatenate([x[: held_out(len(x))] for x in members]))
        return {"train": rows[~held], "test": rows[held]}

    def _sort_by_hash(self, rows: np.ndarray) -> np.ndarray:
        return np.array(sorted(rows.tolist(), key=self._digests.__getitem__))

    def _mix_classes(self, rows: np.ndarray) -> np.ndarray:
        """Interleaves rows that are sorted by class, so that any slice has all the classes."""
        if self._labels.ndim > 1:  # They may be sorted by any target.
            return self._sort_by_hash(rows)
        borders = np.flatnonzero(np.diff(self._labels[rows])) + 1
        if len(borders) >= len(np.unique(self._labels[rows])):
            return rows
        places = [(np.arange(len(x)) + 0.5) / len(x) for x in np.split(rows, borders)]
        return rows[np.concatenate(places).argsort(kind="stable")]


def _read_examples(split: str, sequence: Any, problem: str | None) -> list[tuple[bytes, Label]]:
    """Returns each example's hash and label."""
    if isinstance(sequence, str | bytes | Mapping) or not all(
        hasattr(sequence, x) for x in ("__len__", "__getitem__")
    ):
        raise UserError(
            f"The split {split} must have a length and give (image, label) by index, and is a "
            f"{type(sequence).__name__}."
        )
    if not (size := len(sequence)):
        raise UserError(f"The split {split!r} has no images.")

    def read(index: int) -> tuple[bytes, Label]:
        example, name = sequence[index], f"{split}[{index}]"
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise UserError(f"{name} must be (image, label), and is a {type(example).__name__}.")
        image, label = example
        is_vector = problem != "single_label" if problem else np.size(label) > 1
        label = _as_vector(label, name, problem) if is_vector else _as_class(label, name)
        return hashlib.sha256(_bytes_to_hash(image, name)).digest(), label

    found: list[tuple[bytes, Label]] = []
    firsts = range(0, size, _AT_ONCE)
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress_bar(split, len(firsts)) as advance:
        for first in firsts:
            found += pool.map(read, range(size)[first : first + _AT_ONCE])
            advance()
    return found


def _bytes_to_hash(image: Any, name: str) -> bytes:
    """Returns an image's contents. A file isn't read: its folder, name and size stand for it."""
    if isinstance(image, str | os.PathLike):
        if not (path := Path(image).expanduser()).is_file():
            raise UserError(f"There is no file {path}, which is the image of {name}.")
        return ascii((path.resolve().parts[-2:], path.stat().st_size)).encode()
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    return layers_of(image, name).as_bytes()


def _as_class(label: Any, name: str) -> int | str:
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


def _as_vector(label: Any, name: str, problem: str | None) -> np.ndarray:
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


def _stack_vectors(
    labels: Sequence[Label], sequences: Mapping[str, Any]
) -> tuple[tuple[str, ...], np.ndarray]:
    """Returns the names of the classes or targets, and the labels as one matrix."""
    classes = _declared_classes(sequences) or tuple(map(str, range(np.size(labels[0]))))
    if len(lengths := {len(classes), *map(np.size, labels)}) > 1:
        raise UserError(
            f"The labels and any `classes` need one length, and have {sorted(lengths)}."
        )
    return classes, np.stack(labels)


def _declared_classes(sequences: Mapping[str, Any]) -> tuple[str, ...] | None:
    lists = {tuple(map(str, x.classes)) for x in sequences.values() if hasattr(x, "classes")}
    if len(lists) > 1:
        raise UserError(
            f"The splits number different classes: {' and '.join(map(abridged, sorted(lists)))}."
        )
    return lists.pop() if lists else None


def _number_classes(
    labels: Sequence[int | str], sequences: Mapping[str, Any]
) -> tuple[tuple[str, ...], np.ndarray]:
    """Returns the names of the classes, and each label's class number."""
    names = sorted({label for label in labels if isinstance(label, str)})
    if names:
        numbers: dict[int | str, int] = {name: number for number, name in enumerate(names)}
        if not numbers.keys() >= set(labels):
            raise UserError("Some labels are names and some are numbers; use one kind.")
        return tuple(names), np.array([numbers[label] for label in labels], np.int32)
    places = np.array(labels, np.int32)
    classes = _declared_classes(sequences) or tuple(map(str, range(places.max() + 1)))
    if places.max() >= len(classes):
        raise UserError(
            f"There is a label {places.max()}, and the data names {len(classes)} classes."
        )
    return classes, places
