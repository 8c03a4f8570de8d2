"""Reads Parquet files, which hold the images' names or, from Hugging Face, their bytes."""

import bisect
import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vit_jax.data import open_file_limit
from vit_jax.data.decode import read_file
from vit_jax.data.layouts.tables.groups import names_group
from vit_jax.data.layouts.tables.table import LIST_ITEM, Table, Text, reading, to_text
from vit_jax.errors import UserError
from vit_jax.io.files import cache_folder
from vit_jax.names import fold

_IMAGES_PER_READ = 32
_LIST_TYPES = pa.ListType | pa.LargeListType | pa.FixedSizeListType


def read(path: Path, image_column: str | None, cache: "RowGroupCache") -> Table:
    """Reads a file's columns. Its images are left unread, unless they have no names."""
    with reading(path), _open(path) as file:
        schema = file.schema_arrow
        plain = [field.name for field in schema if _is_plain(field.name, field.type)]
        values = file.read(plain, use_threads=False)
        columns = {name.strip(): _to_cells(values[name]) for name in plain}
        for name in (x for field in schema for x in _nested_groups(field.name, field.type)):
            columns[name] = to_text(_only_leaf(file.read([name], use_threads=False)))
        table = Table(path, columns, lambda row: f"row {row + 1} of {path}")
        table.class_names = _class_names(schema)

        holders = [field.name for field in schema if _holds_bytes(field.type)]
        if image_column:
            holders = [name for name in holders if fold(name) == fold(image_column)]
        if not holders:
            return table
        if len(holders) > 1 and "image" not in holders:
            raise UserError(f"{path} has several columns of images; set image_column to one.")
        column = "image" if "image" in holders else holders[0]
        sizes = (file.metadata.row_group(x).num_rows for x in range(file.num_row_groups))
        starts = [0, *itertools.accumulate(sizes)]
        kind, files = schema.field(column).type, to_text([""] * starts[-1])
        if pa.types.is_struct(kind) and kind.get_field_index("path") >= 0:
            files = to_text(pc.struct_field(file.read([f"{column}.path"])[column], "path"))

    def read_image(row: int) -> bytes:
        group = bisect.bisect_right(starts, row) - 1
        images = _iter_images(path, column, [group])
        data = cache.read(f"{path} {column} {group}", row - starts[group], images)
        file = files[row].as_py()  # Hugging Face may leave an image in its own file.
        return read_file(path.parent / file) if file and not data else data

    names = files
    if pc.any(pc.equal(files, "")).as_py():
        digests = [hashlib.sha256(data).hexdigest()[:16] for data in _iter_images(path, column)]
        names = pc.if_else(pc.equal(files, ""), to_text(digests), files)
    table.columns = {column: names, **columns}
    table.image_column, table.read_image = column, read_image
    return table


def _open(path: Path) -> Any:
    return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)


def _iter_images(path: Path, column: str, row_groups: list[int] | None = None) -> Iterator[bytes]:
    with reading(path), _open(path) as file:
        for batch in file.iter_batches(_IMAGES_PER_READ, row_groups, [column], use_threads=False):
            for cell in batch.column(0).to_pylist():
                yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _is_plain(name: str, kind: Any) -> bool:
    """Returns whether a column holds scalars or lists of them. An embedding does not count."""
    if isinstance(kind, _LIST_TYPES):
        kind = kind.value_type
        if pa.types.is_floating(kind):
            return fold(name).startswith(("label", "target"))
    return not (pa.types.is_nested(kind) or _holds_bytes(kind) or hasattr(kind, "storage_type"))


def _nested_groups(name: str, kind: Any) -> Iterator[str]:
    """Yields the paths of the fields within a struct that name a group, as `meta.patient_id`."""
    for field in kind if pa.types.is_struct(kind) else ():
        path = f"{name}.{field.name}"
        yield from _nested_groups(path, field.type)
        if names_group(path) and _is_plain(path, field.type) and not pa.types.is_nested(field.type):
            yield path


