"""Reads the checkpoints of formats 1 to 4, which are no longer written.

Formats 1 to 3 are Orbax folders with no checksums. In format 4, each host wrote files of raw blocks
of arrays, then an index with their CRC-32s, and last a marker whose name has the index's CRC-32.
"""

import math
import re
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from vit_jax.checkpoints.digests import DamageError
from vit_jax.io.files import json_object
from vit_jax.io.storage import Location

_MARKER = re.compile(r"done-(?P<host>\d+)-of-(?P<hosts>\d+)-(?P<checksum>[0-9a-f]{8})")
FORMAT_4_FILES = rf"index-\d+\.json|\w+-\d+-\d+\.bin|{_MARKER.pattern}"
# Formats 1 to 3 gave a checkpoint such a name while they wrote or deleted it.
LEFTOVER = re.compile(r".*(\.orbax-checkpoint-tmp.*|\.deleted)")


def markers(names: Iterable[str]) -> list[re.Match[str]]:
    """Returns format 4's markers among the names in a folder, in the order of the hosts."""
    return sorted(filter(None, map(_MARKER.fullmatch, names)), key=lambda x: int(x["host"]))


def read_formats_1_to_3(folder: Location) -> Any:
    """Reads one item, such as `STEP/params`, as a tree of whole arrays."""
    from vit_jax.checkpoints import orbax_io

    return orbax_io.read_item(folder)


class Format4:
    """Reads a checkpoint of format 4, and checks every byte that it reads."""

    def __init__(self, folder: Location, names: Iterable[str]) -> None:
        self._folder, found = folder, markers(names)
        self._indexes = [
            json_object(self._read(f"index-{marker['host']}.json", marker["checksum"]))
            for marker in found
        ]
        hosts = [(int(marker["host"]), int(marker["hosts"])) for marker in found]
        is_one_save = len({index["attempt"] for index in self._indexes}) == 1
        if not is_one_save or hosts != [(host, len(hosts)) for host in range(len(hosts))]:
            raise DamageError("its files come from several saves")

    def description(self) -> dict[str, Any]:
        """Reads the description, which the first host wrote."""
        return json_object(self._read("description/metadata", self._indexes[0]["description"]))

    def arrays(self, item: str) -> dict[str, np.ndarray]:
        """Reads the whole arrays of an item, under their `/`-joined names."""
        parts = [index["items"][item] for index in self._indexes if item in index["items"]]
        arrays = {name: np.empty(*kind) for part in parts for name, kind in part["arrays"].items()}
        files = {name: file for part in parts for name, file in part["files"].items()}
        filled = 0
        for file_name, file in files.items():
            contents, offset = self._read(file_name, file["checksum"]), 0
            for name, start, shape in file["pieces"]:
                values = np.frombuffer(contents, arrays[name].dtype, math.prod(shape), offset)
                block = tuple(slice(at, at + n) for at, n in zip(start, shape, strict=True))
                arrays[name][block] = values.reshape(shape)
                offset, filled = offset + values.nbytes, filled + values.size
        if filled != sum(array.size for array in arrays.values()):
            raise DamageError(f"the hosts' pieces of {item} do not add up to whole arrays")
        return arrays

    def _read(self, name: str, checksum: str) -> bytes:
        try:
            contents = (self._folder / name).read_bytes()
        except FileNotFoundError:
            raise DamageError(f"{name} is missing") from None
        if f"{zlib.crc32(contents):08x}" != checksum:
            raise DamageError(f"{name} does not match its checksum")
        return contents
