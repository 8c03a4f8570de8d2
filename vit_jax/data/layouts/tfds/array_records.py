"""ArrayRecord shards, of which only some are open at once. The library's source closes none."""

import bisect
import collections
import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from array_record.python.array_record_module import ArrayRecordReader

from vit_jax.data import open_file_limit

_MOST_OPEN = 1024  # Each holds its shard's index in memory.
_SHARE_OF_LIMIT = 8  # A reader of a bucket takes three descriptors.

# Those of every source in this process, oldest first.
_open: collections.deque[tuple[weakref.ref["ArrayRecordSource"], int]] = collections.deque()
_lock = threading.Lock()


class ArrayRecordSource:
    """The records that TFDS's file instructions select, as one sequence."""

    def __init__(self, instructions: Sequence[Any]) -> None:
        self._shards = [(str(part.filename), part.skip) for part in instructions]
        self._starts = [0, *itertools.accumulate(part.take for part in instructions)]
        self._readers: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": {}}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> bytes:
        shard = bisect.bisect_right(self._starts, index) - 1
        reader = self._readers.get(shard) or self._opened(shard)
        record: bytes = reader.read([self._shards[shard][1] + index - self._starts[shard]])[0]
        return record

    def _opened(self, shard: int) -> Any:
        """A reader that is dropped closes its file once no thread is using it."""
        options = "readahead_buffer_size:0,max_parallelism:0"
        reader = ArrayRecordReader(self._shards[shard][0], options, file_reader_buffer_size=32768)
        if not reader.ok():
            reader.close()  # Only this raises the cause.
        most = min(open_file_limit.limit() // _SHARE_OF_LIMIT, _MOST_OPEN)
        with _lock:
            self._readers[shard] = reader
            _open.append((weakref.ref(self), shard))
            while len(_open) > most:
                owner, oldest = _open.popleft()
                if (source := owner()) is not None:
                    source._readers.pop(oldest, None)
        return reader
