"""Reads class folders: `ROOT/SPLIT/CLASS/image`, `ROOT/CLASS/SPLIT/image` or `ROOT/CLASS/image`."""

import dataclasses
import logging
import os
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path

import numpy as np

from vit_jax.data.decode import read_file
from vit_jax.data.layouts import listing
from vit_jax.data.layouts.class_folders import folder_checks, inner_splits
from vit_jax.data.layouts.class_folders.folder_checks import ClassFiles
from vit_jax.data.layouts.file_index import FileIndex
from vit_jax.data.layouts.folder_names import (
    SPELLINGS,
    SPLIT_NAMES,
    find_lookalikes,
    is_packaging,
    rarer_split,
    words,
)
from vit_jax.data.source import Address, Encoded, Split, select
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold

_LOG = logging.getLogger(__name__)

HELD_OUT_FRACTION = 0.1


class FolderDataset:
    """A `Dataset` of class folders. Classes are numbered by name, over all splits together.

    Attributes:
      holds_out: whether `test` is a part of the folder that was set aside here, because it had no
        evaluation split. `all` is then the whole.
      split_names: the splits, each under one name, and without `all`.
    """

    ordered = False
    problem = "single_label"
    layout = "class folders"
    _groups: np.ndarray | None = None

    def __init__(self, root: Path) -> None:
        found = find_images(root)
        self.classes, labels = number_classes(found)
        self._index = index = FileIndex()
        splits = {
            split: [index.add(folder, files, labels[folder]) for folder, files in classes.items()]
            for split, classes in found.items()
        }

        self.holds_out = set(splits) == {"train"}
        self.split_names = ("train", "test") if self.holds_out else tuple(splits)
        if self.holds_out:
            self._groups = index.roboflow_sources()
            whole = splits["all"] = splits["train"]
            splits["test"] = [files[: held_out(len(files))] for files in whole]
            splits["train"] = [files[held_out(len(files)) :] for files in whole]
        self._splits = {name: index.interleave(classes) for name, classes in splits.items()}
        if "validation" in self._splits:
            self._splits["val"] = self._splits["valid"] = self._splits["validation"]

    def split(self, spec: str) -> Split:
        """Returns a split or a slice. Classes are spread evenly, so every slice is stratified."""
        rows = self._rows(spec)

        def read_encoded(index: int) -> Encoded:
            path, label = self._index[rows[index]]
            return Encoded(read_file(path), str(path), label)

        split = Split.of_encoded(spec, len(rows), read_encoded, self._index.fingerprint(rows))
        sizes = np.bincount(self._index.labels(rows), minlength=len(self.classes))
        return dataclasses.replace(
            split,
            class_sizes=tuple(sizes.tolist()),
            read_label=lambda index: self._index[rows[index]][1],
            groups=None if self._groups is None else self._groups[rows],
        )

    def paths(self, spec: str) -> Callable[[int], Path]:
        """Returns a function from an index in a split to the image's file."""
        rows = self._rows(spec)
        return lambda index: self._index[rows[index]][0]

    def overlap(self, first: str, second: str) -> int:
        """Returns the number of images that two splits have in common."""
        return len(np.intersect1d(self._rows(first), self._rows(second)))

    def _rows(self, spec: str) -> np.ndarray:
        splits = {name: rows.data for name, rows in self._splits.items()}
        return np.array(select(spec.lower(), splits), np.int32)

    def evaluation_split(self) -> str:
        """Returns `test` if there is one, and otherwise `validation`."""
        return "test" if "test" in self._splits else "validation"


def open_layout(address: Address) -> FolderDataset | None:
    """Opens any folder that TFDS did not prepare, and returns None for anything else."""
    if address.is_tfds or not address.path.is_dir():
        return None
    if any(".array_record-" in entry.name for entry in listing.visible_entries(address.path)):
        raise UserError(f"{address.name} is half prepared; run the same `vit-jax prepare` again.")
    return FolderDataset(address.path)


def split_named(name: str) -> str | None:
    """Returns `train`, `validation` or `test` if the name is a spelling of one, or else None."""
    return SPLIT_NAMES.get(fold(name))


def find_images(root: Path) -> dict[str, ClassFiles]:
    """Returns the images of each split, by class folder. It refuses folders that are no classes."""
    found = folder_checks.drop_unlabelled_splits(_find_splits(root))
    folder_checks.check_classes(found)
    return inner_splits.divide_train(found)


