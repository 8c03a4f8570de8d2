"""The program that each of a loader's processes runs. `processes.py` starts it and talks to it."""

import contextlib
import logging
import os
import resource
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from vit_jax.data.pipeline.batch import Batch
from vit_jax.data.pipeline.shared_memory import Layout, Memory, layout_of

_MANY_FILES = 8192


class Piece(NamedTuple):
    """A request to read some positions into a slot of `rows` rows, starting at row `first`."""

    positions: range
    slot: int
    first: int
    rows: int


class Reply(NamedTuple):
    """A worker's answer, once it has started or has written a piece."""

    layout: Layout = ()
    unreadable: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    failure: str | None = None


class _Warnings(logging.Handler):
    """Keeps warnings to send to the parent, which writes the log."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.kept: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.kept.append(record.getMessage())


def main() -> None:
    """Loads the function that makes batches, and then writes pieces until the parent has gone."""
    parent, socket, work, *descriptors = map(int, sys.argv[1:])
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # So that fewer shards are opened again and again.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MANY_FILES)), hard))
    connection, slots = Connection(socket), list(map(Memory, descriptors))
    logger, warnings = logging.getLogger("vit_jax"), _Warnings()
    logger.addHandler(warnings)
    logger.propagate = False
    loaded: list[Callable[[range], Batch]] = []

    def load(sizes: list[int]) -> Reply:
        loaded.append(Memory(work).load(sizes))
        return Reply()

    def fill(piece: Piece) -> Reply:
        batch = loaded[0](piece.positions)
        layout = layout_of(batch.arrays)
        _, arrays = slots[piece.slot].arrays(layout, piece.rows)
        for name, rows in batch.arrays.items():
            arrays[name][piece.first : piece.first + len(piece.positions)] = rows
        said, warnings.kept = warnings.kept, []
        return Reply(layout, tuple(batch.unreadable), tuple(said))

    with contextlib.suppress(EOFError, ConnectionError):
        connection.send(_answer(load, connection.recv()))
        while True:
            connection.send(_answer(fill, connection.recv()))
    os._exit(0)  # Without waiting for any thread that reads ahead.


def _answer(action: Callable[[Any], Reply], request: Any) -> Reply:
    try:
        return action(request)
    except Exception as error:  # Not every one survives a pickle, so only its words are sent.
        return Reply(failure=f"{type(error).__name__}: {error}")


def _end_with(parent: int) -> None:
    """Ends this process when its parent ends, even during a read that never returns."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
