"""Serves a table's labelled rows as a data set, which does not depend on the rows' order."""

import dataclasses
import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from vit_jax.data.layouts.class_folders.folders import HELD_OUT_FRACTION, held_out
from vit_jax.data.layouts.folder_names import SPELLINGS, SPLIT_NAMES, rarer_split
from vit_jax.data.layouts.tables.image_lookup import base_names
from vit_jax.data.layouts.tables.table import Text, hash_cells, iter_cells
from vit_jax.data.layouts.tables.targets import Targets
from vit_jax.data.source import Encoded, Split, select
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold


class Images(NamedTuple):
    """The images of a table's rows.

    Attributes:
      names: each row's path, or its name within a shard.
      read: maps a row to its image's bytes, and a name for messages.
      file: maps a row to the file that holds its image.
      stored_at: maps some rows to their `Split.stored_at`, if the images lie in shards.
    """

    names: Text
    read: Callable[[int], tuple[bytes, str]]
    file: Callable[[int], Path]
    stored_at: Callable[[np.ndarray], np.ndarray] | None = None


class TableDataset:
    """A `Dataset` whose labels come from tables.

    With one class for each image, it has the same order, hold-out and fingerprints as class folders
    with the same names. `splits` has each split's rows, and `groups` each row's group, if known.
    """

    reads_columns = True

    def __init__(
        self,
        layout: str,
        images: Images,
        targets: Targets,
        splits: Mapping[str, np.ndarray],
        groups: Text | None,
        possible_groups: Mapping[str, np.ndarray],
    ) -> None:
        self.layout, self.problem = layout, targets.problem
        self.classes, self.ordered = targets.classes, targets.ordered
        self._images, self._targets = images, targets
        self._digests = _digests(images.names, targets)
        self._groups = None if groups is None else _number_groups(groups)
        self._possible_groups = possible_groups
        self._strata = np.zeros(len(targets.values), np.int32)
        for rows in splits.values():  # So that the test labels have no say in the training order.
            self._strata[rows] = targets.take(rows).strata()
        splits = {name: self._shuffle(rows) for name, rows in splits.items()}
        self.holds_out = "train" in splits and not {"test", "validation"} & {*splits}
        self.split_names = (*splits, "test") if self.holds_out else tuple(splits)
        if self.holds_out:
            whole = splits["all"] = splits["train"]
            held = self._held_out(whole)
            splits |= {"train": whole[~held], "test": whole[held]}
        self._splits = {name: self._interleave(rows) for name, rows in splits.items()}
        if "validation" in splits:
            self._splits["val"] = self._splits["valid"] = self._splits["validation"]

    def split(self, spec: str) -> Split:
        """Returns a split or a slice. Classes are spread evenly, so every slice is stratified."""
        rows = self._rows(spec)
        targets = self._targets.take(rows)
        read, stored_at = self._images.read, self._images.stored_at

        def read_encoded(index: int) -> Encoded:
            return Encoded(*read(int(rows[index])), targets.label(index))

        digest = hashlib.sha256(self._digests[rows].data)
        if self.problem != "single_label":
            digest.update(repr(self.classes).encode() + targets.values.tobytes())
        return dataclasses.replace(
            Split.of_encoded(spec, len(rows), read_encoded, digest.hexdigest()),
            class_sizes=targets.class_sizes(),
            read_label=targets.label,
            groups=None if self._groups is None else self._groups[rows],
            stored_at=stored_at and functools.partial(stored_at, rows),
        )

    def possible_groups(self, spec: str) -> dict[str, np.ndarray]:
        """Returns the columns that look like groups, such as `patient_id`, by their headings.

        A group is some images that should stay in one split. Each column has a number for every
        image of the split, in its order. Numbers can be compared across splits, and a blank is -1.
        There are none if the config key `group_column` is set, even to `none`.
        """
        rows = self._rows(spec) if self._possible_groups else None
        return {heading: numbers[rows] for heading, numbers in self._possible_groups.items()}

    def paths(self, spec: str) -> Callable[[int], Path]:
        """Returns a function from an index in a split to the file that holds the image."""
        rows = self._rows(spec)
        return lambda index: self._images.file(int(rows[index]))

    def overlap(self, first: str, second: str) -> int:
        """Returns the number of images that two splits have in common."""
        return len(np.intersect1d(self._rows(first), self._rows(second)))

    def evaluation_split(self) -> str:
        """Returns `test` if there is one, and otherwise `validation`."""
        others = [name for name in self.split_names if name not in SPELLINGS]
        scored = [name for name in others if "test" in name or "val" in name or rarer_split(name)]
        if self.holds_out and scored:
            raise UserError(
                f"The table has a split called {scored[0]}. Set pp.test={scored[0]} to score on "
                "it, or pp.test=test to score on a tenth of train."
            )
        for name in ("test", "validation"):
            if name in self._splits:
                return name
        raise UserError(
            f"None of the splits {abridged(self.split_names)} is one of {', '.join(SPLIT_NAMES)}; "
            "name them with pp.train and pp.test, or eval's --split."
        )

    def _rows(self, spec: str) -> np.ndarray:
        if spec in self._splits:
            return self._splits[spec]
        splits = {name: rows.data for name, rows in self._splits.items()}
        return np.array(select(spec.lower(), splits), np.int32)

    def _sort_keys(self, rows: np.ndarray) -> np.ndarray:
        """Returns the first 8 bytes of each row's digest, as a number to sort by."""
        return self._digests.view(">u8")[::4][rows].astype(np.uint64)

    def _shuffle(self, rows: np.ndarray) -> np.ndarray:
        """Sorts rows by stratum, and within a stratum by digest, which looks random."""
        return rows[np.lexsort((self._sort_keys(rows), self._strata[rows]))].astype(np.int32)

    def _interleave(self, rows: np.ndarray) -> np.ndarray:
        """Reorders shuffled rows so that each stratum is spread evenly through them."""
        ranks, sizes = _ranks(self._strata[rows])
        return rows[np.lexsort((self._sort_keys(rows), (ranks + 0.5) / sizes))]

    def _held_out(self, rows: np.ndarray) -> np.ndarray:
        """Returns a mask of a tenth of each stratum of the shuffled rows, in whole groups."""
        if self._groups is None:
            ranks, _ = _ranks(self._strata[rows])
            counts = np.array([held_out(size) for size in np.bincount(self._strata[rows]).tolist()])
            return np.asarray(ranks < counts[self._strata[rows]])
        _, groups, sizes = np.unique(self._groups[rows], return_inverse=True, return_counts=True)
        if len(sizes) < 2:
            raise UserError("All the rows are in one group, so none can be held out.")
        held = np.zeros(len(sizes), bool)
        if self.problem == "single_label":  # A group goes with its rarest class.
            rarity = np.bincount(self._strata[rows]).argsort(kind="stable").argsort()
            strata = np.full(len(sizes), len(rarity))
            np.minimum.at(strata, groups, rarity[self._strata[rows]])
            held = _held_groups(sizes, strata)
        return (held if held.any() else _held_groups(sizes, np.zeros_like(sizes)))[groups]


