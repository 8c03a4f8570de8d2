"""Reads the four list files in which VTAB-1k is shared. A line is a path and a class number."""

import dataclasses
import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from vit_jax.data.damage import UnreachableError
from vit_jax.data.decode import read_file
from vit_jax.data.layouts import listing
from vit_jax.data.source import Address, Encoded, Split, select
from vit_jax.errors import UserError
from vit_jax.names import fold

_LOG = logging.getLogger(__name__)

SPLITS = ("train800", "val200", "train800val200", "test")
MAX_CLASSES = 100_000

_DISJOINT = (("train800", "val200"), *((name, "test") for name in SPLITS[:3]))


class _Line(NamedTuple):
    path: str  # As it is written, but with forward slashes.
    label: int
    real_path: str
    place: str  # For messages, such as "line 3 of test.txt".


def find_lists(folder: Path) -> dict[str, Path]:
    """Returns the list file of each of VTAB's splits that a folder has, in any letter case."""
    found: dict[str, Path] = {}
    names = (entry.name for entry in listing.visible_entries(folder)) if folder.is_dir() else ()
    for path in sorted(folder / x for x in names if x.lower().endswith(".txt")):
        name = fold(path.stem)
        if name in SPLITS and (twin := found.setdefault(name, path)) != path:
            raise UserError(f"Both {twin} and {path} may be the list for {name}; keep one.")
    return found


class ListDataset:
    """A `Dataset` of VTAB's lists. Classes are numbers, and `train` is `train800+val200`."""

    ordered = True
    problem = "single_label"
    layout = "VTAB's list files"
    split_names = SPLITS
    holds_out = False

    def __init__(self, folder: Path, num_classes: int | None = None) -> None:
        files = find_lists(folder)
        if absent := [f"{name}.txt" for name in SPLITS if name not in files]:
            raise UserError(f"{folder} lacks {' and '.join(absent)}.")
        self._folder = folder
        self._lines = {x: _read_list(files[x], num_classes or MAX_CLASSES) for x in SPLITS}
        _check_repeats(self._lines)
        largest = max(line.label for lines in self._lines.values() for line in lines)
        self.classes = tuple(map(str, range(num_classes or largest + 1)))
        self._lines["train"] = self._lines["train800"] + self._lines["val200"]

    def split(self, spec: str) -> Split:
        """Returns a split or a slice, with the images in the order of their lines."""
        lines = select(spec.lower(), self._lines)

        def read_encoded(index: int) -> Encoded:
            line = lines[index]
            name = f"{line.path} ({line.place})"
            try:
                return Encoded(read_file(self._folder / line.path), name, line.label)
            except UserError as error:
                error.args = (f"{error} It is listed on {line.place}.",)
                raise

        digest = hashlib.sha256(repr([(line.path, line.label) for line in lines]).encode())
        split = Split.of_encoded(spec, len(lines), read_encoded, digest.hexdigest())
        return dataclasses.replace(split, read_label=lambda index: lines[index].label)

    def overlap(self, first: str, second: str) -> int:
        """Returns the number of files that two splits have in common."""
        ours, theirs = (select(spec.lower(), self._lines) for spec in (first, second))
        return len({line.real_path for line in ours} & {line.real_path for line in theirs})

    def evaluation_split(self) -> str:
        """Returns `test`, which VTAB always has."""
        return "test"


def open_layout(address: Address) -> ListDataset | None:
    """Opens a folder that has all four lists, and returns None for anything else."""
    has_lists = not address.is_tfds and len(find_lists(address.path)) == len(SPLITS)
    return ListDataset(address.path) if has_lists else None


def _read_list(file: Path, num_classes: int) -> list[_Line]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text; save it in that encoding.") from error
    except OSError as error:
        raise UnreachableError(file, error) from error
    lines = [
        _read_line(line, file.parent, f"line {number} of {file}", num_classes)
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip()
    ]
    if not lines:
        raise UserError(f"{file} lists no images.")
    return lines


def _read_line(text: str, folder: Path, place: str, num_classes: int) -> _Line:
    *start, label = text.strip().rsplit(maxsplit=1)
    if not start:
        raise UserError(f"Expected a path, a space and a label on {place}, not {label[:80]!r}.")
    if not (label.isdecimal() and len(label) < 10 and int(label) < num_classes):
        raise UserError(
            f"The label {label[:80]!r} on {place} is not a whole number "
            f"from 0 to {num_classes - 1}."
        )
    path = start[0].strip('"').replace("\\", "/")
    if not os.path.isfile(folder / path):  # noqa: PTH113 - `Path.is_file` raises for a long name.
        raise UserError(f"The image {path[:200]!r} on {place} is missing.")
    return _Line(path, int(label), os.path.realpath(folder / path), place)


def _check_repeats(lines: Mapping[str, Sequence[_Line]]) -> None:
    """Refuses an image that is in two disjoint splits, or that has two labels."""
    first_lines = {name: {x.real_path: x for x in reversed(lines[name])} for name in SPLITS}
    for earlier, later in _DISJOINT:
        for line in lines[later]:
            if twin := first_lines[earlier].get(line.real_path):
                raise UserError(
                    f"The image {line.path!r} is on both {twin.place} and {line.place}; "
                    "those splits must have none in common."
                )
    for name in SPLITS:
        for line in lines[name]:
            if (twin := first_lines[name][line.real_path]).label != line.label:
                raise UserError(
                    f"The image {line.path!r} has two labels, on {twin.place} and {line.place}; "
                    "keep one."
                )
        if again := [x for x in lines[name] if first_lines[name][x.real_path] != x]:
            _LOG.warning(
                "%d line(s) repeat an earlier one, such as %s.", len(again), again[0].place
            )
