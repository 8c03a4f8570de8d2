"""From what a table calls its images to their files, a column at a time."""

import filecmp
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
from vit_jax.data.layouts.tables.sheet import Text, distinct, hashes, mask, taken, text_of
from vit_jax.errors import UserError, abridged
from vit_jax.names import printable

_LOG = logging.getLogger(__name__)

MISSING = -1

_CHUNK = 65536


class Files:
    """Image files, known by number. Folders are listed once, which is quicker than a call for each.

    Attributes:
      folders: each from `root`, as "" or "a/b/".
      folder_of, names: for each file, its place in `folders` and its own name.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folders: list[str] = []
        self.folder_of = np.zeros(0, np.int32)
        self.names = text_of([])
        self._is_walked = False

    def walk(self) -> None:
        """Lists all that lies under `root`."""
        if not self._is_walked:
            known, self._is_walked = set(self.folders), True
            self._add({x: _names(names) for x, names in listing.walk(self.root) if x not in known})

    def find(self, names: Text, homes: list[Path], split: str | None) -> np.ndarray:
        """Each name's file, or `MISSING`: by its path from one of `homes`, or else by a search."""
        if pc.any(pc.match_substring(names, "\\")).as_py():
            names = pc.replace_substring(names, "\\", "/")
        found = np.full(len(names), MISSING, np.int32)
        for home in dict.fromkeys(homes):
            if len(left := np.flatnonzero(found == MISSING)):
                found[left] = self._from(home, taken(names, left))
        left = np.flatnonzero((found == MISSING) & mask(pc.not_equal(names, "")))
        if len(left):
            self.walk()
            ours = pc.replace_substring_regex(taken(names, left), r"^\.?/", "")
            found[left] = self._search(ours, split)
        return found

    def paths(self, files: np.ndarray) -> Text:
        """From `root`."""
        return _joined(self.folders, self.folder_of[files], self.names.take(files))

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

    def _from(self, home: Path, names: Text) -> np.ndarray:
        written, which = distinct(folder_parts(names))
        places = [os.path.relpath(home / (x[2:] or "."), self.root) for x in written]
        places = ["" if place == "." else f"{place}/" for place in places]
        new = [x for x in sorted({*places} - {*self.folders}) if os.path.isdir(self.root / x)]  # noqa: PTH112
        self._add({place: _names(listing.scan(self.root / place)[1]) for place in new})
        wanted = set(places)
        pool = np.flatnonzero(np.array([x in wanted for x in self.folders], bool)[self.folder_of])
        if len(pool):
            names = _joined(places, which, last_parts(names))
        return self._match(names, pool, self.paths)

    def _search(self, names: Text, split: str | None) -> np.ndarray:
        """A split keeps to its own folders, since another's images may have the same names."""
        named = [None if x.startswith("../") else split_in(x) or "" for x in self.folders]
        named_with_images = {named[x] for x in np.unique(self.folder_of)}
        own = split if split in named_with_images else "train"

        def among(*splits: str | None) -> np.ndarray:
            fits = np.array([x is not None and (not splits or x in splits) for x in named], bool)
            return self._by_tail(names, np.flatnonzero(fits[self.folder_of]))

        found = among(own, "")
        if own == split or (found != MISSING).all():
            return found
        for other in ("validation", "test"):
            there = among(other)
            if ((there != MISSING) & (found != MISSING)).any():  # Its names start again.
                continue
            found = np.where(found == MISSING, there, found)
        return found

    def _by_tail(self, names: Text, pool: np.ndarray) -> np.ndarray:
        """A name may lack the start of its path, or have that of another machine."""
        found = np.full(len(names), MISSING, np.int32)
        depths = pc.count_substring(names, "/").to_numpy()
        deepest = max((folder.count("/") for folder in self.folders), default=0)
        for depth in np.unique(depths).tolist() if len(pool) else ():
            rows = np.flatnonzero(depths == depth)
            ours = taken(names, rows)
            tails = ["/".join(x.split("/")[-depth - 1 :]) for x in self.folders]

            def ends(files: np.ndarray, tails: list[str] = tails) -> Text:
                return _joined(tails, self.folder_of[files], self.names.take(files))

            found[rows] = self._match(ours, pool, ends)
            cut = max(depth - deepest, 1)  # No longer tail could be the path of a file.
            for count in [cut, *[1] * (depth - cut)] if depth else ():
                if (found[rows] != MISSING).any():
                    break
                ours = pc.list_element(pc.split_pattern(ours, "/", max_splits=count), count)
                found[rows] = self._match(ours, pool, self.paths)
        return found

    def _match(
        self, names: Text, pool: np.ndarray, keys_of: Callable[[np.ndarray], Text]
    ) -> np.ndarray:
        """With the ending or without it, and only then in any letter case."""
        found = np.full(len(names), MISSING, np.int32)
        for loose, bare in ((False, False), (False, True), (True, False), (True, True)):
            left = np.flatnonzero(found == MISSING)
            if not (len(left) and len(pool)):
                break
            chunks = np.array_split(pool, len(pool) // _CHUNK + 1)
            keys = np.concatenate([_keys(keys_of(x), loose, bare) for x in chunks])
            order, ours = keys.argsort(kind="stable"), _keys(taken(names, left), loose, False)
            keys = keys[order]
            first = keys.searchsorted(ours).clip(max=len(keys) - 1)
            hits = keys[first] == ours
            left, first = left[hits], first[hits]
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


def last_parts(paths: Text) -> Text:
    """The files' own names."""
    return _each_part(paths, 1)


def folder_parts(paths: Text) -> Text:
    """After "./", so that a path from the root stays apart from a bare name."""
    return _each_part(paths, 0)


def _each_part(paths: Text, part: int) -> Text:
    chunks = (paths[start : start + _CHUNK] for start in range(0, len(paths) + 1, _CHUNK))
    marked = (pc.binary_join_element_wise("./", chunk, "") for chunk in chunks)
    parts = (pc.split_pattern(chunk, "/", max_splits=1, reverse=True) for chunk in marked)
    return pa.concat_arrays([pc.list_element(chunk, part) for chunk in parts])


def _are_copies(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second) or filecmp.cmp(first, second, shallow=False)
    except OSError as error:
        raise UnreachableError(Path(error.filename or first), error) from error


def _keys(names: Text, loose: bool, bare: bool) -> np.ndarray:
    if bare:
        names = pc.list_element(pc.split_pattern(names, ".", max_splits=1, reverse=True), 0)
    return hashes(pc.utf8_normalize(pc.utf8_lower(names), "NFD") if loose else names)


def _names(names: list[str]) -> Text:
    return pa.array(
        (x if x.isascii() else printable(x) for x in names), pa.string(), size=len(names)
    )


def _joined(folders: list[str], which: np.ndarray, names: Text) -> Text:
    return pc.binary_join_element_wise(_names(folders).take(which), names, "")
