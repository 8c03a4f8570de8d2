"""Interprets the names of folders and tables, such as `train_images` and `valLabels.csv`."""

import re
import unicodedata
from collections.abc import Collection, Iterable

from vit_jax.names import fold

SPELLINGS = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "validation": ("validation", "val", "valid"),
}
SPLIT_NAMES = {spelling: name for name, spellings in SPELLINGS.items() for spelling in spellings}
# Other names of scored splits, with the splits that each may be. Hugging Face reads dev and eval.
_RARER_NAMES = {
    "dev": ("validation",),
    **dict.fromkeys(("eval", "evaluation", "holdout", "heldout"), ("test", "validation")),
}
# Roboflow calls each augmented version of `a.jpg` by a name like `a_jpg.rf.HASH.jpg`.
ROBOFLOW_MARK = ".rf."

IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "jpegimages", "data", "dataset"})
ANNOTATION_WORDS = frozenset(
    {"labels", "annotations", "ann", "masks", "gt", "segmentation", "segmentations", "trimaps"}
    | {"groundtruth", "truth", "trainannot", "valannot", "testannot"}
)
_FILLERS = frozenset(
    {"set", "part", "batch", "files", "photos", "pictures", "frames", "all", "raw", "resized"}
    | {"jpeg", "jpg", "png", "meta", "metadata", "splits", "lists", "unlabeled", "unlabelled"}
)
_KINDS_OF_ANNOTATION = {"class", "object", "ground", "fine"}  # As in SegmentationClass.


def words(name: str) -> list[str]:
    """Returns a name's words in lower case: `trainLabels_2` has `train` and `labels`."""
    return re.findall(r"[^\W\d_]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def split_in(path: str) -> str | None:
    """Returns the split that a relative path names, as `train_images/a` does. The last one wins."""
    for part in reversed(path.split("/")):
        if named := {SPLIT_NAMES[word] for word in words(part) if word in SPLIT_NAMES}:
            return named.pop() if len(named) == 1 else None
    return None


def rarer_split(path: str, taken: Collection[str | None] = ()) -> str | None:
    """Returns the split that a word such as `dev` or `eval` in a path names, unless it is taken."""
    named = (split for word in words(path) for split in _RARER_NAMES.get(word, ()))
    return next((split for split in named if split not in taken), None)


def split_folder(name: str) -> str | None:
    """Returns the split that a folder is named for: `test_images` is one, and `test_tube` none."""
    if fold(name) in _RARER_NAMES:
        return rarer_split(name)
    return split_in(name) if is_packaging(name) else None


def lookalike_key(name: str) -> str:
    """Returns the same text for names that differ only in case, spacing or Unicode form."""
    shown = (x for x in unicodedata.normalize("NFKC", name) if unicodedata.category(x) != "Cf")
    return " ".join(fold("".join(shown)).replace("\0", " ").split())


def find_lookalikes(names: Iterable[str]) -> tuple[str, str] | None:
    """Returns the first two different names that have the same `lookalike_key`, or None."""
    seen: dict[str, str] = {}
    for name in names:
        if (earlier := seen.setdefault(lookalike_key(name), name)) != name:
            return earlier, name
    return None


def is_packaging(name: str) -> bool:
    """Returns whether a name, such as `train_images` or `batch2`, says nothing of a class."""
    parts = set(words(name))
    if parts & ANNOTATION_WORDS:
        parts -= _KINDS_OF_ANNOTATION
    return bool(parts) and not parts - IMAGE_WORDS - ANNOTATION_WORDS - _FILLERS - {*SPLIT_NAMES}
