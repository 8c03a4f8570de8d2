"""Lists the files of a folder that may hold its labels, and the folders that may be classes."""

import logging
import re
from pathlib import Path

from vit_jax.data.damage import UnreachableError
from vit_jax.data.layouts import listing
from vit_jax.data.layouts.folder_names import (
    IMAGE_WORDS,
    SPLIT_NAMES,
    is_packaging,
    split_in,
    words,
)
from vit_jax.errors import UserError
from vit_jax.io import outputs
from vit_jax.names import fold

_LOG = logging.getLogger(__name__)

CSV = (".csv", ".tsv")
PARQUET = (".parquet", ".pq")
LISTS = (".txt", ".jsonl")
TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
PREDICTIONS = (
    "%s holds a model's predictions, which are not read as labels. To train on them all the same, "
    "name that file as the data set and set label_column."
)

_SPLIT = rf"({'|'.join(SPLIT_NAMES)}|trainval|dev)([_-]?(list|labels|annotations))?"
_LIST_NAME = re.compile(rf"{_SPLIT}\.(txt|jsonl)|(metadata|labels)\.jsonl")
_LABEL_WORDS = {"label", "labels", "metadata", "classes"}
_ANSWER_WORDS = {"submission", "submissions", "samplesubmission", "mistakes"}
# How the outputs of `predict --csv`, `predict --json` and `eval --out` start.
_PREDICTIONS_START = re.compile(
    rb'\W*(file\W+label\W+(probability|fraction|score\W+x1)\b|file": ".*", "predictions"'
    rb"|image\W+(label\W+predicted\W+label_probability|class\W+label\W+predicted|label/.*predicted/))"
)
_SEARCH_DEPTH = 2


class NoLabelsError(UserError):
    """None of the files gives labels to images."""


def label_files(folder: Path, depth: int = 0) -> list[Path]:
    """Returns the tables, lists and tars under a folder, apart from those in class folders."""
    may_be_class = depth > 0 and not is_packaging(folder.name)
    files, subfolders = [], []
    for entry in listing.visible_entries(folder):
        name = entry.name.lower()
        if listing.is_folder(entry):
            subfolders.append(folder / entry.name)
        elif may_be_class and listing.has_image_ending(name):
            return []
        elif name.endswith(CSV + PARQUET + TARS) or _LIST_NAME.fullmatch(name):
            files.append(folder / entry.name)
    our_outputs = outputs.written_in(folder) if files else ()
    files = [file for file in files if file.name not in our_outputs and _may_hold_labels(file)]
    for sub in subfolders if depth < _SEARCH_DEPTH else ():
        if not (listing.holds_outputs(sub) or folder.resolve().is_relative_to(sub.resolve())):
            files += label_files(sub, depth + 1)
    return sorted(files)


def _may_hold_labels(path: Path) -> bool:
    """Returns False for Excel's lock files, for `sample_submission.csv`, and for predictions."""
    if path.name.startswith("~$") or not _ANSWER_WORDS.isdisjoint(words(path.stem)):
        return False
    if holds_predictions(path):
        _LOG.info(PREDICTIONS, path)
        return False
    return True


def holds_predictions(path: Path) -> bool:
    """Returns whether a file is named for predictions, or starts as this program's own do."""
    if not {"predictions", "preds"}.isdisjoint(words(path.stem)):
        return True
    is_text = path.name.lower().endswith(CSV + LISTS)
    return is_text and bool(_PREDICTIONS_START.match(read_start(path)))


def read_start(path: Path) -> bytes:
    """Returns a file's first 64 KB without zero bytes, so that UTF-16 can be searched as ASCII."""
    try:
        with path.open("rb") as stream:
            return stream.read(1 << 16).replace(b"\0", b"")
    except OSError as error:
        raise UnreachableError(path, error) from error


def is_named_for_labels(path: Path) -> bool:
    """Returns whether a table has a name such as `labels.csv`, `train.txt` or `metadata.csv`."""
    stem = path.stem
    return bool(is_packaging(stem) or split_in(stem) or _LABEL_WORDS.intersection(words(stem)))


def class_folders(root: Path) -> list[Path]:
    """Returns the folders that `FolderDataset` would take as classes."""
    folders = listing.subfolders(root)
    splits = [folder for folder in folders if fold(folder.name) in SPLIT_NAMES]
    in_splits = [sub for split in splits for sub in listing.subfolders(split) if _has_image(sub)]
    return in_splits or [folder for folder in folders if _has_image(folder)]


def may_be_classes(folders: list[Path]) -> bool:
    """Returns False for folders such as `train_images`, `batch2` or `skin_images_part_2`."""
    names = {tuple(words(folder.name)) for folder in folders}
    are_parts_of_a_download = len(names) == 1 and IMAGE_WORDS.intersection(*names)
    return not (are_parts_of_a_download or all(is_packaging(folder.name) for folder in folders))


def _has_image(folder: Path) -> bool:
    has_ending = (listing.has_image_ending(entry.name) for entry in listing.visible_entries(folder))
    return any(has_ending) or any(listing.names_under(folder))
