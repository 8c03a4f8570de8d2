"""What every loader shares: a host's part of each batch, read in parallel and ahead of its turn."""

import bisect
import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from vit_jax.data import open_file_limit
from vit_jax.data.pipeline.batch import Batch
from vit_jax.data.pipeline.processes import CannotShareError, Processes
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

T = TypeVar("T")
Batches = Generator[Batch, None, None]

_MAX_THREADS, _MAX_PROCESSES = 32, 64
_AHEAD = 2
# A batch has more pieces only if they keep these rows, since each costs the main process 150 us.
_PIECES, _PIECE_ROWS = 16, 64
# Fewer threads seldom wait for the interpreter's lock, and processes take seconds to start.
_FEWEST_PROCESSES, _FEWEST_IMAGES = 8, 100_000
_MOST_COPIED = 256e6  # Bytes of a source that each process gets, unless processes are asked for.


@dataclasses.dataclass(frozen=True)
class Reading:
    """Which of the hosts this is, and its workers. Each takes `group` examples at a time, or more.

    Attributes:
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
        """A batch for each run of places between two `starts`, which the hosts share evenly."""
        if len(starts) < 2:
            return
        try:
            if self._wants_processes((starts[-1] - starts[0]) // self.hosts):
                yield from self._in_processes(starts, example_at, collate)
            else:
                yield from self._on_threads(starts, example_at, collate)
        except OSError as error:
            open_file_limit.raise_if_exhausted(error)
            raise

    def _wants_processes(self, images: int) -> bool:
        if self.loader != "auto":
            return self.loader == "processes"
        return images >= _FEWEST_IMAGES and process_count(self.workers) >= _FEWEST_PROCESSES

    def _shares(self, starts: Sequence[int]) -> Iterator[range]:
        for start, stop in itertools.pairwise(starts):
            rows = (stop - start) // self.hosts
            yield range(start + self.host * rows, start + (self.host + 1) * rows)

    def _in_processes(
        self,
        starts: Sequence[int],
        example_at: Callable[[int], T],
        collate: Callable[[list[T]], Batch],
    ) -> Batches:
        first, count = next(self._shares(starts)), process_count(self.workers)
        group = self.lane_rows or self.group
        pieces = count if self.lane_rows else min(count, max(len(first) // _PIECE_ROWS, _PIECES))
        rows = math.ceil(len(first) / pieces / group) * group
        count = math.ceil(len(first) / rows) if self.lane_rows else count
        make = functools.partial(_batch, example_at, collate)
        try:
            with Processes(make, count, rows) as processes:
                processes.start(first, _MOST_COPIED if self.loader == "auto" else math.inf)
                _LOG.debug("The loader has %d worker processes.", count)
                yield from processes.batches(self._shares(starts))
                return
        except CannotShareError as error:
            why = f"Worker processes can't be given this data, because {error}"
            if self.loader != "auto":
                raise UserError(f"{why}; set --config.loader=threads.") from error
            _LOG.info("%s, so threads read it.", why)
        yield from self._on_threads(starts, example_at, collate)

    def _on_threads(
        self,
        starts: Sequence[int],
        example_at: Callable[[int], T],
        collate: Callable[[list[T]], Batch],
    ) -> Batches:
        import grain  # It takes a second, which a task that is only compiled need not spend.

        hosts, threads = self.hosts, thread_count(self.workers)

        def own_example(index: int) -> T:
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
                return collate([*itertools.islice(examples, rows)])

            try:
                for share in self._shares(starts):
                    queue.append(collator.submit(take, len(share)))
                    if len(queue) > _AHEAD:
                        yield queue.popleft().result()
                while queue:
                    yield queue.popleft().result()
            finally:
                collator.shutdown(cancel_futures=True)


def starts_of(steps: range, size: int) -> range:
    """Those of some steps' batches, which are all of one size."""
    return range(steps.start * size, steps.stop * size + 1, size)


def thread_count(workers: int | None) -> int:
    """The loader's threads: one for each core, unless `workers` is set."""
    return workers or min(os.cpu_count() or 1, _MAX_THREADS)


def process_count(workers: int | None) -> int:
    """The same of its processes, which count only the cores that a job or a container is given."""
    import joblib

    return workers or min(joblib.cpu_count(), _MAX_PROCESSES, open_file_limit.limit() // 8)


def _batch(
    example_at: Callable[[int], T], collate: Callable[[list[T]], Batch], places: range
) -> Batch:
    return collate([*map(example_at, places)])
