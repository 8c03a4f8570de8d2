"""Reads this host's share of each batch, in parallel and ahead of time, for any loader.

A "position" counts examples from the start of a run, through all its batches and all its hosts.
"""

import bisect
import collections
import contextlib
import dataclasses
import itertools
import logging
import math
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from vit_jax.data import open_file_limit
from vit_jax.data.pipeline.batch import Batch
from vit_jax.data.pipeline.processes import CannotShareError, WorkerPool
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

T = TypeVar("T")
Batches = Generator[Batch, None, None]

_MAX_THREADS, _MAX_PROCESSES = 32, 64
_BATCHES_AHEAD = 2
# Processes get a batch in 16 pieces, or more if each keeps 64 rows. A piece costs this one 150 us.
_PIECES, _PIECE_ROWS = 16, 64
# Below these, `auto` uses threads: a few seldom wait for the GIL, and processes are slow to start.
_FEWEST_PROCESSES, _FEWEST_IMAGES = 8, 100_000
_MOST_COPIED = 256e6  # With `auto`, data that pickles to more bytes than this stays on threads.


@dataclasses.dataclass(frozen=True)
class BatchReader:
    """Reads batches with a pool of workers, as number `host` of some `hosts`.

    Attributes:
      workers: how many there are. None means one for each core.
      group: the fewest examples that a worker takes at a time.
      loader: what the workers are: `threads`, `processes` or `auto`.
      lane_rows: if it is set, each run of so many rows goes to one process, in every batch.
    """

    host: int
    hosts: int
    workers: int | None
    group: int
    loader: str = "auto"
    lane_rows: int | None = None

    def batches(
        self,
        starts: Sequence[int],
        example_at: Callable[[int], T],
        collate: Callable[[list[T]], Batch],
    ) -> Batches:
        """Yields this host's share of the batch between each two positions in `starts`."""
        if len(starts) < 2:
            return
        try:
            if self._wants_processes((starts[-1] - starts[0]) // self.hosts):
                try:
                    yield from self._in_processes(
                        starts, lambda positions: collate(list(map(example_at, positions)))
                    )
                    return
                except CannotShareError as error:  # It comes before the first batch.
                    why = f"Worker processes can't be given this data, because {error}"
                    if self.loader != "auto":
                        raise UserError(f"{why}; set --config.loader=threads.") from error
                    _LOG.info("%s, so threads read it.", why)
            yield from self._on_threads(starts, example_at, collate)
        except OSError as error:
            open_file_limit.raise_if_exhausted(error)
            raise

    def _wants_processes(self, images: int) -> bool:
        if self.loader != "auto":
            return self.loader == "processes"
        return images >= _FEWEST_IMAGES and process_count(self.workers) >= _FEWEST_PROCESSES

    def _shares(self, starts: Sequence[int]) -> Iterator[range]:
        """Yields this host's positions in each batch."""
        for start, stop in itertools.pairwise(starts):
            rows = (stop - start) // self.hosts
            yield range(start + self.host * rows, start + (self.host + 1) * rows)

    def _in_processes(self, starts: Sequence[int], make_batch: Callable[[range], Batch]) -> Batches:
        first, count = next(self._shares(starts)), process_count(self.workers)
        group = self.lane_rows or self.group
        pieces = count if self.lane_rows else min(count, max(len(first) // _PIECE_ROWS, _PIECES))
        rows = math.ceil(len(first) / pieces / group) * group
        count = math.ceil(len(first) / rows) if self.lane_rows else count
        with contextlib.closing(WorkerPool(make_batch, count, rows)) as pool:
            pool.start(first, _MOST_COPIED if self.loader == "auto" else math.inf)
            _LOG.debug("The loader has %d worker processes.", count)
            yield from pool.batches(self._shares(starts))

    def _on_threads(
        self,
        starts: Sequence[int],
        example_at: Callable[[int], T],
        collate: Callable[[list[T]], Batch],
    ) -> Batches:
        import grain  # It takes a second, which a task that is only compiled need not spend.

        hosts, threads = self.hosts, self.workers or min(os.cpu_count() or 1, _MAX_THREADS)

        def own_example(index: int) -> T:
            """Returns the example at an index that counts only this host's examples."""
            number = bisect.bisect_right(starts, index * hosts) - 1
            start, rows = starts[number], (starts[number + 1] - starts[number]) // hosts
            return example_at(start + self.host * rows + index - start // hosts)

        ours = grain.MapDataset.range(starts[0] // hosts, starts[-1] // hosts).map(own_example)
        buffer = max((starts[1] - starts[0]) // hosts // self.group, 2 * threads)
        groups = ours.batch(self.group, batch_fn=list).to_iter_dataset(
            grain.ReadOptions(threads, prefetch_buffer_size=buffer)
        )
        queue: collections.deque[Future[Batch]] = collections.deque()
        with contextlib.closing(groups.__iter__()) as reader, ThreadPoolExecutor(1) as collator:
            examples = itertools.chain.from_iterable(reader)

            def take(rows: int) -> Batch:
                return collate(list(itertools.islice(examples, rows)))

            try:
                for share in self._shares(starts):
                    queue.append(collator.submit(take, len(share)))
                    if len(queue) > _BATCHES_AHEAD:
                        yield queue.popleft().result()
                while queue:
                    yield queue.popleft().result()
            finally:
                collator.shutdown(cancel_futures=True)


def batch_starts(steps: range, size: int) -> range:
    """Returns the position at which each step's batch of `size` starts, and the last one's end."""
    return range(steps.start * size, steps.stop * size + 1, size)


def process_count(workers: int | None) -> int:
    """Returns `workers` if it is set, or else the number of cores that this job may use."""
    import joblib

    return workers or min(joblib.cpu_count(), _MAX_PROCESSES, open_file_limit.limit() // 8)
