"""Parquet, with the images' names or, as Hugging Face writes it, their bytes."""

import bisect
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vit_jax.data.decode import read_file
from vit_jax.data.layouts.tables.groups import names_group
from vit_jax.data.layouts.tables.scratch import Scratch
from vit_jax.data.layouts.tables.sheet import ITEM, Sheet, Stored, Text, reading, text_of
from vit_jax.errors import UserError
from vit_jax.names import fold

_BATCH = 32


class _Images:
    """Parquet can't be read by row, so the first read in a row group unpacks that group to disk."""

    def __init__(self, path: Path, column: str, groups: list[int], scratch: Scratch) -> None:
        self._path, self._column, self._scratch = path, column, scratch
        self._starts = [0, *itertools.accumulate(groups)]

    def read(self, row: int) -> bytes:
        group = bisect.bisect_right(self._starts, row) - 1
        key = f"{self._path} {self._column} {group}"
        return self._scratch.read(key, row - self._starts[group], self.stream([group]))

    def stream(self, groups: list[int] | None = None) -> Iterator[bytes]:
        with reading(self._path), _open(self._path) as file:
            for batch in file.iter_batches(_BATCH, groups, [self._column], use_threads=False):
                for cell in batch.column(0).to_pylist():
                    yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def read(path: Path, image_column: str | None, scratch: Scratch) -> Sheet:
    """The images' bytes are left unread, unless they have no names to be known by."""
    with reading(path), _open(path) as file:
        schema = file.schema_arrow
        holders = [field.name for field in schema if _holds_bytes(field.type)]
        plain = [field.name for field in schema if _is_plain(field.name, field.type)]
        table = file.read(plain, use_threads=False)
        columns = {name.strip(): _text(table[name]) for name in plain}
        for name in (x for field in schema for x in _nested_groups(field.name, field.type)):
            columns[name] = text_of(_leaf(file.read([name], use_threads=False)))
        sheet = Sheet(path, columns, lambda row: f"row {row + 1} of {path}", _class_names(schema))
        if image_column:
            holders = [name for name in holders if fold(name) == fold(image_column)]
        if len(holders) > 1 and not (holders := [x for x in holders if x == "image"]):
            raise UserError(f"{path} has several columns of images; set image_column to one.")
        if not holders:
            return sheet
        column, kind = holders[0], schema.field(holders[0]).type
        sizes = [file.metadata.row_group(x).num_rows for x in range(file.num_row_groups)]
        images = _Images(path, column, sizes, scratch)
        names = text_of([""] * sum(sizes))
        if pa.types.is_struct(kind) and kind.get_field_index("path") >= 0:
            names = text_of(pc.struct_field(file.read([f"{column}.path"])[column], "path"))
    paths = names
    if pc.any(pc.equal(names, "")).as_py():
        digests = text_of([hashlib.sha256(data).hexdigest()[:16] for data in images.stream()])
        names = pc.if_else(pc.equal(names, ""), digests, names)

    def read_image(row: int) -> bytes:
        data, file = images.read(row), paths[row].as_py()
        # Hugging Face may leave an image in its own file.
        return read_file(path.parent / file) if file and not data else data

    return dataclasses.replace(
        sheet, columns={column: names, **columns}, stored=Stored(column, read_image)
    )


def _open(path: Path) -> Any:
    return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_plain(name: str, kind: Any) -> bool:
    if _is_list(kind) and pa.types.is_floating(kind.value_type):  # Such as an embedding.
        return fold(name).startswith(("label", "target"))
    kind = kind.value_type if _is_list(kind) else kind
    return not (pa.types.is_nested(kind) or _holds_bytes(kind) or hasattr(kind, "storage_type"))


def _nested_groups(name: str, kind: Any) -> Iterator[str]:
    """Yields the paths of the fields within a struct that name a group, as `meta.patient_id`."""
    for field in kind if pa.types.is_struct(kind) else ():
        path = f"{name}.{field.name}"
        yield from _nested_groups(path, field.type)
        if names_group(path) and _is_plain(path, field.type) and not _is_list(field.type):
            yield path


def _leaf(table: Any) -> Any:
    """Returns the one field of a table that was read by a path such as `meta.patient_id`."""
    return _leaf(table.flatten()) if pa.types.is_struct(table.schema[0].type) else table.column(0)


def _text(column: Any) -> Text:
    if not _is_list(column.type):
        return text_of(column)
    joined = pc.binary_join(column.cast(pa.list_(pa.string())), ITEM)
    return text_of(pc.binary_join_element_wise("", joined, ITEM))


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Those of each of Hugging Face's `ClassLabel`s, alone or in a list."""
    try:
        features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError):
        return {}
    found = {}
    for column, feature in features.items():
        inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(inner, dict) and inner.get("_type") == "ClassLabel" and inner.get("names"):
            found[column] = [*map(str, inner["names"])]
    return found
