"""Runs worker processes, each of which writes its rows of a batch straight into shared memory.

The main process only hands out ranges of positions, so its cost doesn't grow with the images' size.

Grain's worker processes are not used. They make new shared memory for each batch, which costs the
main process more; each holds several whole batches in /dev/shm; and Grain waits for ever on a
worker that exits with status 0. `benchmarks.workers` compares the two.
"""

import collections
import contextlib
import itertools
import math
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import Pipe
from typing import Any

import numpy as np

from vit_jax.data import open_file_limit, pixel_range
from vit_jax.data.pipeline.batch import Batch
from vit_jax.data.pipeline.shared_memory import Memory, TooLargeError
from vit_jax.data.pipeline.worker import Piece, Reply
from vit_jax.errors import UserError

_PROGRAM = "from vit_jax.data.pipeline.worker import main; main()"
# A worker has one core, and sees no accelerator even if the data's own code uses JAX or torch.
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    **dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), ""),
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"),
}
# A terminal and a scheduler send these to every process, and the run needs batches until it saves.
_BLOCKED = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_FEWEST_AHEAD, _MOST_AHEAD = 2, 16  # Batches that the workers prepare in advance.
_MOST_LENT = 8  # Batches that the caller may hold before it is given copies.
_COMPARED_ROWS = 4


class CannotShareError(Exception):
    """Worker processes can't read this data. The message completes "because ..."."""


