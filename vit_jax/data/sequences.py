"""Data that is given in Python: for each split, any sequence of an image and its label."""

import dataclasses
import hashlib
import logging
import operator
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.console import progress_bar
from vit_jax.data.decode import Pixels
from vit_jax.data.folders import held_out, split_named
from vit_jax.data.images import pixels_of
from vit_jax.data.list_files import MAX_CLASSES
from vit_jax.data.source import Split, select
from vit_jax.errors import UserError, abridged

_LOG = logging.getLogger(__name__)

_AT_ONCE = 256


class SequenceDataset:
    """Reads every example once, for the classes and for a digest by which a resume knows it.

    Labels are all names, which are sorted as class folders are, or all numbers from 0, which a
    sequence's attribute `classes` may name. A split keeps its order, unless that is by class.
    """

    def __init__(self, splits: Mapping[str, Any]) -> None:
        named = {split_named(str(name)) or str(name).lower(): x for name, x in splits.items()}
        if not named or len(named) < len(splits):
            raise UserError(f"The data needs splits with different names, and has {[*splits]}.")
        self._places: list[tuple[str, int]] = []
        self._sequences, self._digests, rows = named, [], {}
        labels: list[int | str] = []
        for name, sequence in named.items():
            found = _survey(name, sequence)
            rows[name] = np.arange(len(found)) + len(labels)
            self._places += [(name, index) for index in range(len(found))]
            self._digests += [digest for digest, _ in found]
            labels += [label for _, label in found]
        self.ordered = not isinstance(labels[0], str)
        self.classes, self._labels = _numbered(labels, named)
        if rows.keys() == {"train"}:
            _LOG.info("The data has no evaluation split, so a tenth of each class is `test`.")
            rows |= self._with_hold_out(rows["train"])
        self._rows = {name: self._spread(x).tolist() for name, x in rows.items()}
        self.split_names = tuple(rows)
        if "validation" in rows:
            self._rows["val"] = self._rows["valid"] = self._rows["validation"]

    def split(self, spec: str) -> Split:
        """A split by name, or slices of splits."""
        rows = select(spec.lower(), self._rows)
        labels = self._labels[rows]

        def read_stored(index: int) -> tuple[Any, str, int]:
            name, place = self._places[rows[index]]
            return self._sequences[name][place][0], f"{name}[{place}]", int(labels[index])

        def read(index: int, needed_side: int | None = None) -> tuple[Pixels, int]:
            image, name, label = read_stored(index)
            return pixels_of(image, name, needed_side), label

        digest = hashlib.sha256(b"".join(self._digests[row] for row in rows) + labels.tobytes())
        sizes = np.bincount(labels, minlength=len(self.classes))
        return dataclasses.replace(
            Split(spec, len(rows), read, digest.hexdigest(), read_reduced=read),
            class_sizes=tuple(sizes.tolist()),
            read_label=lambda index: int(labels[index]),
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
        members = (shuffled[self._labels[shuffled] == n] for n in np.unique(self._labels))
        held = np.isin(rows, np.concatenate([x[: held_out(len(x))] for x in members]))
        return {"train": rows[~held], "test": rows[held]}

    def _spread(self, rows: np.ndarray) -> np.ndarray:
        """A slice of a split that is sorted by class, such as a sweep takes, would lack classes."""
        borders = np.flatnonzero(np.diff(self._labels[rows])) + 1
        if len(borders) >= len(np.unique(self._labels[rows])):
            return rows
        places = [(np.arange(len(x)) + 0.5) / len(x) for x in np.split(rows, borders)]
        return rows[np.concatenate(places).argsort(kind="stable")]


def _survey(split: str, sequence: Any) -> list[tuple[bytes, int | str]]:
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

    def survey(index: int) -> tuple[bytes, int | str]:
        example, name = sequence[index], f"{split}[{index}]"
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise UserError(f"{name} must be (image, label), and is a {type(example).__name__}.")
        return hashlib.sha256(_contents(example[0], name)).digest(), _label(example[1], name)

    found: list[tuple[bytes, int | str]] = []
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
    pixels = pixels_of(image, name)
    return repr(pixels.shape).encode() + pixels.tobytes()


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
            f"and is {label!r}."
        )
    return int(number)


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
    lists = {tuple(map(str, x.classes)) for x in sequences.values() if hasattr(x, "classes")}
    if len(lists) > 1:
        raise UserError(
            f"The splits number different classes: {' and '.join(map(abridged, sorted(lists)))}."
        )
    classes = lists.pop() if lists else tuple(map(str, range(places.max() + 1)))
    if places.max() >= len(classes):
        raise UserError(
            f"There is a label {places.max()}, and the data names {len(classes)} classes."
        )
    return classes, places
