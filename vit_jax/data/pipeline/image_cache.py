"""Keeps decoded images in memory from one epoch to the next."""

import threading
from collections.abc import Callable
from typing import Any

from vit_jax.data.pixel_range import Pixels

Read = Callable[[int], tuple[Pixels, int]]

_ENTRY_OVERHEAD = 400  # Bytes of the Python objects around the pixels.


class CachedReader:
    """Caches what `read` returns until it is full. Epochs are shuffled, so evicting gains nothing.

    A copy that is pickled for one of several `processes` starts empty, with its share of the room.
    """

    def __init__(self, read: Read, max_bytes: int, processes: int = 1) -> None:
        self._read, self._room, self._share = read, max_bytes, max_bytes // processes
        self._cache: dict[int, tuple[Pixels, int]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedReader, (self._read, self._share)

    def __call__(self, index: int) -> tuple[Pixels, int]:
        """Returns an image and its label, from the cache if they are there."""
        if index in self._cache:
            return self._cache[index]
        pixels, label = self._read(index)
        size = pixels.nbytes + _ENTRY_OVERHEAD
        with self._lock:
            if size <= self._room and index not in self._cache:
                pixels.flags.writeable = False
                self._cache[index] = pixels, label
                self._room -= size
        return pixels, label
