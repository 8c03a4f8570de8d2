"""Reads the records of TFDS's shards by index, without TensorFlow."""

import array
import bisect
import collections
import contextlib
import itertools
import struct
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import google_crc32c
from array_record.python.array_record_module import ArrayRecordReader

from vit_jax.data import open_file_limit
from vit_jax.data.layouts import byte_ranges
from vit_jax.errors import UserError
from vit_jax.io import storage

# A TFRecord is its length, the length's checksum, the data, and the data's checksum.
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_MAX_OPEN = 1024  # Each ArrayRecord reader holds its shard's index in memory.
_SHARE_OF_LIMIT = 8  # A reader of a bucket takes three file descriptors.

_open_shards: collections.deque[weakref.ref["_ArrayRecordShard"]] = collections.deque()
_lock = threading.Lock()


class Records:
    """Some parts of shards as one sequence. A part is a file, and the records to skip and take."""

    def __init__(self, file_format: str, parts: Sequence[tuple[str, int, int]]) -> None:
        self._format, self._parts = file_format, parts
        self._starts = [0, *itertools.accumulate(take for _, _, take in parts)]
        self._shards = [
            _TFRecordShard(file, skip + take)
            if file_format == "tfrecord"
            else _ArrayRecordShard(file)
            for file, skip, take in parts
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, (self._format, self._parts)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> bytes:
        part = bisect.bisect_right(self._starts, index) - 1
        _, skip, _ = self._parts[part]
        return self._shards[part].read(skip + index - self._starts[part])


class _ArrayRecordShard:
    """One ArrayRecord file. Only some stay open, whereas the library's own source closes none."""

    def __init__(self, filename: str) -> None:
        self._filename = filename
        self._reader: Any = None

    def read(self, number: int) -> bytes:
        record: bytes = (self._reader or self._open()).read([number])[0]
        return record

    def _open(self) -> Any:
        """Opens the file and drops the oldest readers, which close once no thread is using them."""
        options = "readahead_buffer_size:0,max_parallelism:0"
        reader = ArrayRecordReader(self._filename, options, file_reader_buffer_size=32768)
        if not reader.ok():
            reader.close()  # Only this raises the cause.
        max_open = min(open_file_limit.limit() // _SHARE_OF_LIMIT, _MAX_OPEN)
        with _lock:
            self._reader = reader
            _open_shards.append(weakref.ref(self))
            while len(_open_shards) > max_open:
                if oldest := _open_shards.popleft()():
                    oldest._reader = None
        return reader


class _TFRecordShard:
    """One TFRecord file. It has no index, so records are found by walking once over the headers."""

    def __init__(self, filename: str, records: int) -> None:
        self._path, self._records = storage.locate(filename), records
        self._offsets, self._lock = array.array("q", [0]), threading.Lock()

    def read(self, number: int) -> bytes:
        if len(self._offsets) < number + 2:
            self._walk_past(number)
        start, stop = self._offsets[number : number + 2]
        with byte_ranges.open_file(self._path) as read:
            record = read(start, stop - start)
        data, footer = record[_HEADER.size : -_FOOTER.size], record[-_FOOTER.size :]
        if footer != _FOOTER.pack(_checksum(data)):
            raise self._damaged(number)
        return data

    def _walk_past(self, number: int) -> None:
        """Finds the offsets up to a record. For random access, it goes on twice as far."""
        offsets, further = self._offsets, 0 if byte_ranges.is_in_order() else number
        # A request for each header would take far longer than the bytes between them.
        blocks = byte_ranges.in_order if storage.is_bucket(self._path) else contextlib.nullcontext
        with self._lock, blocks(), byte_ranges.open_file(self._path) as read:
            for record in range(len(offsets) - 1, min(number + further + 1, self._records)):
                header = read(offsets[-1], _HEADER.size)
                if header[8:] != _FOOTER.pack(_checksum(header[:8])):
                    raise self._damaged(record)
                length, _ = _HEADER.unpack(header)
                offsets.append(offsets[-1] + _HEADER.size + length + _FOOTER.size)

    def _damaged(self, record: int) -> UserError:
        return UserError(
            f"{self._path} is cut off or damaged at record {record}; prepare it again."
        )


def _checksum(data: bytes) -> int:
    """Returns the CRC-32C, rotated and offset as the format requires."""
    crc = google_crc32c.value(data)
    return int(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
