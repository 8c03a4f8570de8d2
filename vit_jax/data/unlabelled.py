"""Images whose labels are absent or ignored: a folder of them, or any classifier's source."""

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
        self._splits = {
            split: self._index.add(root, np.array([*map(os.fsencode, x)], bytes), 0, named=False)
            for split, x in _find_splits(root).items()
        }
        self.holds_out = set(self._splits) == {"train"}
        self.split_names = ("train", "test") if self.holds_out else tuple(self._splits)
        if self.holds_out:
            whole = self._splits["all"] = self._splits["train"]
            self._splits["test"], self._splits["train"] = np.split(whole, [held_out(len(whole))])
        if "validation" in self._splits:
            self._splits["val"] = self._splits["valid"] = self._splits["validation"]


def open_images(address: Address, given: Any = None) -> Dataset:
    """A labelled set keeps its splits, so that they mean what they do to a classifier."""
    path, address = address.path, address._replace(needs_labels=False)
    if given is not None or address.name in REGISTERED or address.is_tfds or not path.is_dir():
        given = REGISTERED.get(address.name) if given is None else given
        return open_source(address, "classes", _as_pairs(given))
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
    """The same images, each with `NO_LABEL`."""

    def blanked(read: Callable[..., Any] | None) -> Any:
        return read and (lambda *where: (*read(*where)[:-1], NO_LABEL))

    reads = {x: blanked(getattr(split, x)) for x in ("read", "read_reduced", "read_stored")}
    parts = tuple(map(without_labels, split.parts))
    others: dict[str, Any] = {"read_encoded": None, "class_sizes": None, "parts": parts}
    return dataclasses.replace(split, **reads, **others, read_label=lambda _: NO_LABEL)


@dataclasses.dataclass(frozen=True)
class _Paired:
    """A sequence of pairs, or of images alone, as one of pairs."""

    images: Any

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        item = self.images[index]
        image, label, *_ = (*item, 0) if isinstance(item, tuple | list) else (item, 0)
        is_absent = label is None or (isinstance(label, numbers.Integral) and label < 0)
        return image, 0 if is_absent else label


def _as_pairs(given: Any) -> Any:
    return {x: _Paired(y) for x, y in given.items()} if isinstance(given, Mapping) else given


def _has_no_classes(root: Path) -> bool:
    """Whether its images lie loose, or in folders that are named for splits or for images."""
    folders, loose = listing.entries(root)
    if loose or _photographs(root) != root:
        return True
    return all(is_packaging(x.name) for x in folders) and any(
        listing.scan(x)[1] or _photographs(x) != x for x in folders
    )


def _photographs(folder: Path) -> Path:
    """A dense data set's `images` lie beside its label maps."""
    inner, loose = listing.entries(folder)
    named = [x for x in inner if x.name.lower() in ("images", "jpegimages")]
    return named[0] if named and not loose else folder


def _find_splits(root: Path) -> dict[str, list[str]]:
    """Each split's images, by their names from the root. What is in no other split is `train`."""
    folders, loose = listing.entries(top := _photographs(root))
    splits = collections.defaultdict(list, train=[str(x.relative_to(root)) for x in loose])
    for folder in folders:
        is_packed = is_packaging(folder.name)
        if is_packed and ANNOTATION_WORDS & {*words(folder.name)}:
            _LOG.info("Left out %s, as annotations.", folder)
            continue
        split = (is_packed and len(folders) + len(loose) > 1 and split_in(folder.name)) or "train"
        inner = _photographs(folder)
        place = inner.relative_to(root)
        splits[split] += [f"{place}/{name}" for name in listing.names_under(inner)]
    if not any(splits.values()):
        raise UserError(f"There are no images under {top}.")
    return {split: names for split, names in splits.items() if names}
