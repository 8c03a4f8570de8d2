"""Keeping decoded images in memory from one epoch to the next."""

import threading
from collections.abc import Callable
from typing import Any

from vit_jax.data.decode import Pixels

Read = Callable[[int], tuple[Pixels, int]]

_BYTES_FOR_AN_ENTRY = 400  # The Python objects around the pixels.


def remembering(read: Read, megabytes: int, processes: int = 1) -> Read:
    """Keeps what it reads until it is full. Epochs are shuffled, so evicting would gain nothing.

    A copy for one of several `processes` starts empty, and has its share of the room.
    """
    return _Remembering(read, megabytes * 10**6, processes)


class _Remembering:
    def __init__(self, read: Read, room: int, processes: int) -> None:
        self._read, self._room, self._share = read, room, room // processes
        self._kept: dict[int, tuple[Pixels, int]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Remembering, (self._read, self._share, 1)

    def __call__(self, index: int) -> tuple[Pixels, int]:
        if index in self._kept:
            return self._kept[index]
        pixels, label = self._read(index)
        size = pixels.nbytes + _BYTES_FOR_AN_ENTRY
        with self._lock:
            if size <= self._room and index not in self._kept:
                pixels.flags.writeable = False
                self._kept[index], self._room = (pixels, label), self._room - size
        return pixels, label
