"""One checkpoint of format 4, which any number of hosts write without waiting for each other.

Each writes its files of arrays, then an index with their checksums, and last a marker whose
name has the index's checksum. The checkpoint is whole once every host's marker is there. So no file
is renamed, appended to or locked, and every byte that is read is under a checksum.
"""

import contextlib
import functools
import json
import math
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from vit_jax.checkpoints import pieces
from vit_jax.checkpoints.pieces import Share
from vit_jax.errors import UserError, abridged
from vit_jax.io.files import json_object
from vit_jax.io.storage import Location, is_bucket

DESCRIPTION = "description/metadata"  # Where earlier releases look for the format's version.

_MARKER = re.compile(r"done-(?P<host>\d+)-of-(?P<hosts>\d+)-(?P<checksum>[0-9a-f]{8})")
_BEFORE_MARKER = re.compile(r"description|index-\d+\.json|\w+-\d+-\d+\.bin|\..*")
_FILES_AT_ONCE = 8


class DamageError(Exception):
    """A checkpoint's files are not what was written. Failing to reach them is an `OSError`."""


class Writer(NamedTuple):
    """Which of how many hosts this is. They share an `attempt`, which no other launch has."""

    host: int
    hosts: int
    attempt: str


ALONE = Writer(0, 1, "")


def write(
    folder: Location, items: Mapping[str, Any], description: Mapping[str, Any], writer: Writer
) -> None:
    """Writes this host's part. Each item is a tree of arrays, or of `Share`s."""
    (folder / DESCRIPTION).parent.mkdir(parents=True, exist_ok=True)
    index: dict[str, Any] = {"attempt": writer.attempt}
    if writer.host == 0:
        index["description"] = _put(folder / DESCRIPTION, [json.dumps(description).encode()])
    index["items"] = {x: _write_item(folder, f"{x}-{writer.host}", items[x]) for x in items}
    checksum = _put(folder / f"index-{writer.host}.json", [json.dumps(index).encode()])
    _keep_names(folder / DESCRIPTION.partition("/")[0], folder)
    _put(folder / f"done-{writer.host}-of-{writer.hosts}-{checksum}", [b"\n"])
    _keep_names(folder, folder.parent)  # An older checkpoint is deleted next.


def _write_item(folder: Location, stem: str, tree: Any) -> dict[str, Any]:
    shares = {name: Share.of(x) for name, x in pieces.by_name(tree).items()}
    groups = {f"{stem}-{n}.bin": group for n, group in enumerate(pieces.grouped(shares))}

    def write_file(name: str) -> dict[str, Any]:
        group = groups[name]
        return {
            "checksum": _put(folder / name, [pieces.encoded(piece) for _, piece in group]),
            "pieces": [(array, piece.start, piece.values.shape) for array, piece in group],
        }

    return {
        "arrays": {name: (x.shape, x.dtype.name) for name, x in shares.items() if x.pieces},
        "files": dict(zip(groups, _each(write_file, groups), strict=True)),
    }


def markers(names: Iterable[str]) -> list[re.Match[str]]:
    """Those among the names in a checkpoint's folder, in the order of the hosts."""
    return sorted(filter(None, map(_MARKER.fullmatch, names)), key=lambda x: int(x["host"]))


def is_unfinished(names: Collection[str]) -> bool:
    """Whether a folder with these names in it is being written or deleted, or was when killed."""
    found = markers(names)
    is_ours = all(_MARKER.fullmatch(x) or _BEFORE_MARKER.fullmatch(x) for x in names)
    return len(found) < int(found[0]["hosts"]) if found else is_ours


class Checksummed:
    """Reads a whole checkpoint, given the names in its folder. No byte is used unchecked."""

    def __init__(self, folder: Location, names: Collection[str]) -> None:
        self.folder, self._markers = folder, markers(names)

    def description(self) -> dict[str, Any]:
        """The JSON that the first host wrote."""
        return json_object(self._checked(DESCRIPTION, self._indexes[0]["description"]))

    def restore(self, item: str, like: Any) -> Any:
        """Whole arrays on the host, in the structure and the types of `like`."""
        parts = [index["items"][item] for index in self._indexes if item in index["items"]]
        arrays = {x: np.empty(*kind) for part in parts for x, kind in part["arrays"].items()}
        wanted = pieces.by_name(like)
        stored, asked = ({name: x.shape for name, x in y.items()} for y in (arrays, wanted))
        if wrong := [name for name in asked | stored if stored.get(name) != asked.get(name)]:
            raise UserError(
                f"The {item} in {self.folder} has other arrays ({abridged(wrong, 3)}), so the "
                f"{'model' if item == 'params' else item}'s code has changed; undo that, or "
                "train in a new workdir."
            )
        files = {name: file for part in parts for name, file in part["files"].items()}
        stored_size = sum(math.prod(x[2]) for file in files.values() for x in file["pieces"])
        if stored_size != sum(x.size for x in arrays.values()):
            raise DamageError(f"the hosts' pieces of {item} do not add up to whole arrays")

        def read_file(name: str) -> None:
            pieces.fill(arrays, self._checked(name, files[name]["checksum"]), files[name]["pieces"])

        _each(read_file, files)
        leaves = [arrays[name].astype(x.dtype, copy=False) for name, x in wanted.items()]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    def verify(self) -> None:
        """Reads every file, and keeps none."""
        parts = (part for index in self._indexes for part in index["items"].values())
        files = {name: file for part in parts for name, file in part["files"].items()}
        _each(lambda name: len(self._checked(name, files[name]["checksum"])), files)

    @functools.cached_property
    def _indexes(self) -> list[dict[str, Any]]:
        def read_index(marker: re.Match[str]) -> dict[str, Any]:
            return json_object(self._checked(f"index-{marker['host']}.json", marker["checksum"]))

        hosts = [(int(x["host"]), int(x["hosts"])) for x in self._markers]
        indexes = _each(read_index, self._markers)
        is_one_save = len({index["attempt"] for index in indexes}) == 1
        if not is_one_save or hosts != [(host, len(hosts)) for host in range(len(hosts))]:
            raise DamageError("its files come from several saves")
        return indexes

    def _checked(self, name: str, checksum: str) -> bytes:
        try:
            contents = (self.folder / name).read_bytes()
        except FileNotFoundError:
            raise DamageError(f"{name} is missing") from None
        if f"{zlib.crc32(contents):08x}" != checksum:
            raise DamageError(f"{name} does not match its checksum")
        return contents


def _put(path: Location, chunks: Sequence[bytes | memoryview]) -> str:
    """Writes a file that outlasts a loss of power, and returns its checksum."""
    if is_bucket(path):
        path.write_bytes(b"".join(chunks))
    else:
        with path.open("wb") as stream:
            stream.writelines(chunks)
            stream.flush()
            os.fsync(stream.fileno())
    return f"{functools.reduce(lambda crc, x: zlib.crc32(x, crc), chunks, 0):08x}"


def _keep_names(*folders: Location) -> None:
    """Syncing a file need not sync its name. Some file systems can't sync a folder."""
    for folder in (x for x in folders if not is_bucket(x)):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            os.fsync(descriptor)


def _each(function: Callable[[Any], Any], files: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        return list(pool.map(function, files))
