"""Reads WebDataset shards: tars in which an example's files share a name up to its first dot."""

import collections
import functools
import json
import tarfile
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data.damage import UnreachableError
from vit_jax.data.layouts import byte_ranges
from vit_jax.data.layouts.folder_names import split_in
from vit_jax.data.layouts.listing import UNSUPPORTED_SUFFIXES, has_image_ending
from vit_jax.data.layouts.tables.groups import names_group
from vit_jax.data.layouts.tables.table import Table, Text, reading, to_text
from vit_jax.data.layouts.tables.text_formats import json_cells
from vit_jax.errors import UserError
from vit_jax.names import printable

_IMAGE = "image"
_LONGEST_LABEL = 1 << 20
_LONGEST_NAME = 256
# The endings that webdataset decodes as a number or as text, and as JSON.
_TEXT, _JSON = ("cls", "cls2", "txt", "text"), ("json", "jsn")
_NOTES = ("readme", "license", "licence")

_Example = dict[str, tarfile.TarInfo]  # An example's files, by what follows the first dot.


def read(path: Path, image_ending: str | None) -> Table:
    """Reads a shard's `cls` and `txt` files and JSON fields as columns. No file stays open."""
    if path.suffix.lower() != ".tar":
        raise UserError(
            f"{path} is compressed, so it can't be read by index; decompress it to a plain .tar."
        )
    rows, spans, imageless = [], [], []
    try:
        with reading(path), tarfile.open(path, "r:") as tar:
            for key, files in _examples(tar, path).items():
                image = _image_of(files, image_ending, f"{key} in {path}")
                if image:
                    rows.append({**_fields(tar, files, path), ("", _IMAGE): printable(image.name)})
                    spans.append((image.offset_data, image.size))
                elif not _is_note(key, files):
                    imageless.append((key, files))
    except tarfile.TarError as error:
        raise UserError(
            f"{path} is cut off, damaged or compressed ({error}); shards must be plain tars."
        ) from error
    if imageless and (rows or split_in(path.name) or any(map(str.isdecimal, path.stem))):
        key, files = imageless[0]
        raise UserError(
            f"{key} in {path} has no {image_ending or 'image with a known ending'}, only "
            f"{', '.join(files)} ({len(imageless)} such example(s)). Convert its image to JPEG or "
            "PNG, or remove the example."
        )
    columns = _columns(rows)
    byte_spans, names = np.array(spans, np.int64), columns[_IMAGE]

    def read_image(row: int) -> bytes:
        with reading(path), byte_ranges.open_file(path) as read_range:
            data = read_range(*byte_spans[row].tolist())
        if len(data) < byte_spans[row, 1]:
            raise UnreachableError(path, "it has become shorter since it was opened")
        return data

    return Table(path, columns, lambda i: f"{names[i]} in {path}", _IMAGE, read_image=read_image)


def _examples(tar: Any, path: Path) -> dict[str, _Example]:
    """Groups a tar's files by their key, which is their path up to the first dot of the name."""
    examples: dict[str, _Example] = {}
    for member in tar:
        folder, slash, name = member.name.rpartition("/")
        stem, _, ending = name.partition(".")
        top = member.name.partition("/")[0]
        is_metadata = top.startswith("__") and top.endswith("__")  # As webdataset skips it.
        if member.isdir() or not stem or is_metadata or "__MACOSX" in folder:
            continue
        if not member.isreg() or member.issparse():
            raise UserError(f"{member.name} in {path} is a link or sparse; pack the file itself.")
        files = examples.setdefault(folder + slash + stem, {})
        if files.setdefault(ending.lower(), member) is not member:
            raise UserError(f"{path} has {member.name} twice; each example needs its own key.")
    # `tarfile` takes a missing or a damaged header for the end.
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"at byte {tar.offset}")
    return examples


def _image_of(files: _Example, wanted: str | None, name: str) -> tarfile.TarInfo | None:
    """Returns an example's only image, or the file with the `wanted` ending."""
    images = [ending for ending in files if has_image_ending(f".{ending}")]
    if wanted:
        images = [ending for ending in files if ending == wanted.lower().lstrip(".")]
    elif len(images) > 1:
        images = [ending for ending in images if "." not in ending] or images
    if len(images) > 1:
        raise UserError(f"{name} has {' and '.join(images)}; set image_column to one of those.")
    if not images and "cls" in files:
        raise UserError(f"{name} has a label, but no {wanted or 'image'}.")
    return files[images[0]] if images else None


def _is_note(key: str, files: _Example) -> bool:
    """Returns whether files with no image are notes such as `classes.txt`, and not an example."""
    stem = key.rpartition("/")[2]
    is_example = len(files) > 1 or any(map(str.isdecimal, stem))
    is_example |= any(f".{ending}".endswith((".cls", *UNSUPPORTED_SUFFIXES)) for ending in files)
    return stem.lower() in _NOTES or not is_example


def _fields(tar: Any, files: _Example, path: Path) -> dict[tuple[str, str], str]:
    """Returns an example's cells, each by its file's ending and the name of its field."""
    fields: dict[tuple[str, str], str] = {}
    for ending, member in files.items():
        start, _, kind = ending.rpartition(".")
        if kind == "gz" and start.rpartition(".")[2] in _TEXT + _JSON:
            raise UserError(f"{member.name} in {path} is compressed; pack it as plain text.")
        name = start if kind in _TEXT + _JSON else ending  # As in `0.patient.txt` or `0.patient`.
        is_id = member.size < _LONGEST_NAME and kind != "cls" and _names_split_or_group(name)
        if not (is_id or kind in _TEXT + _JSON):
            continue
        try:
            text = tar.extractfile(member).read(_LONGEST_LABEL).decode("utf-8-sig")
            value = json.loads(text) if kind in _JSON else text
            cells = json_cells(name if is_id else kind, value)
            fields.update(((ending, field), cell) for field, cell in cells)
        except (ValueError, RecursionError) as error:
            raise UserError(f"Can't read {member.name} in {path}: {error}.") from error
    return fields


@functools.cache
def _names_split_or_group(name: str) -> bool:
    return name == "split" or ("." not in name and names_group(name))


def _columns(rows: list[dict[tuple[str, str], str]]) -> dict[str, Text]:
    """Heads each column by its field. Files that disagree on a field each keep their own column."""
    by_field: dict[str, dict[str, Text]] = collections.defaultdict(dict)
    for ending, field in dict.fromkeys(key for row in rows for key in row):
        by_field[field][ending] = to_text([row.get((ending, field), "") for row in rows])
    columns = {_IMAGE: by_field.pop(_IMAGE, {"": to_text([])})[""]}
    for field, versions in by_field.items():
        first = next(iter(versions.values()))
        is_one_file = sum(ending.endswith(field) for ending in versions) < 2
        if is_one_file and all(first.equals(other) for other in versions.values()):
            columns[field] = first
        else:
            for ending, column in versions.items():
                columns[ending if ending.endswith(field) else f"{ending}.{field}"] = column
    return columns
