"""Random access to TFRecord shards without TensorFlow, so that they can be shuffled whole."""

import array
import bisect
import contextlib
import itertools
import struct
import threading
from collections.abc import Sequence
from typing import Any

import google_crc32c

from vit_jax.data.layouts import byte_ranges
from vit_jax.errors import UserError
from vit_jax.io import storage

# A record is its length, the length's checksum, the data, and the data's checksum.
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")


class TFRecordSource:
    """The records that TFDS's file instructions select, as one sequence."""

    def __init__(self, instructions: Sequence[Any]) -> None:
        self._shards = [_Shard(part.filename, part.skip, part.take) for part in instructions]
        self._starts = [0, *itertools.accumulate(part.take for part in instructions)]

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> bytes:
        shard = bisect.bisect_right(self._starts, index) - 1
        return self._shards[shard].read(index - self._starts[shard])


class _Shard:
    """The format has no index, so a record is found by walking the headers before it, once."""

    def __init__(self, filename: str, skip: int, take: int) -> None:
        self._path, self._skip, self._records = storage.locate(filename), skip, skip + take
        self._offsets, self._lock = array.array("q", [0]), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shard, (str(self._path), self._skip, self._records - self._skip)

    def read(self, index: int) -> bytes:
        number = self._skip + index
        if len(self._offsets) < number + 2:
            self._walk_past(number)
        start, stop = self._offsets[number : number + 2]
        with byte_ranges.opened(self._path) as read:
            record = read(start, stop - start)
        data, footer = record[_HEADER.size : -_FOOTER.size], record[-_FOOTER.size :]
        if footer != _FOOTER.pack(_checksum(data)):
            raise self._damaged(number)
        return data

    def _walk_past(self, number: int) -> None:
        """Unless it is streaming, it goes twice as far, so that there are few walks."""
        offsets, further = self._offsets, 0 if byte_ranges.is_in_order() else number
        # A request for each header would take far longer than the bytes between them.
        blocks = byte_ranges.in_order if storage.is_bucket(self._path) else contextlib.nullcontext
        with self._lock, blocks(), byte_ranges.opened(self._path) as read:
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
    """CRC-32C, rotated and offset as the format requires."""
    crc = google_crc32c.value(data)
    return int(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
