"""Opens images without labels, for MAE and distillation: a plain folder, or any labelled data."""

import collections
import dataclasses
import logging
import numbers
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data.damage import UnreachableError
from vit_jax.data.datasets import REGISTERED, open_source
from vit_jax.data.layouts import list_files, listing
from vit_jax.data.layouts.class_folders.folders import FolderDataset, held_out
from vit_jax.data.layouts.file_index import FileIndex
from vit_jax.data.layouts.folder_names import ANNOTATION_WORDS, is_packaging, split_in, words
from vit_jax.data.layouts.tables import finding
from vit_jax.data.source import Address, Dataset, Split
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

NO_LABEL = -1


class ImageFolder(FolderDataset):
    """Every image under a folder, at any depth. Subfolders with splits' names are those splits."""

    layout = "a folder of images"

    def __init__(self, root: Path) -> None:
        self.classes, self._index = (), FileIndex()
        self._splits = {}
        for split, names in _find_splits(root).items():
            files = np.array([os.fsencode(name) for name in names], bytes)
            self._splits[split] = self._index.add(root, files, 0, named=False)
        self.holds_out = set(self._splits) == {"train"}
        self.split_names = ("train", "test") if self.holds_out else tuple(self._splits)
        if self.holds_out:
            whole = self._splits["all"] = self._splits["train"]
            self._splits["test"], self._splits["train"] = np.split(whole, [held_out(len(whole))])
        if "validation" in self._splits:
            self._splits["val"] = self._splits["valid"] = self._splits["validation"]


def open_images(address: Address, given: Any = None) -> Dataset:
    """Opens data that needs no labels. Labelled data keeps the splits that a classifier gets."""
    path, address = address.path, address._replace(needs_labels=False)
    if given is not None or address.name in REGISTERED or address.is_tfds or not path.is_dir():
        given = REGISTERED.get(address.name) if given is None else given
        if isinstance(given, Mapping):
            given = {split: _WithLabels(examples) for split, examples in given.items()}
        return open_source(address, "classes", given)
    has_labels = finding.label_files(path) or list_files.open_layout(address)
    if has_labels or not _has_no_classes(path):
        try:
            return open_source(address, "classes")
        except UserError as error:
            if isinstance(error, UnreachableError) or not any(listing.names_under(path)):
                raise
            _LOG.info("Reading %s as a folder of images, since as labelled data: %s", path, error)
    return ImageFolder(path)


def without_labels(split: Split) -> Split:
    """Returns the same split, with `NO_LABEL` for every image."""
    unlabelled = relabelled(split, lambda _: NO_LABEL)
    return dataclasses.replace(unlabelled, parts=tuple(map(without_labels, split.parts)))


def relabelled(split: Split, label_of: Callable[[int], int]) -> Split:
    """Returns the same images, with the label that `label_of` gives for each index."""

    def relabel(read: Callable[..., Any] | None) -> Any:
        return read and (lambda index, *rest: (*read(index, *rest)[:-1], label_of(index)))

    return dataclasses.replace(
        split,
        read=relabel(split.read),
        read_reduced=relabel(split.read_reduced),
        read_stored=relabel(split.read_stored),
        read_encoded=None,
        read_label=label_of,
        class_sizes=None,
        parts=(),
    )


@dataclasses.dataclass(frozen=True)
class _WithLabels:
    """Wraps a sequence of images or of (image, label), and gives label 0 where there is none."""

    images: Any

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        item = self.images[index]
        image, label, *_ = (*item, 0) if isinstance(item, tuple | list) else (item, 0)
        is_absent = label is None or (isinstance(label, numbers.Integral) and label < 0)
        return image, 0 if is_absent else label


def _has_no_classes(root: Path) -> bool:
    """Returns whether images lie directly in `root`, or in folders such as `train` or `images`."""
    folders, loose = listing.entries(root)
    if loose or _image_folder(root) != root:
        return True
    return all(is_packaging(x.name) for x in folders) and any(
        listing.scan(x)[1] or _image_folder(x) != x for x in folders
    )


def _image_folder(folder: Path) -> Path:
    """Returns the `images` subfolder of a dense data set, and otherwise the folder itself."""
    inner, loose = listing.entries(folder)
    named = [x for x in inner if x.name.lower() in ("images", "jpegimages")]
    return named[0] if named and not loose else folder


def _find_splits(root: Path) -> dict[str, list[str]]:
    """Returns each split's image paths, relative to `root`. Those in no other split are `train`."""
    top = _image_folder(root)
    folders, loose = listing.entries(top)
    splits = collections.defaultdict(list, train=[str(x.relative_to(root)) for x in loose])
    for folder in folders:
        split = "train"
        if is_packaging(folder.name):
            if ANNOTATION_WORDS & set(words(folder.name)):
                _LOG.info("Left out %s, as annotations.", folder)
                continue
            if len(folders) + len(loose) > 1:
                split = split_in(folder.name) or "train"
        inner = _image_folder(folder)
        place = inner.relative_to(root)
        splits[split] += [f"{place}/{name}" for name in listing.names_under(inner)]
    if not any(splits.values()):
        raise UserError(f"There are no images under {top}.")
    return {split: names for split, names in splits.items() if names}