def _only_leaf(table: Any) -> Any:
    """Returns the one field of an Arrow table that was read by a path such as `meta.patient_id`."""
    while pa.types.is_struct(table.schema[0].type):
        table = table.flatten()
    return table.column(0)


def _to_cells(column: Any) -> Text:
    """Returns a column as text. Each item of a list gets the reserved `LIST_ITEM` in front of it.

    So a cell that begins with that character is known to be a list, even if it has only one item.
    """
    if not isinstance(column.type, _LIST_TYPES):
        return to_text(column)
    joined = pc.binary_join(column.cast(pa.list_(pa.string())), LIST_ITEM)
    return to_text(pc.binary_join_element_wise("", joined, LIST_ITEM))


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Returns the class names of each column that is a Hugging Face `ClassLabel` or their list."""
    try:
        features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError):
        return {}
    found = {}
    for column, feature in features.items():
        inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(inner, dict) and inner.get("_type") == "ClassLabel" and inner.get("names"):
            found[column] = [str(name) for name in inner["names"]]
    return found


class RowGroupCache:
    """Unpacks row groups to disk, because Parquet can't be read by row.

    A process and its loader's workers share two nameless files, which the system frees however
    the processes end. One is in the cache folder, and holds the images. The other holds their
    offsets and is the lock, so it is on this machine. A pickled copy opens both by their `links`.
    """

    def __init__(self, links: tuple[str, ...] = ()) -> None:
        self._links, self._lock = links, threading.Lock()
        self._files: list[IO[bytes]] = []
        self._offsets: dict[str, np.ndarray] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        with self._opened() as files:
            return RowGroupCache, (tuple(f"/proc/{os.getpid()}/fd/{x.fileno()}" for x in files),)

    def read(self, group: str, row: int, images: Iterator[bytes]) -> bytes:
        """Returns one of a row group's `images`. Only the first process to ask iterates them."""
        if group not in self._offsets:
            with self._opened() as (data, index):
                fcntl.lockf(index, fcntl.LOCK_EX)
                try:
                    self._unpack(group, images, data, index)
                finally:
                    fcntl.lockf(index, fcntl.LOCK_UN)
        start, stop = self._offsets[group][row : row + 2].tolist()
        return os.pread(self._files[0].fileno(), stop - start, start)

    def _unpack(
        self, group: str, images: Iterator[bytes], data: IO[bytes], index: IO[bytes]
    ) -> None:
        while index.tell() < os.fstat(index.fileno()).st_size:  # Other processes' new groups.
            self._offsets.update(pickle.load(index))
        if group not in self._offsets:
            try:
                offsets = np.cumsum([data.seek(0, os.SEEK_END), *map(data.write, images)])
            finally:  # Even half a group must be out of the buffer before the lock is let go.
                data.flush()
            pickle.dump({group: offsets}, index)
            index.flush()
            self._offsets[group] = offsets

    @contextlib.contextmanager
    def _opened(self) -> Iterator[list[IO[bytes]]]:
        """Yields the file of images and the file of offsets, to one thread at a time."""
        try:
            with self._lock:
                self._files = self._files or self._open_files()
                yield self._files
        except OSError as error:
            open_file_limit.raise_if_exhausted(error)
            raise UserError(
                f"Can't unpack Parquet's images into {cache_folder()}: {error.strerror}. "
                "Set VIT_JAX_CACHE to another folder."
            ) from error

    def _open_files(self) -> list[IO[bytes]]:
        files: list[IO[bytes]] = [Path(link).open("r+b") for link in self._links]  # noqa: SIM115
        if not files:
            cache_folder().mkdir(parents=True, exist_ok=True)
            files = [tempfile.TemporaryFile(dir=x) for x in (cache_folder(), None)]  # noqa: SIM115
        for file in files:
            weakref.finalize(self, file.close)
        return files
