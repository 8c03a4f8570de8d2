"""Defines `FileIndex`, a list of labelled image files that takes tens of bytes for each."""

import bisect
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vit_jax.data.layouts.folder_names import ROBOFLOW_MARK
from vit_jax.names import fold

_DIGEST = np.dtype("S32")


class FileIndex:
    """Image files and their classes, numbered by row in the order in which they were added.

    Rows are shuffled by a digest of the class folder's name and the path within it. The order looks
    random, and moving the data does not change it.
    """

    def __init__(self) -> None:
        self._folders: list[tuple[Path, np.ndarray, int]] = []
        self._starts = [0]
        self._digests = bytearray()

    def add(self, folder: Path, names: np.ndarray, label: int, *, named: bool = True) -> np.ndarray:
        """Adds a folder's files, and returns their rows shuffled. `named` digests its name too."""
        prefix = folder.name if named else ""
        keys = (fold(f"{prefix}/{os.fsdecode(name)}") for name in names.tolist())
        digests = b"".join(
            hashlib.sha256(k.encode(errors="surrogateescape")).digest() for k in keys
        )
        self._digests += digests
        self._folders.append((folder, names, label))
        self._starts.append(self._starts[-1] + len(names))
        return self._starts[-2] + np.frombuffer(digests, _DIGEST).argsort(kind="stable")

    def __getitem__(self, row: int) -> tuple[Path, int]:
        """Returns a file's path and class."""
        place = bisect.bisect_right(self._starts, row) - 1
        folder, names, label = self._folders[place]
        return folder / os.fsdecode(names[row - self._starts[place]]), label

    def labels(self, rows: np.ndarray) -> np.ndarray:
        """Returns each row's class."""
        of_folders = np.array([label for _, _, label in self._folders], np.int32)
        return of_folders.repeat(np.diff(self._starts))[rows]

    def roboflow_sources(self) -> np.ndarray | None:
        """Numbers each row's source, if some are Roboflow's augmented versions of the same one."""
        mark = ROBOFLOW_MARK.encode()
        if not any(mark in names.tobytes() for _, names, _ in self._folders):
            return None
        numbers: dict[tuple[int, bytes], int] = {}
        keys = [
            (label, name.partition(mark)[0])
            for _, names, label in self._folders
            for name in names.tolist()
        ]
        sources = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int32)
        return sources if len(numbers) < len(keys) else None

    def interleave(self, classes: Sequence[np.ndarray]) -> np.ndarray:
        """Merges the rows of several classes, so that each is spread evenly."""
        rows = np.concatenate(classes)
        places = np.concatenate([(np.arange(len(x)) + 0.5) / max(len(x), 1) for x in classes])
        return rows[np.lexsort((self._digests_of(rows), places))]

    def fingerprint(self, rows: np.ndarray) -> str:
        """Returns a hash that changes if the rows' names, classes or order do."""
        return hashlib.sha256(self._digests_of(rows).data).hexdigest()

    def _digests_of(self, rows: np.ndarray) -> np.ndarray:
        return np.frombuffer(self._digests, _DIGEST)[rows]
