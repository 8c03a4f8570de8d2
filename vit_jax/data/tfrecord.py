"""Random access to TFRecord shards without TensorFlow, so that they can be shuffled whole."""

import bisect
import itertools
import struct
import threading
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np
from etils import epath

from vit_jax.errors import UserError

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
    """The format has no index, so the first read of a shard walks its records' headers."""

    def __init__(self, filename: str, skip: int, take: int) -> None:
        self._path, self._skip, self._take = epath.Path(filename), skip, take
        self._offsets: np.ndarray | None = None
        self._lock = threading.Lock()

    def read(self, index: int) -> bytes:
        with self._lock:
            if self._offsets is None:
                self._offsets = self._walk()
        start, stop = self._offsets[index : index + 2].tolist()
        with self._path.open("rb") as stream:
            stream.seek(start)
            record = stream.read(stop - start)
        data, footer = record[_HEADER.size : -_FOOTER.size], record[-_FOOTER.size :]
        if footer != _FOOTER.pack(_checksum(data)):
            raise self._damaged(self._skip + index)
        return bytes(data)

    def _walk(self) -> np.ndarray:
        offsets = [0]
        with self._path.open("rb") as stream:
            for record in range(self._skip + self._take):
                stream.seek(offsets[-1])
                header = stream.read(_HEADER.size)
                if header[8:] != _FOOTER.pack(_checksum(header[:8])):
                    raise self._damaged(record)
                length, _ = _HEADER.unpack(header)
                offsets.append(offsets[-1] + _HEADER.size + length + _FOOTER.size)
        return np.array(offsets[self._skip :])

    def _damaged(self, record: int) -> UserError:
        return UserError(
            f"{self._path} is cut off or damaged at record {record}; prepare it again."
        )


def _checksum(data: bytes) -> int:
    """CRC-32C, rotated and offset as the format requires."""
    crc = google_crc32c.value(data)
    return int(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
