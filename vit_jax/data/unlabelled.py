"""Images whose labels are absent or ignored: a folder of them, or any classifier's source."""

import dataclasses
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data import list_files, listing
from vit_jax.data.datasets import REGISTERED, open_source
from vit_jax.data.file_index import FileIndex
from vit_jax.data.folder_names import SPELLINGS, split_in
from vit_jax.data.folders import FolderDataset, held_out
from vit_jax.data.source import Address, Dataset, Split
from vit_jax.data.tables import finding
from vit_jax.errors import UserError, abridged

_LOG = logging.getLogger(__name__)

NO_LABEL = -1


class ImageFolder(FolderDataset):
    """Every image under a folder, at any depth. Subfolders with splits' names are those splits."""

    layout = "a folder of images"

    def __init__(self, root: Path) -> None:
        self.classes, self._index = (), FileIndex()
        splits = {
            name: [self._index.add(folder, names, 0, named=False) for folder, names in parts]
            for name, parts in _find_splits(root).items()
        }
        self.holds_out = set(splits) == {"train"}
        self.split_names = ("train", "test") if self.holds_out else tuple(splits)
        self._splits = {name: self._index.interleaved(parts) for name, parts in splits.items()}
        if self.holds_out:
            whole = self._splits["all"] = self._splits["train"]
            self._splits["test"], self._splits["train"] = np.split(whole, [held_out(len(whole))])
        if "validation" in self._splits:
            self._splits["val"] = self._splits["valid"] = self._splits["validation"]


def open_images(address: Address, given: Any = None) -> Dataset:
    """A labelled set keeps its splits, so that they mean what they do to a classifier."""
    path = address.path
    if given is not None or address.name in REGISTERED or address.is_tfds or not path.is_dir():
        given = REGISTERED.get(address.name) if given is None else given
        return open_source(address, "classes", _as_pairs(given))
    folders = [path, *(x for x in listing.subfolders(path) if split_in(x.name))]
    has_labels = finding.label_files(path) or list_files.open_layout(address)
    if has_labels or not any(listing.scan(x)[1] for x in folders):
        try:
            return open_source(address, "classes")
        except UserError as error:
            if not any(listing.names_under(path)):
                raise
            _LOG.info("Reading %s as a folder of images, since as labelled data: %s", path, error)
    return ImageFolder(path)


def without_labels(split: Split) -> Split:
    """The same images, each with `NO_LABEL`."""

    def blanked(read: Callable[..., Any] | None) -> Any:
        return read and (lambda *where: (*read(*where)[:-1], NO_LABEL))

    reads = {x: blanked(getattr(split, x)) for x in ("read", "read_reduced", "read_stored")}
    others: dict[str, Any] = {"read_encoded": None, "class_sizes": None, "parts": ()}
    return dataclasses.replace(split, **reads, **others, read_label=lambda _: NO_LABEL)


@dataclasses.dataclass(frozen=True)
class _Paired:
    """A sequence of pairs, or of images alone, as one of pairs."""

    images: Any

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        item = self.images[index]
        return tuple(item) if isinstance(item, tuple | list) else (item, 0)


def _as_pairs(given: Any) -> Any:
    return {x: _Paired(y) for x, y in given.items()} if isinstance(given, Mapping) else given


def _find_splits(root: Path) -> dict[str, list[tuple[Path, np.ndarray]]]:
    """A dense data set's `images` lie beside its label maps, which are not photographs."""
    folders, loose = listing.entries(root)
    if not loose and (inner := [x for x in folders if x.name.lower() in ("images", "jpegimages")]):
        _LOG.info("Only the images under %s are read.", inner[0])
        return _find_splits(inner[0])

    def part(folder: Path) -> tuple[Path, np.ndarray]:
        return folder, np.array([*map(os.fsencode, listing.names_under(folder))], bytes)

    splits = {
        name: found
        for name in SPELLINGS
        if (found := [x for y in folders if split_in(y.name) == name and len((x := part(y))[1])])
    }
    if not splits or (not loose and len(folders) == 1):
        if not len((whole := part(root))[1]):
            raise UserError(f"There are no images under {root}.")
        return {"train": [whole]}
    others = [x for x in folders if not split_in(x.name) and any(listing.names_under(x))]
    if "train" not in splits and (loose or others):
        own = root, np.array([os.fsencode(x.name) for x in loose], bytes)
        return {"train": [own, *map(part, others)], **splits}
    if ignored := [x.name for x in (*others, *loose)]:
        _LOG.warning("Ignored in %s, as outside any split: %s.", root, abridged(ignored))
    return splits
