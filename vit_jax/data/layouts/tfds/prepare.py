"""Copies a data set into ArrayRecord shards that TFDS reads, for `vit-jax prepare`.

A shard gets its name only once it is whole, and `dataset_info.json` comes last. The names hold a
digest of the source, and the options, so an interrupted copy is never finished with other ones.
"""

import functools
import io
import json
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter
from PIL import ExifTags, Image
from tensorflow_datasets.proto import tf_example_pb2

from vit_jax.data.damage import UnreadableImageError
from vit_jax.data.datasets import open_dataset
from vit_jax.data.decode import decode_image, is_opaque_8_bit
from vit_jax.data.layouts.tfds.tfds_source import EXACT_NAMES, TfdsDataset
from vit_jax.data.source import Dataset, Encoded, Split, name_of_copies
from vit_jax.errors import UserError, abridged
from vit_jax.io import storage
from vit_jax.io.console import progress_bar
from vit_jax.io.files import locked, read_json, replacing, write_json
from vit_jax.io.outputs import OutputFolder, writing_folder
from vit_jax.io.storage import Location
from vit_jax.names import quoted

_LOG = logging.getLogger(__name__)

_INFO = "dataset_info.json"
_METADATA = ("features.json", "label.labels.txt", _INFO)
_VERSION = "1.0.0"
_JPEG = b"\xff\xd8"
_JPEG_QUALITY = 95


def prepare(
    source: str,
    out: Location,
    *,
    short_side: int | None = None,
    shard_images: int = 2048,
    skip_unreadable: bool = False,
    tfds_data_dir: str | None = None,
    overwrite: bool = False,
) -> None:
    """Copies every labelled split, in its order. `short_side` shrinks the images that exceed it.

    With `overwrite`, the files that describe the shards are replaced even if a user changed them.
    """
    if storage.as_path(source).resolve() in (out.resolve(), *out.resolve().parents):
        raise UserError(f"{out} lies within the data; choose an --out outside it.")
    dataset: Any = open_dataset(source, tfds_data_dir)
    if not (isinstance(dataset, TfdsDataset) or hasattr(dataset, "paths")):
        raise UserError(f"{source} needs no preparing; name class folders, a table or a TFDS set.")
    if dataset.problem != "single_label":
        raise UserError(f"Shards hold one class for each image, and {source} is {dataset.problem}.")
    splits = [dataset.split(name) for name in dataset.split_names]
    name = f"{name_of_copies(dataset.classes, splits)}_{short_side or 0}_{shard_images}"
    found = sorted(path.name for path in out.glob("[!.]*"))
    others = [x for x in found if not x.startswith(f"{name}-")]
    if others and (others == found or not set(others) <= {*_METADATA, EXACT_NAMES}):
        raise UserError(
            f"{out} holds other work, or a copy of other data or with other options "
            f"({abridged(others, 2)}); choose another --out."
        )

    out.mkdir(parents=True, exist_ok=True)
    with (
        locked(out, f"Another process is writing in {out}."),
        writing_folder(out, "prepare", overwrite=overwrite, hide_from_data=False) as output,
    ):
        _remove_damaged_json(out)
        output.claim([*_METADATA, EXACT_NAMES])  # A shard is known as ours by its name.
        record = functools.partial(_record, short_side=short_side, skip=skip_unreadable)
        shards = {x.name: _copy_split(dataset, x, out / name, shard_images, record) for x in splits}
        _write_metadata(output, out, name, dataset.classes, shards)
    _LOG.info("Use it with --config.dataset=%s", quoted(out))


def _remove_damaged_json(out: Location) -> None:
    """Removes a description of the shards that can't be parsed, so that it is written again."""
    for path in (out / name for name in (*_METADATA, EXACT_NAMES) if name.endswith(".json")):
        try:
            read_json(path)
        except (UserError, FileNotFoundError):
            path.unlink(missing_ok=True)


def _copy_split(
    dataset: Dataset,
    split: Split,
    stem: Location,
    shard_images: int,
    record: Callable[[Split, int], bytes | None],
) -> list[int]:
    """Writes the shards that are missing, damaged or out of date, and returns all lengths."""
    count, lengths = math.ceil(split.size / shard_images), []
    path_of = dataset.paths(split.name) if hasattr(dataset, "paths") else None
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress_bar(split.name, count) as advance:
        for shard, first in enumerate(range(0, split.size, shard_images)):
            path = stem.parent / f"{stem.name}-{split.name}.array_record-{shard:05}-of-{count:05}"
            indices = range(first, min(first + shard_images, split.size))
            length = _usable_length(path, map(path_of, indices) if path_of else ())
            if length is None:
                (stem.parent / _INFO).unlink(missing_ok=True)
                length = _write_shard(path, pool.map(functools.partial(record, split), indices))
                _LOG.info("Wrote shard %d of %d of %s.", shard + 1, count, split.name)
            lengths.append(length)
            advance()
    if not sum(lengths):
        raise UserError(f"None of the images in {split.name} can be read.")
    skipped = split.size - sum(lengths)
    _LOG.info("%s has %d images, with %d unreadable left out.", split.name, sum(lengths), skipped)
    return lengths


