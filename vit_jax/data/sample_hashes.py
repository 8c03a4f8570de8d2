"""Digests of a sample of a split's files, by which a resumed run notices that they have changed."""

import collections
import hashlib
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from vit_jax.data import images
from vit_jax.data.decode import UnreadableImageError

_SPREAD, _OF_A_CLASS, _AT_ONCE = 512, 3, 1024
_MANY_SHARDS = 64

# An image's index, its class if it was taken for that class's sake, and its digest.
Mark = tuple[int, int | None, str]


def marks_of(split: Any) -> list[Mark]:
    """Images from all through a split, and a few of each class. It needs `read_stored`."""
    if not getattr(split, "read_stored", None):
        return []
    chosen: dict[int, int | None] = dict.fromkeys(cheap_spread(split, _SPREAD))
    sizes = getattr(split, "class_sizes", None)
    if sizes and getattr(split, "read_label", None) and np.ndim(split.read_label(0)) == 0:
        wanted = collections.Counter({n: min(x, _OF_A_CLASS) for n, x in enumerate(sizes) if x})
        for index in range(split.size):
            if (label := int(split.read_label(index))) in wanted:
                chosen[index], wanted[label] = label, wanted[label] - 1
                if not wanted[label]:
                    del wanted[label]
                if not wanted:
                    break
    pairs = zip(chosen.items(), digests(split, [*chosen]), strict=True)
    return [(index, label, digest) for (index, label), digest in pairs if digest]


def has_changed(split: Any, marks: Sequence[Mark]) -> bool:
    """Whether the names now stand for other images: most of them, or a whole class's.

    Replacing a damaged file or two is no change.
    """
    if not (marks and getattr(split, "read_stored", None)):
        return False
    changes: dict[int | None, list[bool]] = collections.defaultdict(list)
    for (_, label, digest), now in zip(marks, digests(split, [x[0] for x in marks]), strict=True):
        changes[label].append(now not in (None, digest))
    every = [x for group in changes.values() for x in group]
    classes = [x for label, x in changes.items() if label is not None and all(x)]
    return sum(every) > len(every) / 2 or sum(map(len, classes)) > 1


def spread(size: int, most: int) -> list[int]:
    """Up to `most` indices, evenly through a split."""
    return list(np.linspace(0, size - 1, min(size, most), dtype=int).tolist())


def cheap_spread(split: Any, most: int) -> list[int]:
    """Returns up to `most` indices from all through a split, which are cheap to read.

    If there are many shards, they are each one's first records, since reaching the middle of a
    TFRecord file means reading half of it.
    """
    shards = split.stored_at()[:, 0] if getattr(split, "stored_at", None) else np.zeros(1)
    if shards[-1] < _MANY_SHARDS or (np.diff(shards) < 0).any():  # Only TFDS's are in order.
        return spread(split.size, most)
    depths = np.arange(split.size) - shards.searchsorted(shards)
    return sorted(depths.argsort(kind="stable")[:most].tolist())


def digests(split: Any, indices: Sequence[int]) -> Iterable[str | None]:
    """Of each image's file or array, or None if it can't be read."""

    def digest(index: int) -> str | None:
        try:
            image, name = split.read_stored(index)[:2]
            encoded = images.encoded_of(image, name)
            data = encoded[0] if encoded else images.layers_of(image, name).as_bytes()
        except UnreadableImageError:
            return None
        return hashlib.sha256(data).hexdigest()[:16] if data else None

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for first in range(0, len(indices), _AT_ONCE):
            yield from pool.map(digest, indices[first : first + _AT_ONCE])
