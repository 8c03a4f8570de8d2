"""Digests of annotations, which depend on what is annotated and not on how a file stores it."""

import array
import hashlib
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask


def digest(parts: Iterable[object]) -> str:
    """Returns the SHA-256 of the parts' printed forms."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(ascii(part).encode())
    return hashed.hexdigest()


def region_checksums(values: np.ndarray) -> dict[int, int]:
    """Returns, for each value in a label map, a checksum of the places where its runs start.

    A checksum doesn't depend on the value itself, so it can be taken before the values' classes
    are known. Together, the starts of all the runs determine the map.
    """
    flat = values.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    starts = starts[np.argsort(flat[starts], kind="stable")]
    found, firsts = np.unique(flat[starts], return_index=True)
    groups = np.split(starts.astype("<i8"), firsts[1:])
    return {int(x): zlib.crc32(group.tobytes()) for x, group in zip(found, groups, strict=True)}


def label_map_digest(regions: Iterable[tuple[int, int]]) -> str:
    """Returns a label map's digest, from the class and the checksum of each of its regions."""
    return digest(sorted(regions))


def objects_digest(objects: Sequence[Mapping[str, Any]]) -> str:
    """Returns a digest of the classes, flags, boxes, areas and masks of one image's objects."""
    hashed = hashlib.sha256()
    for x in objects:
        flags = bool(x.get("iscrowd")), bool(x.get("difficult"))
        numbers = [x["category_id"], *flags, x.get("area") or 0, *x["bbox"]]
        hashed.update(array.array("d", numbers).tobytes() + _mask_bytes(x.get("segmentation")))
    return hashed.hexdigest()


def _mask_bytes(mask: Any) -> bytes:
    """Returns a mask as bytes, which are the same for run lengths as numbers and as text."""
    try:
        if not isinstance(mask, Mapping):
            return b"|".join(array.array("d", polygon).tobytes() for polygon in mask or ())
        counts = mask["counts"]
        if isinstance(counts, list):
            counts = coco_mask.frPyObjects(dict(mask), *mask["size"])["counts"]
        return counts.encode() if isinstance(counts, str) else bytes(counts)
    except (KeyError, TypeError, ValueError, OverflowError):
        return ascii(mask).encode()  # A malformed mask is refused only by a model that uses it.