def _usable_length(shard: Location, sources: Iterable[Path]) -> int | None:
    """Returns a shard's number of images, or None if it is missing, damaged or out of date."""
    if not shard.exists():
        return None
    written = storage.modification_time(shard)
    try:
        # A file that is copied into place may keep an old mtime, but never its ctime.
        if any(source.stat().st_ctime > written for source in sources):
            return None
        with storage.fetch_local_copy(shard) as local:
            return len(ArrayRecordReader(str(local)).read_all()) or None
    except (OSError, RuntimeError):
        return None


def _write_shard(path: Location, records: Iterable[bytes | None]) -> int:
    with replacing(path, scratch_name=".shard") as scratch:
        # One record in a group, for random access. The images are compressed already.
        writer, written = ArrayRecordWriter(str(scratch), "group_size:1,uncompressed"), 0
        try:
            for record in filter(None, records):
                writer.write(record)
                written += 1
            writer.close()
        except RuntimeError as error:
            raise UserError(f"Can't write {path}: {error}") from error
    return written


def _record(split: Split, index: int, *, short_side: int | None, skip: bool) -> bytes | None:
    """Returns one example as a serialised record, or None if it is unreadable and skipped."""
    assert split.read_encoded
    try:
        image = split.read_encoded(index)
        data = _encode(image, short_side)
    except UnreadableImageError as error:
        if not skip:
            raise UserError(f"{error} To go on, replace it or pass --skip_unreadable.") from error
        _LOG.warning("%s It is left out.", error)
        return None
    example = tf_example_pb2.Example()
    example.features.feature["image"].bytes_list.value.append(data)
    example.features.feature["label"].int64_list.value.append(image.label)
    return bytes(example.SerializeToString())


def _encode(image: Encoded, short_side: int | None) -> bytes:
    """Returns an image as an upright JPEG or PNG, which any decoder reads alike.

    An upright JPEG that needn't shrink keeps its bytes. So does an image of over 8 bits or with
    transparency, because each run chooses its own levels and background.
    """
    upright = Image.fromarray(decode_image(image.data, image.name))
    if not is_opaque_8_bit(image.data, image.name):
        return image.data
    is_jpeg = image.data.startswith(_JPEG)
    if short_side and min(upright.size) > short_side:
        width, height = np.rint(np.multiply(upright.size, short_side) / min(upright.size))
        upright = upright.resize((int(width), int(height)), Image.Resampling.BICUBIC)
    elif is_jpeg:
        header = Image.open(io.BytesIO(image.data))
        if header.mode != "CMYK" and header.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            return image.data
    stream = io.BytesIO()
    upright.save(stream, "JPEG" if is_jpeg else "PNG", quality=_JPEG_QUALITY)
    return stream.getvalue()


def _write_metadata(
    output: OutputFolder,
    out: Location,
    name: str,
    classes: Sequence[str],
    shards: Mapping[str, list[int]],
) -> None:
    """Writes the files that describe the shards to TFDS."""
    # TFDS keeps a name on each line of UTF-8, strips them, and drops the blank ones.
    listed = [x if x and x == x.strip() and x.isprintable() else json.dumps(x) for x in classes]
    if exact := {x: meant for x, meant in zip(listed, classes, strict=True) if x != meant}:
        write_json(output.scratch / EXACT_NAMES, exact)
    features = tfds.features.FeaturesDict(
        {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=listed)}
    )
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version(_VERSION), str(out), "")
    info = tfds.core.DatasetInfo(builder=identity, features=features)
    info.set_file_format("array_record")
    splits = [tfds.core.SplitInfo(split, lengths, num_bytes=0) for split, lengths in shards.items()]
    info.set_splits(tfds.core.SplitDict(splits))
    info.write_to_directory(output.scratch)
    description = (output.scratch / _INFO).read_bytes()
    (output.scratch / _INFO).unlink()
    output.publish()  # The description comes last, since it marks the data set as complete.
    (output.scratch / _INFO).write_bytes(description)