class _Worker:
    """One child process, and the connection to it."""

    def __init__(self, memories: Iterable[Memory]) -> None:
        self._connection, theirs = Pipe()
        passed = [theirs.fileno(), *(memory.file.fileno() for memory in memories)]
        path = os.pathsep.join([*map(str, sys.path), *filter(None, [os.getenv("PYTHONPATH")])])
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)  # The child inherits it.
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *map(str, (os.getpid(), *passed))],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": path},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            theirs.close()

    def ask(self, request: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `reply` says what became of it.
            self._connection.send(request)

    def reply(self) -> Reply:
        """Waits for the answer to the oldest request. It is an error if the process has ended."""
        with contextlib.suppress(EOFError, OSError):
            while self._process.poll() is None:  # A child of its own may keep the socket open.
                if self._connection.poll(1):
                    reply: Reply = self._connection.recv()
                    return reply
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.close()
        status = self._process.returncode
        how = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"status {status}"
        advice = " If memory ran out, lower --config.workers." if status == -signal.SIGKILL else ""
        raise UserError(f"A worker process of the loader has ended ({how}).{advice}")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


class WorkerPool:
    """`count` workers that each have a copy of `make`, which returns the batch of some positions.

    Each batch is cut into pieces of `piece_rows`, which go to the workers in turn. They write them
    into a "slot", which is shared memory for one batch.
    """

    def __init__(self, make: Callable[[range], Batch], count: int, piece_rows: int) -> None:
        self._make, self._count, self._piece_rows = make, count, piece_rows
        self._stack = contextlib.ExitStack()

    def close(self) -> None:
        """Ends the workers. Batches that the caller holds stay valid."""
        self._stack.close()

    def start(self, first: range, limit: float) -> None:
        """Starts the workers, and tries them on the positions of the `first` batch.

        Raises `CannotShareError` unless `make` pickles to `limit` bytes and works as it does here.
        """
        if sys.platform != "linux":
            raise CannotShareError("they need Linux")
        pieces = math.ceil(len(first) / self._piece_rows)
        self._ahead = min(max(math.ceil(2 * self._count / pieces), _FEWEST_AHEAD), _MOST_AHEAD)
        work, *self._slots = (
            self._close_later(Memory()) for _ in range(self._ahead + _MOST_LENT + 2)
        )
        try:
            sizes = work.dump(self._make, limit)
        except TooLargeError:
            raise CannotShareError(f"each would copy over {limit / 1e6:.0f} MB of it") from None
        except Exception as error:  # Each object that can't be pickled has its own complaint.
            open_file_limit.raise_if_exhausted(error)
            raise CannotShareError(f"it can't be pickled ({error})") from error
        try:
            self._workers = [
                self._close_later(_Worker([work, *self._slots])) for _ in range(self._count)
            ]
            for worker in self._workers:
                worker.ask(sizes)
            replies = [worker.reply() for worker in self._workers]
        except (OSError, UserError) as error:  # As under a limit on processes, or on memory.
            raise CannotShareError(f"they can't start ({error})") from error
        if failures := [reply.failure for reply in replies if reply.failure]:
            raise CannotShareError(f"they can't load it ({failures[0]})")
        self._require_same_images(first[:_COMPARED_ROWS])

    def batches(self, shares: Iterable[range]) -> Iterator[Batch]:
        """Yields a batch for each range of positions. A slot is reused once nothing views it."""
        free, turns = list(range(len(self._slots))), itertools.cycle(self._workers)
        lent: dict[int, weakref.ref[np.ndarray]] = {}
        asked: collections.deque[tuple[range, int, list[tuple[_Worker, Piece]]]]
        asked, shares = collections.deque(), iter(shares)
        while True:
            for slot in [slot for slot, buffer in lent.items() if buffer() is None]:
                free.append(slot)
                del lent[slot]
            for positions in itertools.islice(shares, self._ahead + 1 - len(asked)):
                slot = free.pop()  # The last that was freed, so that most are never touched.
                asked.append((positions, slot, self._ask(positions, slot, turns)))
            if not asked:
                return
            positions, slot, pieces = asked.popleft()
            buffer, batch = self._collect(positions, slot, pieces)
            if len(lent) >= _MOST_LENT:
                batch = batch._replace(arrays={name: x.copy() for name, x in batch.arrays.items()})
            lent[slot] = weakref.ref(buffer)
            del buffer
            yield batch
            del batch

    def _close_later(self, thing: Any) -> Any:
        self._stack.callback(thing.close)
        return thing

    def _ask(
        self, positions: range, slot: int, turns: Iterator[_Worker]
    ) -> list[tuple[_Worker, Piece]]:
        """Hands out the pieces of one batch, and returns who has each."""
        pieces = []
        for first in range(0, len(positions), self._piece_rows):
            piece = Piece(positions[first : first + self._piece_rows], slot, first, len(positions))
            worker = next(turns)
            worker.ask(piece)
            pieces.append((worker, piece))
        return pieces

    def _collect(
        self, positions: range, slot: int, pieces: list[tuple[_Worker, Piece]]
    ) -> tuple[np.ndarray, Batch]:
        """Waits for a batch's pieces. Returns the buffer that its arrays view, and the batch."""
        replies = [worker.reply() for worker, _ in pieces]
        for reply, (_, piece) in zip(replies, pieces, strict=True):
            if reply.failure:
                self._make(piece.positions)  # Raises the error itself, with its traceback.
                raise UserError(f"A worker process of the loader has failed. {reply.failure}")
            for message in reply.warnings:
                pixel_range.warn(message)
        if len({reply.layout for reply in replies}) > 1:  # As when one image is of another size.
            return np.empty(0), self._make(positions)
        buffer, arrays = self._slots[slot].arrays(replies[0].layout, len(positions))
        return buffer, Batch(arrays, [message for x in replies for message in x.unreadable])

    def _require_same_images(self, positions: range) -> None:
        """Checks a worker's rows, since it lacks any change that the program made to a module."""
        self._workers[0].ask(Piece(positions, 0, 0, len(positions)))
        ours, reply = self._make(positions).arrays, self._workers[0].reply()
        if reply.failure:
            raise CannotShareError(f"they can't read it ({reply.failure})")
        _, theirs = self._slots[0].arrays(reply.layout, len(positions))
        if any(x.tobytes() != theirs.get(name, x[:0]).tobytes() for name, x in ours.items()):
            raise CannotShareError("they read other images from it than this process does")
