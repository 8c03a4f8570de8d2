"""Labelled rows as a data set. Nothing in it depends on the order of the rows."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from vit_jax.data.layouts.class_folders.folders import HELD_OUT_FRACTION, held_out
from vit_jax.data.layouts.folder_names import SPELLINGS, SPLIT_NAMES, rarer_split
from vit_jax.data.layouts.tables.files import last_parts
from vit_jax.data.layouts.tables.sheet import Text, each, hashes
from vit_jax.data.layouts.tables.targets import Targets
from vit_jax.data.source import Encoded, Split, select
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold


class Images(NamedTuple):
    """Each row's path or name; its bytes and a name for messages; and the file that they are in.

    If they lie in shards, `stored_at` gives `Split.stored_at` for some rows.
    """

    names: Text
    read: Callable[[int], tuple[bytes, str]]
    file: Callable[[int], Path]
    stored_at: Callable[[np.ndarray], np.ndarray] | None = None


class TableDataset:
    """One class for each image gives the order, hold-out and fingerprints of class folders."""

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
        self._groups = None if groups is None else _numbered(groups)
        self._possible_groups = possible_groups
        self._strata = np.zeros(len(targets.values), np.int32)
        for rows in splits.values():  # So that the test labels have no say in the training order.
            self._strata[rows] = targets.take(rows).strata()
        splits = {name: self._shuffled(rows) for name, rows in splits.items()}
        self.holds_out = "train" in splits and not {"test", "validation"} & {*splits}
        if self.holds_out:
            whole = splits["all"] = splits["train"]
            held = self._held_out(whole)
            splits |= {"train": whole[~held], "test": whole[held]}
        self.split_names = tuple(name for name in splits if name != "all" or not self.holds_out)
        self._splits = {name: self._interleaved(rows) for name, rows in splits.items()}
        if "validation" in splits:
            self._splits["val"] = self._splits["valid"] = self._splits["validation"]

    def split(self, spec: str) -> Split:
        """Classes are spread evenly through a split, so every slice of it is stratified."""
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
            class_sizes=targets.sizes(),
            read_label=targets.label,
            groups=None if self._groups is None else self._groups[rows],
            stored_at=stored_at and functools.partial(stored_at, rows),
        )

    def possible_groups(self, spec: str) -> dict[str, np.ndarray]:
        """Returns the columns that look like groups, such as `patient_id`, by their headings.

        Each has a number for every image of the split, in its order. Numbers can be compared across
        splits, and a blank is -1. There are none if `group_column` is set, even to `none`.
        """
        rows = self._rows(spec) if self._possible_groups else None
        return {heading: numbers[rows] for heading, numbers in self._possible_groups.items()}

    def paths(self, spec: str) -> Callable[[int], Path]:
        """From an index in a split to the file that holds the image."""
        rows = self._rows(spec)
        return lambda index: self._images.file(int(rows[index]))

    def overlap(self, first: str, second: str) -> int:
        """The number of images that two splits have in common."""
        return len(np.intersect1d(self._rows(first), self._rows(second)))

    def evaluation_split(self) -> str:
        """`test` if there is one, and otherwise `validation`."""
        others = [name for name in self.split_names if name not in SPELLINGS]
        if self.holds_out and (
            scored := [x for x in others if "test" in x or "val" in x or rarer_split(x, ())]
        ):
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

    def _keys(self, rows: np.ndarray) -> np.ndarray:
        return self._digests.view(">u8")[::4][rows].astype(np.uint64)

    def _shuffled(self, rows: np.ndarray) -> np.ndarray:
        """By stratum, and within one by digest."""
        return rows[np.lexsort((self._keys(rows), self._strata[rows]))].astype(np.int32)

    def _interleaved(self, rows: np.ndarray) -> np.ndarray:
        ranks, sizes = _ranks(self._strata[rows])
        return rows[np.lexsort((self._keys(rows), (ranks + 0.5) / sizes))]

    def _held_out(self, rows: np.ndarray) -> np.ndarray:
        if self._groups is None:
            ranks, sizes = _ranks(self._strata[rows])
            kinds, which = np.unique(sizes, return_inverse=True)
            return np.asarray(ranks < np.array([*map(held_out, kinds.tolist())])[which])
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
    """In each stratum, the first groups up to a tenth of its rows: one at least, but never all."""
    order = strata.argsort(kind="stable")
    ranks, counts = _ranks(strata[order])
    before = np.cumsum(sizes[order]) - sizes[order]
    before -= before[np.arange(len(order)) - ranks]
    wanted = np.bincount(strata, sizes)[strata[order]] * HELD_OUT_FRACTION
    held = np.empty(len(order), bool)
    held[order] = ((ranks == 0) | (before + sizes[order] / 2 <= wanted)) & (ranks < counts - 1)
    return held


def _ranks(strata: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For sorted strata, each row's place in its own, and that one's size."""
    sizes = np.bincount(strata)
    return np.arange(len(strata)) - (sizes.cumsum() - sizes)[strata], sizes[strata]


def _digests(paths: Text, targets: Targets) -> np.ndarray:
    """Of the class and the name within its folder, as in `FileIndex`, or else of the name."""
    ends = pc.min_max(paths).as_py()
    pairs = zip(ends["min"].split("/")[:-1], ends["max"].split("/")[:-1], strict=False)
    common = sum(len(x) + 1 for x, _ in itertools.takewhile(lambda x: x[0] == x[1], pairs))
    own = np.sort(hashes(last_parts(paths)))
    are_apart = (own[1:] != own[:-1]).all()
    is_single = targets.problem == "single_label"
    folders = [f"/{name}/" for name in targets.classes]
    digests = bytearray()
    labels = targets.values.data if is_single else itertools.repeat(0)
    for path, label in zip(each(paths), labels, strict=False):
        name = path.rpartition("/")[2] if are_apart else path[common:]
        if is_single:
            _, is_within, within = f"/{path}".partition(folders[label])
            name = folders[label][1:] + (within if is_within else name)
        digests += hashlib.sha256(fold(name).encode(errors="surrogateescape")).digest()
    return np.frombuffer(digests, "S32")


def _numbered(groups: Text) -> np.ndarray:
    """In the order of the names' digests, so the first few are a random few."""
    encoded = groups.dictionary_encode()
    digests = (hashlib.sha256(name.encode()).digest() for name in each(encoded.dictionary))
    order = np.fromiter(digests, "S8", len(encoded.dictionary)).argsort().argsort()
    return np.asarray(order[encoded.indices.to_numpy()], np.int32)
