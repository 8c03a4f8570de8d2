"""What a loader shares with its worker processes: the work, and each batch's arrays.

Both lie in nameless files in memory. Those take no room in /dev/shm, and the system frees them
however the processes end.
"""

import ctypes
import io
import mmap
import os
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

# For each array of a batch: its name, the shape of a row, and its type.
Layout = tuple[tuple[str, tuple[int, ...], str], ...]

_ALIGNMENT = 64  # With it, JAX's CPU devices need no copy.
_CLOSE_ON_EXEC = 1


class TooLargeError(Exception):
    """The work is more than may be copied."""


class Memory:
    """One file, which grows as it must. Its pages are reused, so few ever fault."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.file = io.FileIO(_new_file() if descriptor is None else descriptor, "r+")
        self._map: mmap.mmap | None = None

    def close(self) -> None:
        """Arrays that lie in it stay valid."""
        self.file.close()
        self._map = None

    def arrays(self, layout: Layout, rows: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """A batch's arrays, and before them the one that they and all their views keep alive."""
        sizes = [rows * np.dtype((kind, shape)).itemsize for _, shape, kind in layout]
        *starts, end = _starts(sizes)
        if self._map is None or len(self._map) < end:
            os.posix_fallocate(self.file.fileno(), 0, end)  # Unlike `truncate`, it never shrinks.
            self._map = mmap.mmap(self.file.fileno(), end)
        whole = np.frombuffer(self._map, np.uint8)
        return whole, {
            name: whole[start : start + size].view(kind).reshape(rows, *shape)
            for (name, shape, kind), start, size in zip(layout, starts, sizes, strict=True)
        }

    def dump(self, work: Any, limit: float) -> list[int]:
        """Pickles it, within `limit` bytes. The result is for `load`."""
        pickler = _Pickler(self.file, limit)
        pickler.dump(work)
        sizes = [self.file.tell(), *(x.nbytes for x in pickler.buffers)]
        for buffer, start in zip(pickler.buffers, _starts(sizes)[1:], strict=False):
            self.file.seek(start)
            _write(self.file, buffer)
        return sizes

    def load(self, sizes: list[int]) -> Any:
        """The arrays in the work are not copied, so all the workers share them."""
        whole = memoryview(mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_COPY))
        text, *buffers = (whole[x : x + n] for x, n in zip(_starts(sizes), sizes, strict=False))
        return pickle.loads(text, buffers=buffers)


def layout_of(arrays: dict[str, np.ndarray]) -> Layout:
    """It is the same for any rows of one batch."""
    return tuple((name, x.shape[1:], x.dtype.str) for name, x in arrays.items())


class _Pickler(cloudpickle.Pickler):
    """It copies the code of scripts, notebooks and closures, so a worker runs none of those."""

    def __init__(self, file: io.FileIO, limit: float) -> None:
        self.buffers: list[memoryview] = []
        self._file, self._room = file, limit
        super().__init__(_Writer(self._write), protocol=5, buffer_callback=self._set_aside)

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, np.memmap) and isinstance(thing.base, mmap.mmap) and thing.mode != "c":
            where = thing.offset, thing.shape, "C" if thing.flags.c_contiguous else "F"
            return np.memmap, (thing.filename, thing.dtype, "r", *where)
        if hasattr(type(thing), "nbytes") and thing.nbytes > self._room:  # Before any is copied.
            raise TooLargeError
        return super().reducer_override(thing)

    def _spend(self, data: memoryview) -> memoryview:
        self._room -= data.nbytes
        if self._room < 0:
            raise TooLargeError
        return data

    def _write(self, data: Any) -> None:
        _write(self._file, self._spend(memoryview(data)))

    def _set_aside(self, buffer: pickle.PickleBuffer) -> None:
        self.buffers.append(self._spend(buffer.raw()))


class _Writer:
    def __init__(self, write: Callable[[Any], None]) -> None:
        self.write = write


def _new_file() -> int:
    """A Python that was built for an old C library, as conda's are, has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"vit_jax", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _write(file: io.FileIO, data: memoryview) -> None:
    while data:
        data = data[file.write(data) :]


def _starts(sizes: list[int]) -> list[int]:
    """Where each of some parts starts, and where they end."""
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + size + -size % _ALIGNMENT)
    return starts
