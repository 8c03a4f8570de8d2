"""WebDataset shards: tars in which the files of one example share a name up to its first dot."""

import json
import tarfile
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data import byte_ranges
from vit_jax.data.listing import has_image_ending
from vit_jax.data.tables import records
from vit_jax.data.tables.sheet import Sheet, Stored, reading
from vit_jax.errors import UserError
from vit_jax.names import printable

_IMAGE = "image"
_LONGEST_LABEL = 1 << 20

_Example = dict[str, tarfile.TarInfo]  # By what follows the first dot.


def read(path: Path, image_ending: str | None) -> Sheet:
    """Its columns are `cls`, `txt` and the fields of `json`. No file stays open."""
    if path.suffix.lower() != ".tar":
        raise UserError(
            f"{path} is compressed, so it can't be read by index; decompress it to a plain .tar."
        )
    rows, spans = [], []
    try:
        with reading(path), tarfile.open(path, "r:") as tar:
            for key, files in _examples(tar, path).items():
                image = _image_of(files, image_ending, f"{key} in {path}")
                if image:
                    rows.append({**_fields(tar, files, path), _IMAGE: printable(image.name)})
                    spans.append((image.offset_data, image.size))
    except tarfile.TarError as error:
        raise UserError(
            f"{path} is cut off, damaged or compressed ({error}); shards must be plain tars."
        ) from error
    columns = records.columns(rows, _IMAGE)
    places, names = np.array(spans, np.int64), columns[_IMAGE]

    def read_image(row: int) -> bytes:
        with reading(path), byte_ranges.opened(path) as read_range:
            return read_range(*places[row].tolist())

    return Sheet(
        path, columns, lambda row: f"{names[row]} in {path}", {}, Stored(_IMAGE, read_image)
    )


def _examples(tar: Any, path: Path) -> dict[str, _Example]:
    examples: dict[str, _Example] = {}
    for member in tar:
        folder, slash, name = member.name.rpartition("/")
        stem, _, ending = name.partition(".")
        if member.isdir() or not stem or "__MACOSX" in folder:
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


def _fields(tar: Any, files: _Example, path: Path) -> dict[str, str]:
    fields: dict[str, str] = {}
    for ending, member in files.items():
        if (kind := ending.rpartition(".")[2]) not in ("cls", "txt", "json"):
            continue
        try:
            text = tar.extractfile(member).read(_LONGEST_LABEL).decode("utf-8-sig")
            fields.update(records.cells(kind, json.loads(text) if kind == "json" else text))
        except (ValueError, RecursionError) as error:
            raise UserError(f"Can't read {member.name} in {path}: {error}.") from error
    return fields
