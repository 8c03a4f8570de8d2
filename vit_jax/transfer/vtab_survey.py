"""Reads every image of a VTAB task before training, to hash the splits and to find faults."""

import collections
import dataclasses
import hashlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from vit_jax.data.decode import Pixels, decode_image
from vit_jax.data.source import Split
from vit_jax.errors import UserError
from vit_jax.transfer.sweep import Splits
from vit_jax.transfer.vtab_sources import Source
from vit_jax.transfer.vtab_tasks import VtabTask

_LOG = logging.getLogger(__name__)


class _Image(NamedTuple):
    digest: bytes
    label: int


def survey(task: VtabTask, source: Source, *, decode: bool) -> tuple[Splits, Source]:
    """Returns the splits, fingerprinted by content, and the source with any new departures.

    With `decode`, an unreadable image is an error, since a score must count every one.
    """
    images = {name: _read(split, task, decode) for name, split in source.splits.items()}
    splits = Splits(*(_hashed(name, source.splits[name], images[name], task) for name in images))

    departures, both = list(source.departures), images["train800"] + images["val200"]
    if _contents(images["train800val200"]) == _contents(both):
        # In this order, their features serve it too.
        whole = Split.joined("train800val200", [splits.train, splits.validation])
        splits = splits._replace(whole=_hashed(whole.name, whole, both, task))
    else:
        departures.append(
            "train800val200 does not hold the files and labels of train800 and val200"
        )
        _LOG.warning("%s: %s.", task.name, departures[-1])
    return splits, source._replace(departures=departures)


def _read(split: Split, task: VtabTask, decode: bool) -> list[_Image]:
    def read(index: int) -> _Image:
        assert split.read_encoded
        data, name, label = split.read_encoded(index)
        if not 0 <= label < task.num_classes:
            raise UserError(f"The label {label} of {name} is not from 0 to {task.num_classes - 1}.")
        if decode:
            decode_image(data, name, needed_side=1)
        return _Image(hashlib.sha256(data).digest(), label)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(read, range(split.size)))


def _hashed(name: str, split: Split, images: list[_Image], task: VtabTask) -> Split:
    digest = hashlib.sha256(b"".join(x.digest + x.label.to_bytes(4) for x in images))
    sizes = np.bincount([image.label for image in images], minlength=task.num_classes)
    split = dataclasses.replace(
        split, name=name, fingerprint=digest.hexdigest(), class_sizes=tuple(sizes.tolist())
    )
    return _brightened(split) if task.tfds.startswith("dsprites") else split


def _brightened(split: Split) -> Split:
    """Scales dSprites' white from 1, as TFDS stores it, to 255. Folders usually have 255."""

    def read(index: int) -> tuple[Pixels, int]:
        pixels, label = split.read(index)
        return pixels * np.uint8(255 if pixels.max() == 1 else 1), label

    return dataclasses.replace(split, read=read, read_reduced=None, read_stored=None)


def _contents(images: list[_Image]) -> collections.Counter[tuple[bytes, int]]:
    return collections.Counter((image.digest, image.label) for image in images)