def _held_groups(sizes: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Marks each stratum's first groups, up to a tenth of its rows: at least one, but not all."""
    order = strata.argsort(kind="stable")
    ranks, counts = _ranks(strata[order])
    before = np.cumsum(sizes[order]) - sizes[order]
    before -= before[np.arange(len(order)) - ranks]
    wanted = np.bincount(strata, sizes)[strata[order]] * HELD_OUT_FRACTION
    held = np.empty(len(order), bool)
    held[order] = ((ranks == 0) | (before + sizes[order] / 2 <= wanted)) & (ranks < counts - 1)
    return held


def _ranks(strata: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's rank within its stratum, and that stratum's size. `strata` is sorted."""
    sizes = np.bincount(strata)
    return np.arange(len(strata)) - (sizes.cumsum() - sizes)[strata], sizes[strata]


def _digests(paths: Text, targets: Targets) -> np.ndarray:
    """Returns a digest of each row's `CLASS/name`, as `FileIndex` does, or else of its name.

    The name is the file's own if those all differ, and otherwise its path below the shared folder.
    """
    ends = pc.min_max(paths).as_py()
    shared_length = os.path.commonprefix([ends["min"], ends["max"]]).rfind("/") + 1  # noqa: RUF071
    hashes = np.sort(hash_cells(base_names(paths)))
    names_differ = (hashes[1:] != hashes[:-1]).all()
    is_single = targets.problem == "single_label"
    folders = [f"/{name}/" for name in targets.classes]
    digests = bytearray()
    labels = targets.values.data if is_single else itertools.repeat(0)
    for path, label in zip(iter_cells(paths), labels, strict=False):
        name = path.rpartition("/")[2] if names_differ else path[shared_length:]
        if is_single:
            _, is_within, within = f"/{path}".partition(folders[label])
            name = folders[label][1:] + (within if is_within else name)
        digests += hashlib.sha256(fold(name).encode(errors="surrogateescape")).digest()
    return np.frombuffer(digests, "S32")


def _number_groups(groups: Text) -> np.ndarray:
    """Numbers the groups in the order of their names' digests, so the first are a random few."""
    encoded = groups.dictionary_encode()
    digests = (hashlib.sha256(name.encode()).digest() for name in iter_cells(encoded.dictionary))
    order = np.fromiter(digests, "S8", len(encoded.dictionary)).argsort().argsort()
    return np.asarray(order[encoded.indices.to_numpy()], np.int32)