def number_classes(found: dict[str, ClassFiles]) -> tuple[tuple[str, ...], dict[Path, int]]:
    """Returns the sorted names of the classes of all splits, and each folder's number."""
    every = [folder for classes in found.values() for folder in classes]
    names = {fold(x.name): unicodedata.normalize("NFC", x.name) for x in reversed(every)}
    classes = tuple(sorted(names.values()))
    numbers = {fold(name): number for number, name in enumerate(classes)}
    return classes, {folder: numbers[fold(folder.name)] for folder in every}


def _find_splits(root: Path) -> dict[str, ClassFiles]:
    """Finds the folders that have a split's name and hold classes. `train` can also be a class."""
    subfolders, guard = listing.subfolders(root), folder_checks.LinkGuard(root)
    splits: dict[str, ClassFiles] = {}
    others = []
    for folder in subfolders:
        name = split_named(folder.name)
        if name is None or not (classes := _find_classes(folder, guard)):
            others.append(folder)
        elif name in splits:
            raise UserError(f"{root} has two folders for the {name} split; keep one.")
        else:
            splits[name] = classes
    if splits:
        for folder in others:
            name = rarer_split(folder.name, splits) if len(words(folder.name)) == 1 else None
            if name and _shares_classes(folder, splits):
                splits[name] = _find_classes(folder, guard)
        read = {folder.parent for classes in splits.values() for folder in classes}
        _report_other_folders(
            [x for x in others if x not in read and any(listing.names_under(x))], splits
        )
        return {name: splits[name] for name in SPELLINGS if name in splits}

    classes = _find_classes(root, guard)
    if all(fold(folder.name) in SPLIT_NAMES for folder in classes):
        raise UserError(
            f"{root} has no class folders with images; "
            "lay it out as CLASS/image.jpg, or as train/CLASS/image.jpg and test/CLASS/image.jpg, "
            "or add a table of labels (docs/tables.md)."
        )
    for folder, files in classes.items():
        named_as_split = SPLIT_NAMES.keys() & set(re.split(r"[\W_\d]", fold(folder.name)))
        if named_as_split and all(b"/" in name for name in files):
            raise UserError(
                f"{folder} looks like a split rather than a class; name the splits train, "
                "validation and test, or move the class's images directly into it."
            )
    return {"train": classes}


def _shares_classes(folder: Path, splits: dict[str, ClassFiles]) -> bool:
    """Returns whether a folder has images in a subfolder that is named for a class of `train`."""
    trained = {fold(x.name) for x in splits.get("train", ())}
    inner = (x for x in listing.subfolders(folder) if fold(x.name) in trained)
    return any(any(listing.names_under(x)) for x in inner)


def _report_other_folders(folders: list[Path], splits: dict[str, ClassFiles]) -> None:
    """Reports the folders of images beside the splits, and refuses any that may have been meant."""
    if set(splits) == {"train"}:
        for folder in (x for x in folders if _shares_classes(x, splits)):
            raise UserError(
                f"{folder} has the classes of train, and there is no split to score on. Rename it "
                "to test or validation if it is one, and otherwise move it out of the data."
            )
        if len(classes := [x.name for x in folders if not is_packaging(x.name)]) > 1:
            raise UserError(
                f"In {folders[0].parent}, train may be a split, or a class like "
                f"{abridged(classes, 3)}. If it is a class, rename it; otherwise name the train "
                "folder itself as the data set."
            )
    if folders:
        names = abridged([folder.name for folder in folders])
        _LOG.warning("Ignored in %s, as not a labelled split: %s.", folders[0].parent, names)


def _find_classes(folder: Path, guard: folder_checks.LinkGuard) -> ClassFiles:
    """Lists the images of each subfolder that has any."""
    subfolders, loose = listing.entries(folder)
    classes = {}
    for sub in subfolders:
        if files := [os.fsencode(name) for name in guard.names_under(sub)]:
            classes[sub] = np.array(files, bytes)
    if twins := find_lookalikes(sub.name for sub in classes):
        first, second = (folder / name for name in twins)
        raise UserError(f"{first} and {second} may be one class or two; merge or rename them.")
    if classes and loose:
        names = abridged([path.name for path in loose])
        _LOG.warning("Ignored in %s, as outside any class folder: %s.", folder, names)
    return classes


def held_out(size: int) -> int:
    """Returns how many of a class's images are held out, if there is no split to score on."""
    return max(round(size * HELD_OUT_FRACTION), 1) if size > 1 else 0
