"""What every loader shares: a host's part of each batch, read on threads and ahead of its turn."""

import bisect
import collections
import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from vit_jax.data.batch import Batch

T = TypeVar("T")
Batches = Generator[Batch, None, None]

_MAX_THREADS = 32
_AHEAD = 2


@dataclasses.dataclass(frozen=True)
class Reading:
    """Which of the hosts this is, and its threads. Each takes `group` examples at a time."""

    host: int
    hosts: int
    workers: int | None
    group: int

    def batches(
        self,
        starts: Sequence[int],
        example_at: Callable[[int], T],
        collate: Callable[[list[T]], Batch],
    ) -> Batches:
        """A batch for each run of places between two `starts`, which the hosts share evenly."""
        import grain  # It takes a second, which a task that is only compiled need not spend.

        hosts, threads = self.hosts, thread_count(self.workers)

        def own_example(index: int) -> T:
            number = bisect.bisect_right(starts, index * hosts) - 1
            start, rows = starts[number], (starts[number + 1] - starts[number]) // hosts
            return example_at(start + self.host * rows + index - start // hosts)

        if len(starts) < 2:
            return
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
                for start, stop in itertools.pairwise(starts):
                    queue.append(collator.submit(take, (stop - start) // hosts))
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
