"""Shares memory with worker processes: the pickled function that they run, and the batches.

Both lie in nameless files in memory. Those take no room in /dev/shm, and the system frees them
however the processes end.
"""

import ctypes
import io
import itertools
import mmap
import os
import pickle
import types
from typing import Any

import cloudpickle
import numpy as np

# For each array of a batch: its name, the shape of a row, and its type.
Layout = tuple[tuple[str, tuple[int, ...], str], ...]

_ALIGNMENT = 64  # With it, JAX's CPU devices need no copy.
_CLOSE_ON_EXEC = 1


class TooLargeError(Exception):
    """An object pickles to more bytes than may be copied."""


class Memory:
    """One file in memory, which grows as needed. Its pages are reused, so few ever fault."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.file = io.FileIO(_new_file() if descriptor is None else descriptor, "r+")
        self._map: mmap.mmap | None = None

    def close(self) -> None:
        """Closes the file. Arrays that lie in it stay valid."""
        self.file.close()
        self._map = None

    def arrays(self, layout: Layout, rows: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Returns the file as one buffer, and a batch's arrays as views that keep it alive."""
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
        """Pickles `work` within `limit` bytes, and returns the sizes that `load` needs."""
        pickler = _Pickler(self.file, limit)
        pickler.dump(work)
        sizes = [self.file.tell(), *(x.nbytes for x in pickler.buffers)]
        for buffer, start in zip(pickler.buffers, _starts(sizes)[1:], strict=False):
            self.file.seek(start)
            _write(self.file, buffer)
        return sizes

    def load(self, sizes: list[int]) -> Any:
        """Unpickles what `dump` wrote. Its arrays are not copied, so all workers share them."""
        whole = memoryview(mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_COPY))
        text, *buffers = (whole[x : x + n] for x, n in zip(_starts(sizes), sizes, strict=False))
        return pickle.loads(text, buffers=buffers)


def layout_of(arrays: dict[str, np.ndarray]) -> Layout:
    """Returns the layout of a batch's arrays, which doesn't depend on their number of rows."""
    return tuple((name, x.shape[1:], x.dtype.str) for name, x in arrays.items())


class _Pickler(cloudpickle.Pickler):
    """Pickles within a size limit. It copies a script's functions, so no worker runs the script."""

    def __init__(self, file: io.FileIO, limit: float) -> None:
        self.buffers: list[memoryview] = []
        self._file, self._room = file, limit
        writer = types.SimpleNamespace(write=self._write)
        super().__init__(writer, protocol=5, buffer_callback=self._set_aside)

    def reducer_override(self, thing: Any) -> Any:
        """Pickles a memory-mapped array as its file's name, without its contents."""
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


def _new_file() -> int:
    """Calls the C library's `memfd_create`, because conda's Python has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"vit_jax", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _write(file: io.FileIO, data: memoryview) -> None:
    while data:
        data = data[file.write(data) :]


def _starts(sizes: list[int]) -> list[int]:
    """Returns the aligned offset of each part, and then the end of the last."""
    return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
