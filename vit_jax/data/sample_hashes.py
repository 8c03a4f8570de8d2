"""Hashes a sample of a split's files, so that a resumed run can notice that they have changed."""

import collections
import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from vit_jax.data import images
from vit_jax.data.damage import UnreadableImageError

_SAMPLE_SIZE, _IMAGES_PER_CLASS = 512, 3
_MANY_SHARDS = 64

# An image's index, its class if it was sampled to represent that class, and its hash.
SampleHash = tuple[int, int | None, str]


def hash_sample(split: Any) -> list[SampleHash]:
    """Hashes images from all through a split, and a few of each class, if it has `read_stored`."""
    if not getattr(split, "read_stored", None):
        return []
    chosen = dict.fromkeys(cheap_spread(split, _SAMPLE_SIZE)) | _first_of_each_class(split)
    hashes = zip(chosen.items(), _hash_images(split, list(chosen)), strict=True)
    return [(index, label, digest) for (index, label), digest in hashes if digest]


def has_changed(split: Any, recorded: Sequence[SampleHash]) -> bool:
    """Returns whether most of the recorded images have changed, or all those of some class.

    Replacing one damaged file doesn't count, even if its class has no other.
    """
    if not (recorded and getattr(split, "read_stored", None)):
        return False
    current = _hash_images(split, [index for index, _, _ in recorded])
    changed: dict[int | None, list[bool]] = collections.defaultdict(list)
    for (_, label, before), now in zip(recorded, current, strict=True):
        changed[label].append(now not in (None, before))
    in_total = sum(map(sum, changed.values()))
    changed.pop(None, None)
    in_whole_classes = sum(len(flags) for flags in changed.values() if all(flags))
    return in_total > len(recorded) / 2 or in_whole_classes > 1


def spread_indices(size: int, count: int) -> list[int]:
    """Returns up to `count` evenly spaced indices below `size`."""
    return list(np.linspace(0, size - 1, min(size, count), dtype=int).tolist())


def cheap_spread(split: Any, count: int) -> list[int]:
    """Returns up to `count` indices from all through a split, which are cheap to read.

    If there are many shards, they are each one's first records, since reaching the middle of a
    TFRecord file means reading half of it.
    """
    shards = split.stored_at()[:, 0] if getattr(split, "stored_at", None) else np.zeros(1)
    if shards[-1] < _MANY_SHARDS or (np.diff(shards) < 0).any():  # Only TFDS's are in order.
        return spread_indices(split.size, count)
    depths = np.arange(split.size) - shards.searchsorted(shards)
    return sorted(depths.argsort(kind="stable")[:count].tolist())


def _first_of_each_class(split: Any) -> dict[int, int]:
    """Maps the indices of each class's first few images to that class, if the labels are cheap."""
    sizes = getattr(split, "class_sizes", None)
    if not (sizes and getattr(split, "read_label", None) and np.ndim(split.read_label(0)) == 0):
        return {}
    wanted = [min(size, _IMAGES_PER_CLASS) for size in sizes]
    total, found = sum(wanted), {}
    for index in range(split.size):
        label = int(split.read_label(index))
        if 0 <= label < len(wanted) and wanted[label]:
            wanted[label] -= 1
            found[index] = label
        if len(found) == total:
            break
    return found


def _hash_images(split: Any, indices: Sequence[int]) -> list[str | None]:
    """Returns the hash of each image's file or array, or None for one that can't be read."""

    def hash_image(index: int) -> str | None:
        try:
            image, name = split.read_stored(index)[:2]
            encoded = images.encoded_of(image, name)
            data = encoded[0] if encoded else images.layers_of(image, name).as_bytes()
        except UnreadableImageError:
            return None
        return hashlib.sha256(data).hexdigest()[:16] if data else None

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(hash_image, indices))
