"""Finds splits that lie inside class folders, as in `cat/train` and `cat/test`."""

import functools
import os
from pathlib import Path

import numpy as np

from vit_jax.data.layouts.class_folders.folder_checks import ClassFiles
from vit_jax.data.layouts.folder_names import SPELLINGS, is_packaging, split_folder, words
from vit_jax.errors import UserError


def divide_train(splits: dict[str, ClassFiles]) -> dict[str, ClassFiles]:
    """Returns `splits`, with `train` divided as the folders inside its classes say.

    With no folder for a scored split there, nothing changes: `vehicles/train` may hold trains.
    """
    classes = splits.get("train", {})
    inner = {folder: _files_by_split(folder, files) for folder, files in classes.items()}
    scored = [folder for folder, by_split in inner.items() if by_split.keys() - {"train", None}]
    if not scored:
        return splits
    split = min(filter(None, inner[scored[0]].keys() - {"train"}))
    example = scored[0] / os.fsdecode(inner[scored[0]][split][0])
    if len(splits) > 1:
        raise UserError(
            f"{example} lies in a folder for {split} inside the train split. Move such folders "
            f"out, so that the layout is train/CLASS and {split}/CLASS."
        )
    for folder, by_split in inner.items():
        if None in by_split:
            raise UserError(
                f"{example} lies in a folder for the {split} split, but "
                f"{folder / os.fsdecode(by_split[None][0])} lies in no split. Put every image in "
                "CLASS/train, CLASS/val or CLASS/test, or rename the folder if it is no split."
            )
        _refuse_inner_classes(folder, by_split)
    found = {
        split: {folder: by_split[split] for folder, by_split in inner.items() if split in by_split}
        for split in SPELLINGS
    }
    return {split: classes for split, classes in found.items() if classes}


def _files_by_split(folder: Path, files: np.ndarray) -> dict[str | None, np.ndarray]:
    """Sorts a class's files by the split that a folder in their path names, or under None."""
    if b"/" not in files.tobytes():
        return {None: files}
    class_words = words(folder.name)

    @functools.cache
    def split_of(place: bytes) -> str | None:
        parts = [words(part) for part in os.fsdecode(place).split("/")]
        # The class's own name may be repeated, as in `cat/cat_test`.
        names = (
            " ".join(word for word in x if word not in class_words or len(x) == 1) for x in parts
        )
        return next(filter(None, map(split_folder, reversed(list(names)))), None)

    by_split = np.array([split_of(name.rpartition(b"/")[0]) for name in files.tolist()], object)
    return {split: files[by_split == split] for split in dict.fromkeys(by_split)}


def _refuse_inner_classes(folder: Path, by_split: dict[str | None, np.ndarray]) -> None:
    """Refuses `SOURCE/train/CLASS`, where the outer folders are data sets and not classes."""
    trained = _last_folders(by_split.get("train", np.array([], bytes)))
    for split in [name for name in by_split if name != "train"]:
        shared = (trained & _last_folders(by_split[split])) - {folder.name}
        # A name such as `images` or `batch2` is only packaging, and names no class.
        if inner := sorted(x for x in shared if not is_packaging(x)):
            raise UserError(
                f"{folder} has a folder called {inner[0]} in both train and {split}, so it looks "
                f"like a data set and not a class. Name {folder} as the data set, or lay the "
                "images out as train/CLASS and test/CLASS."
            )


def _last_folders(files: np.ndarray) -> set[str]:
    """Returns the names of the folders that directly hold the files."""
    return {*map(os.fsdecode, {name.split(b"/")[-2] for name in files.tolist()})}
