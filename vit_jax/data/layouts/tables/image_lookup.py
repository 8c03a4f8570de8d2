"""Finds the image files that a table's names stand for, a whole column at a time."""

import filecmp
import itertools
import logging
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vit_jax.data.damage import UnreachableError
from vit_jax.data.layouts import listing
from vit_jax.data.layouts.folder_names import split_in
from vit_jax.data.layouts.tables.table import (
    Table,
    Text,
    factorize,
    hash_cells,
    take_rows,
    to_mask,
    to_text,
)
from vit_jax.errors import UserError, abridged
from vit_jax.names import printable

_LOG = logging.getLogger(__name__)

MISSING = -1  # The file number of a name that fits no file.
_CHUNK = 65536


class ImageLookup:
    """Numbers the image files. It lists each folder once, which is quicker than asking by file.

    Attributes:
      root: the `image_folder` if that key is set, and otherwise the data set's folder.
      folders: the folders listed so far, relative to `root`, as "" or "a/b/".
      folder_of: each file's index in `folders`.
      names: each file's own name.
    """

    def __init__(self, data_root: Path, image_folder: str | None) -> None:
        self.root = self._data_root = data_root
        if image_folder:
            given = Path(image_folder).expanduser()
            self.root = data_root / given if (data_root / given).is_dir() else given
            if not self.root.is_dir():
                raise UserError(f"The image_folder {given} is no folder, here or in {data_root}.")
        self.folders: list[str] = []
        self.folder_of = np.zeros(0, np.int32)
        self.names = to_text([])
        self._is_walked = False

    def walk(self) -> None:
        """Lists every folder under `root`."""
        if not self._is_walked:
            known, listed = set(self.folders), listing.walk(self.root)
            self._add({folder: _to_arrow(names) for folder, names in listed if folder not in known})
            self._is_walked = True

    def find(self, table: Table, names: Text | None = None, split: str | None = None) -> np.ndarray:
        """Returns each name's file number, or `MISSING`. The table gives the default arguments.

        A name is a path from the table's folder or from `root`, or else the end of a file's path.
        """
        names = table.images if names is None else names
        starts = [table.path.parent, self.root] if self.root == self._data_root else [self.root]
        if pc.any(pc.match_substring(names, "\\")).as_py():
            names = pc.replace_substring(names, "\\", "/")
        found = np.full(len(names), MISSING, np.int32)
        for start in dict.fromkeys(starts):
            if len(left := np.flatnonzero(found == MISSING)):
                found[left] = self._find_from(start, take_rows(names, left))
        left = np.flatnonzero((found == MISSING) & to_mask(pc.not_equal(names, "")))
        if len(left):
            self.walk()
            wanted = pc.replace_substring_regex(take_rows(names, left), r"^\.?/", "")
            found[left] = self._search(wanted, split or table.split)
        return found

    def paths(self, files: np.ndarray) -> Text:
        """Returns the paths of some numbered files, relative to `root`."""
        return _join_paths(self.folders, self.folder_of[files], self.names.take(files))

    def report_unused(self, used: np.ndarray) -> None:
        """Logs the images under `root` that have no label."""
        unused = np.array([not x.startswith("../") for x in self.folders], bool)[self.folder_of]
        unused[used] = False
        if self._is_walked and unused.any():
            places = {self.folders[x].split("/")[0] or "." for x in set(self.folder_of[unused])}
            _LOG.warning(
                "%d image(s) in %s have no label, so they are never trained on or scored.",
                unused.sum(),
                abridged([str(self.root / place) for place in sorted(places)], 3),
            )

    def _add(self, listed: dict[str, Text]) -> None:
        numbers = np.arange(len(listed), dtype=np.int32) + len(self.folders)
        self.folders += listed
        self.folder_of = np.append(self.folder_of, numbers.repeat([*map(len, listed.values())]))
        self.names = pa.concat_arrays([self.names, *listed.values()]) if listed else self.names

    def _find_from(self, start: Path, names: Text) -> np.ndarray:
        """Finds names that are paths from `start`, and lists only the folders that they name."""
        written, which = factorize(folder_parts(names))
        folders = [os.path.relpath(start / (x[2:] or "."), self.root) for x in written]
        folders = ["" if folder == "." else f"{folder}/" for folder in folders]
        wanted = set(folders)
        new = [x for x in sorted(wanted - set(self.folders)) if os.path.isdir(self.root / x)]  # noqa: PTH112
        self._add({folder: _to_arrow(listing.scan(self.root / folder)[1]) for folder in new})
        pool = np.flatnonzero(np.array([x in wanted for x in self.folders], bool)[self.folder_of])
        if len(pool):
            names = _join_paths(folders, which, base_names(names))
        return self._match(names, pool, self.paths)

    def _search(self, names: Text, split: str | None) -> np.ndarray:
        """Searches a split's own folders first, since another's images may have the same names."""
        # Each folder's split is "" if its path names none, and None if it is outside the root.
        split_of = [None if x.startswith("../") else split_in(x) or "" for x in self.folders]
        splits_with_images = {split_of[x] for x in np.unique(self.folder_of)}
        own = split if split in splits_with_images else "train"

        def among(*splits: str | None) -> np.ndarray:
            fits = np.array([x is not None and x in splits for x in split_of], bool)
            return self._find_by_tail(names, np.flatnonzero(fits[self.folder_of]))

        found = among(own, "")
        if own == split or (found != MISSING).all():
            return found
        for other in ("validation", "test"):
            there = among(other)
            reuses_names = ((there != MISSING) & (found != MISSING)).any()
            if not reuses_names:
                found = np.where(found == MISSING, there, found)
        return found

    def _find_by_tail(self, names: Text, pool: np.ndarray) -> np.ndarray:
        """Finds names among the files in `pool`, by the ends of their paths.

        If no name is found, we drop the names' leading folders, which may be another machine's.
        """
        found = np.full(len(names), MISSING, np.int32)
        depths = pc.count_substring(names, "/").to_numpy()
        deepest = max((folder.count("/") for folder in self.folders), default=0)
        for depth in np.unique(depths).tolist() if len(pool) else ():
            rows = np.flatnonzero(depths == depth)
            wanted = take_rows(names, rows)
            tails = ["/".join(x.split("/")[-depth - 1 :]) for x in self.folders]

            def ends(files: np.ndarray, tails: list[str] = tails) -> Text:
                return _join_paths(tails, self.folder_of[files], self.names.take(files))

            found[rows] = self._match(wanted, pool, ends)
            while depth and (found[rows] == MISSING).all():
                count = max(depth - deepest, 1)  # A deeper path could not be a file's.
                wanted = pc.list_element(pc.split_pattern(wanted, "/", max_splits=count), count)
                found[rows] = self._match(wanted, pool, self.paths)
                depth -= count
        return found

    def _match(
        self, names: Text, pool: np.ndarray, keys_of: Callable[[np.ndarray], Text]
    ) -> np.ndarray:
        """Matches names to the files in `pool`, whose own names `keys_of` gives.

        It tries them as they are, then without the files' endings, and then in any letter case.
        """
        found = np.full(len(names), MISSING, np.int32)
        for any_case, no_ending in itertools.product((False, True), repeat=2):
            left = np.flatnonzero(found == MISSING)
            if not (len(left) and len(pool)):
                break
            chunks = np.array_split(pool, len(pool) // _CHUNK + 1)
            keys = np.concatenate([_hash_names(keys_of(x), any_case, no_ending) for x in chunks])
            wanted = _hash_names(take_rows(names, left), any_case, no_ending=False)
            order = keys.argsort(kind="stable")
            keys = keys[order]
            first = keys.searchsorted(wanted).clip(max=len(keys) - 1)
            hits = keys[first] == wanted
            left, first = left[hits], first[hits]
            # A name may fit several files only if they are copies of each other.
            twins = np.flatnonzero(keys[1:] == keys[:-1])
            twins = twins[np.isin(keys[twins], keys[first])] if len(twins) else twins
            for twin in twins[order[twins].argsort()]:
                both = self.paths(pool[order[twin : twin + 2]]).to_pylist()
                if not _are_copies(*(self.root / path for path in both)):
                    name = names[left[(keys[first] == keys[twin]).argmax()]].as_py()
                    raise UserError(
                        f"The image {name!r} may be {' or '.join(both)} in {self.root}; give its "
                        "whole path in the table, or set image_folder."
                    )
            found[left] = pool[order[first]]
        return found


def base_names(paths: Text) -> Text:
    """Returns what follows each path's last slash."""
    return _split_paths(paths, 1)


def folder_parts(paths: Text) -> Text:
    """Returns "./" and each path's folder. The prefix tells `/a.png` from `a.png`."""
    return _split_paths(paths, 0)


def _split_paths(paths: Text, part: int) -> Text:
    chunks = (paths[start : start + _CHUNK] for start in range(0, len(paths) + 1, _CHUNK))
    marked = (pc.binary_join_element_wise("./", chunk, "") for chunk in chunks)
    parts = (pc.split_pattern(chunk, "/", max_splits=1, reverse=True) for chunk in marked)
    return pa.concat_arrays([pc.list_element(chunk, part) for chunk in parts])


def _are_copies(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second) or filecmp.cmp(first, second, shallow=False)
    except OSError as error:
        raise UnreachableError(Path(error.filename or first), error) from error


def _hash_names(names: Text, any_case: bool, no_ending: bool) -> np.ndarray:
    if no_ending:
        names = pc.list_element(pc.split_pattern(names, ".", max_splits=1, reverse=True), 0)
    return hash_cells(pc.utf8_normalize(pc.utf8_lower(names), "NFD") if any_case else names)


def _to_arrow(names: list[str]) -> Text:
    return pa.array(
        (x if x.isascii() else printable(x) for x in names), pa.string(), size=len(names)
    )


def _join_paths(folders: list[str], which: np.ndarray, names: Text) -> Text:
    """Returns `folders[which[i]] + names[i]` for each name."""
    return pc.binary_join_element_wise(_to_arrow(folders).take(which), names, "")
