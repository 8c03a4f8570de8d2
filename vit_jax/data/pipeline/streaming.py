"""Trains in an order that goes forward through shards, for storage where a seek is slow.

Each epoch lays the shards end to end in a new order, and cuts that into lanes. A lane fills a few
rows of every batch, from a window of its records that is read in one pass and then shuffled. The
image at each position follows from the seed alone, so a run resumes at any step with no stored
state, and on any number of hosts and workers.
"""

import contextlib
import functools
import math
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from vit_jax.data.layouts import byte_ranges
from vit_jax.data.source import Label, Split
from vit_jax.errors import UserError

Stored = tuple[Any, str, Label]

_MOST_LANES, _SMALLEST_WINDOW = 256, 32
_READERS = 8  # Threads that read windows, in each process.


class StreamOrder:
    """Maps positions to image indices, in batches of `rows`. Repeats fill an epoch's last batch."""

    def __init__(self, shards: list[np.ndarray], rows: int, window: int, seed: int) -> None:
        self._arguments = shards, rows, window, seed
        self._shards, self.rows, self._seed = shards, rows, seed
        self._steps = math.ceil(sum(map(len, shards)) / rows)
        self.lane_rows = math.ceil(rows / min(_MOST_LANES, math.ceil(window / _SMALLEST_WINDOW)))
        self.window_steps = min(math.ceil(window / rows), self._steps)
        self._windows = math.ceil(self._steps / self.window_steps)  # In an epoch.
        self._epoch = functools.lru_cache(3)(self._epoch_order)
        self.window = functools.lru_cache(3 * _MOST_LANES)(self._window)

    def __reduce__(self) -> tuple[Any, ...]:
        return StreamOrder, self._arguments

    def __getitem__(self, position: int) -> int:
        lane, number, turn = self.find(position)
        indices, shuffle = self.window(lane, number)
        return int(indices[shuffle[turn]])

    def find(self, position: int) -> tuple[int, int, int]:
        """Returns a position's lane, the number of that lane's window, and its turn there.

        A position is step * rows + row. A turn is an index into the window's shuffled order.
        """
        step, row = divmod(position, self.rows)
        epoch, step = divmod(step, self._steps)
        number, step = divmod(step, self.window_steps)
        lane, row = divmod(row, self.lane_rows)
        return lane, epoch * self._windows + number, step * self._width(lane) + row

    def _width(self, lane: int) -> int:
        return min(self.lane_rows, self.rows - lane * self.lane_rows)

    def _window(self, lane: int, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a window's indices in their stored order, and the shuffle that gives turns."""
        epoch, first = number // self._windows, number % self._windows * self.window_steps
        width, steps = self._width(lane), min(self.window_steps, self._steps - first)
        start = lane * self.lane_rows * self._steps + first * width
        indices = self._epoch(epoch).take(range(start, start + steps * width), mode="wrap")
        rng = np.random.default_rng([self._seed, 1, lane, number])
        return indices, rng.permutation(len(indices))

    def _epoch_order(self, epoch: int) -> np.ndarray:
        """Returns all the indices, with the shards shuffled and each shard in its stored order."""
        rng = np.random.default_rng([self._seed, 2, epoch])
        indices = np.concatenate([self._shards[n] for n in rng.permutation(len(self._shards))])
        return np.roll(indices, rng.integers(len(indices)))  # Windows end somewhere new.


class WindowReader:
    """Holds each lane's current window, still encoded, and reads the next in the background."""

    def __init__(self, split: Split, order: StreamOrder) -> None:
        assert split.read_stored
        self._split, self._read, self._order = split, split.read_stored, order
        self._held: dict[tuple[int, int], dict[int, Future[dict[int, Stored]]]] = {}
        self._lock, self._pool = threading.Lock(), ThreadPoolExecutor(_READERS)

    def __reduce__(self) -> tuple[Any, ...]:
        return WindowReader, (self._split, self._order)

    def take(self, position: int, copy: int) -> Stored:
        """Returns the image at a position. Each `copy` of a repeated image has its own windows."""
        lane, number, turn = self._order.find(position)
        indices, shuffle = self._order.window(lane, number)
        with self._lock:
            held = self._held.setdefault((lane, copy), {})
            is_half_used = 2 * turn >= len(indices) - 1
            for wanted in (number, number + 1) if is_half_used else (number,):
                if wanted not in held:
                    held[wanted] = self._pool.submit(self._load, lane, wanted)
            for old in [x for x in held if x < number - 1]:
                del held[old]
            window = held.get(number)
        stored = window.result().pop(shuffle[turn], None) if window else None
        return stored or self._read(int(indices[shuffle[turn]]))

    def close(self) -> None:
        """Starts no more reads."""
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _load(self, lane: int, number: int) -> dict[int, Stored]:
        found = {}
        # What fails is read again at its turn, so that the error comes at its own step.
        with byte_ranges.in_order(), contextlib.suppress(UserError, OSError):
            for offset, index in enumerate(self._order.window(lane, number)[0].tolist()):
                found[offset] = self._read(index)
        return found


def shards_of(split: Split) -> list[np.ndarray]:
    """Returns the indices of a split's images in each shard, in their stored order."""
    shard, position = _stored_at(split).T
    order = np.lexsort((position, shard)).astype(np.int32)
    return np.split(order, np.flatnonzero(np.diff(shard[order])) + 1)


def _stored_at(split: Split) -> np.ndarray:
    """Returns each image's shard and its position there, also for subsets and joined splits."""
    if split.stored_at:
        return split.stored_at()
    if split.within:
        return _stored_at(split.within[0])[np.asarray(split.within[1])]
    if not split.parts:
        raise UserError(
            f"stream_window is for TFDS's shards, tars and Parquet, and {split.name} is in none; "
            "leave it out, or make shards with `vit-jax prepare`."
        )
    parts = [*map(_stored_at, split.parts)]
    firsts = np.cumsum([0, *(part[:, 0].max() + 1 for part in parts)])
    return np.concatenate([x + np.array([n, 0]) for x, n in zip(parts, firsts, strict=False)])
