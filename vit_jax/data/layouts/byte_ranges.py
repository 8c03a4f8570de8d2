"""Reads ranges of bytes from shards, on a disk or in a bucket. No file stays open."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator

from vit_jax.io import storage
from vit_jax.io.storage import Location

ReadRange = Callable[[int, int], bytes]  # Reads up to `length` bytes from `(start, length)`.

_FIRST_BLOCK, _LARGEST_BLOCK = 1 << 18, 1 << 23


class _ReadAhead:
    """Serves reads from a buffered block. Blocks grow for as long as the reads go forward."""

    def __init__(self) -> None:
        self._path: Location | None = None
        self._start, self._block, self._size = 0, b"", _FIRST_BLOCK

    def read(self, path: Location, start: int, length: int) -> bytes:
        offset = start - self._start
        if path != self._path or not 0 <= offset <= len(self._block) + self._size:
            self._path, self._start, self._block, self._size = path, start, b"", _FIRST_BLOCK
        offset = start - self._start
        if offset + length > len(self._block):
            kept = self._block[offset:]
            more = storage.read_range(path, start + len(kept), max(length - len(kept), self._size))
            self._start, self._block, offset = start, kept + more, 0
            self._size = min(2 * self._size, _LARGEST_BLOCK)
        return self._block[offset : offset + length]


_ahead = contextvars.ContextVar[_ReadAhead | None]("read_ahead", default=None)


@contextlib.contextmanager
def in_order() -> Iterator[None]:
    """Makes this thread read shards in large blocks, which pays if it goes forward through them."""
    token = _ahead.set(_ahead.get() or _ReadAhead())
    try:
        yield
    finally:
        _ahead.reset(token)


def is_in_order() -> bool:
    """Returns whether this thread is within `in_order`."""
    return _ahead.get() is not None


@contextlib.contextmanager
def open_file(path: Location) -> Iterator[ReadRange]:
    """Yields a reader of a file's bytes. Outside `in_order`, each read is a request of its own."""
    if ahead := _ahead.get():
        yield functools.partial(ahead.read, path)
    elif storage.is_bucket(path):
        yield functools.partial(storage.read_range, path)
    else:
        with path.open("rb", buffering=0) as file:
            yield lambda start, length: os.pread(file.fileno(), length, start)
