"""Where Parquet's images are unpacked, once for a process and all its loader's workers."""

import contextlib
import fcntl
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from vit_jax.data import open_file_limit
from vit_jax.errors import UserError
from vit_jax.io.files import cache_folder


class Scratch:
    """Two nameless files, which the system frees however the processes end.

    One, in the cache folder, has groups of images. The other lists those groups and is the lock,
    so it lies on this machine. A copy in a worker opens both by their `links`.
    """

    def __init__(self, links: tuple[str, ...] = ()) -> None:
        self._links, self._lock = links, threading.Lock()
        self._files: list[IO[bytes]] = []
        self._offsets: dict[str, np.ndarray] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        with self._opened() as files:
            return Scratch, (tuple(f"/proc/{os.getpid()}/fd/{x.fileno()}" for x in files),)

    def read(self, group: str, place: int, images: Iterator[bytes]) -> bytes:
        """One of a group's `images`, which are gone through only if no process has done so yet."""
        if group not in self._offsets:
            with self._opened() as (data, index):
                fcntl.lockf(index, fcntl.LOCK_EX)
                try:
                    self._unpack(group, images, data, index)
                finally:
                    fcntl.lockf(index, fcntl.LOCK_UN)
        start, stop = self._offsets[group][place : place + 2].tolist()
        return os.pread(self._files[0].fileno(), stop - start, start)

    def _unpack(
        self, group: str, images: Iterator[bytes], data: IO[bytes], index: IO[bytes]
    ) -> None:
        while index.tell() < os.fstat(index.fileno()).st_size:
            self._offsets.update(pickle.load(index))
        if group not in self._offsets:
            try:
                offsets = np.cumsum([data.seek(0, os.SEEK_END), *map(data.write, images)])
            finally:  # Even half a group must be out of the buffer before the lock is let go.
                data.flush()
            pickle.dump({group: offsets}, index)
            index.flush()
            self._offsets[group] = offsets

    @contextlib.contextmanager
    def _opened(self) -> Iterator[list[IO[bytes]]]:
        try:
            with self._lock:
                self._files = self._files or self._open()
                yield self._files
        except OSError as error:
            open_file_limit.raise_if_exhausted(error)
            raise UserError(
                f"Can't unpack Parquet's images into {cache_folder()}: {error.strerror}. "
                "VIT_JAX_CACHE names another folder."
            ) from error

    def _open(self) -> list[IO[bytes]]:
        files: list[IO[bytes]] = [open(link, "r+b") for link in self._links]  # noqa: PTH123, SIM115
        if not files:
            cache_folder().mkdir(parents=True, exist_ok=True)
            files = [tempfile.TemporaryFile(dir=x) for x in (cache_folder(), None)]  # noqa: SIM115
        for file in files:
            weakref.finalize(self, file.close)
        return files
