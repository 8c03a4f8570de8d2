"""Which of a folder's files may hold its labels. Nothing here reads one."""

import re
from collections.abc import Iterator
from pathlib import Path

from vit_jax.data.layouts import listing
from vit_jax.data.layouts.folder_names import SPLIT_NAMES, is_packaging, split_in, words
from vit_jax.errors import UserError
from vit_jax.names import fold

TABLES = (".csv", ".tsv", ".parquet", ".pq")
LISTS = (".txt", ".jsonl")
TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")

_SPLIT = rf"({'|'.join(SPLIT_NAMES)}|trainval|dev)([_-]?(list|labels|annotations))?"
_LIST = re.compile(rf"{_SPLIT}\.(txt|jsonl)|(metadata|labels)\.jsonl")
_NEVER_LABELS = {"submission", "submissions", "samplesubmission", "predictions", "mistakes"}
_LABEL_WORDS = {"label", "labels", "metadata", "classes"}
_DEPTH = 2


class NoLabelsError(UserError):
    """None of the files gives labels to images."""


def _is_answer_sheet(path: Path) -> bool:
    """Whether its labels are placeholders or a model's, as in `sample_submission.csv`."""
    return not _NEVER_LABELS.isdisjoint(words(path.stem))


def is_named_for_labels(path: Path) -> bool:
    """Returns whether a table has a name such as `labels.csv`, `train.txt` or `metadata.csv`."""
    stem = path.stem
    return bool(is_packaging(stem) or split_in(stem) or _LABEL_WORDS & {*words(stem)})


def label_files(folder: Path, depth: int = 0) -> list[Path]:
    """Tables, lists and tars. A class folder is left as soon as it shows an image."""
    may_be_class = depth > 0 and not is_packaging(folder.name)
    files, inner = [], []
    for entry in listing.visible(folder):
        name = entry.name.lower()
        if listing.is_folder(entry):
            inner.append(folder / entry.name)
        elif may_be_class and listing.has_image_ending(name):
            return []
        elif name.endswith(TABLES + TARS) or (name.endswith(LISTS) and _LIST.fullmatch(name)):
            files.append(folder / entry.name)
    for sub in inner if depth < _DEPTH else ():
        if not (listing.holds_outputs(sub) or folder.resolve().is_relative_to(sub.resolve())):
            files += label_files(sub, depth + 1)
    return sorted(x for x in files if not (_is_answer_sheet(x) or x.name.startswith("~$")))


def class_folders(root: Path) -> list[Path]:
    """Those that `FolderDataset` would take as classes."""

    def with_images(folder: Path) -> Iterator[Path]:
        return (sub for sub in listing.subfolders(folder) if _has_image(sub))

    splits = [folder for folder in listing.subfolders(root) if fold(folder.name) in SPLIT_NAMES]
    return [sub for split in splits for sub in with_images(split)] or [*with_images(root)]


def _has_image(folder: Path) -> bool:
    quickly = (listing.has_image_ending(entry.name) for entry in listing.visible(folder))
    return any(quickly) or any(listing.names_under(folder))
