"""Keeping decoded images in memory from one epoch to the next."""

import threading
from collections.abc import Callable

from vit_jax.data.decode import Pixels

Read = Callable[[int], tuple[Pixels, int]]

_BYTES_FOR_AN_ENTRY = 400  # The Python objects around the pixels.


def remembering(read: Read, megabytes: int) -> Read:
    """Keeps what it reads until it is full. Epochs are shuffled, so evicting would gain nothing."""
    kept: dict[int, tuple[Pixels, int]] = {}
    room, lock = megabytes * 10**6, threading.Lock()

    def read_once(index: int) -> tuple[Pixels, int]:
        nonlocal room
        if index in kept:
            return kept[index]
        pixels, label = read(index)
        size = pixels.nbytes + _BYTES_FOR_AN_ENTRY
        with lock:
            if size <= room and index not in kept:
                pixels.flags.writeable = False
                kept[index], room = (pixels, label), room - size
        return pixels, label

    return read_once
