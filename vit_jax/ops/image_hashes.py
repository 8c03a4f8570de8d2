"""Hashes that identify an image by its content, and the search for copies among them.

An exact copy has the same decoded pixels, whatever its name or file format. A near copy was resized
or compressed again, and is found by a perceptual hash. docs/splits.md gives the rules and their
limits. Workdirs and exports store these hashes, so the way they are computed must never change.
"""

import functools
import hashlib
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Num, UInt8

HASH_BITS = 256
UNREADABLE = 0  # The digest of an image that can't be decoded. It matches nothing.

# An array of this type has one row for each image.
IMAGE_HASH = np.dtype(
    [
        ("digest", "<u8"),  # Of the decoded pixels.
        ("file_digest", "<u8"),  # Of the file's bytes.
        ("perceptual", "u1", HASH_BITS // 8),
        ("lossless_size", "<u4"),  # A code for the height and width, or 0 in a lossy format.
        ("exact_only", "?"),  # Whether the perceptual hash can't tell this image from others.
    ]
)

_NO_DIGEST = np.array([UNREADABLE], np.uint64)
_THUMBNAIL, _FREQUENCIES, _COLOUR_FREQUENCIES = 32, 8, 4
_RGB_TO_YCBCR = np.array([[0.299, -0.169, 0.5], [0.587, -0.331, -0.419], [0.114, 0.5, -0.081]])

# Distances are in bits. A photograph and its copy are within 5, and unrelated ones are 128 apart.
_STRICT_DISTANCE, _LOOSE_DISTANCE, _ALWAYS_GROUPED = 24, 48, 16
_VERY_CLOSE, _FAR = 12, 64
_NEIGHBOURS = 32
_UNRELATED = 96  # Stands in for the next neighbour where there is none.


class Copies(NamedTuple):
    """Pairs of images that are copies of each other, as the digests of each pair's two sides."""

    first: np.ndarray
    second: np.ndarray


def digest(*parts: bytes | memoryview) -> int:
    """Returns the first 64 bits of the SHA-256 of some bytes."""
    sha = hashlib.sha256()
    for part in parts:
        sha.update(part)
    return int.from_bytes(sha.digest()[:8])


def perceptual_hash(pixels: Num[np.ndarray, "height width 3"]) -> UInt8[np.ndarray, " 32"]:
    """Returns 256 bits that change little when an image is resized or compressed.

    They are the signs of fixed projections of the image's lowest frequencies (SimHash; Charikar,
    2002), so the number of bits that differ measures the angle between two images. An image of one
    colour gives all zeros.
    """
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    if min(pixels.shape[:2]) > 8 * _THUMBNAIL:  # Averaging is much quicker by a whole factor.
        pixels = cv2.resize(pixels, (8 * _THUMBNAIL,) * 2, interpolation=cv2.INTER_LINEAR)
    thumbnail = cv2.resize(pixels, (_THUMBNAIL,) * 2, interpolation=cv2.INTER_AREA)
    cosines, projections = _bases()
    channels = (thumbnail.astype(float) - thumbnail[0, 0]).transpose(2, 0, 1)
    return np.packbits((cosines @ channels @ cosines.T).ravel() @ projections > 0)


@functools.cache
def _bases() -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows of the cosine transform, and the projections from its RGB coefficients."""
    frequencies = np.arange(_FREQUENCIES)
    cosines = np.cos(np.outer(frequencies, np.arange(_THUMBNAIL) + 0.5) * np.pi / _THUMBNAIL)
    cosines[0] /= np.sqrt(2)
    radius = np.hypot(frequencies[:, None], frequencies).ravel()
    # Low frequencies are the strongest, so they are weighted down. JPEG keeps little of colour.
    brightness = np.sqrt(radius) * (radius < _FREQUENCIES)
    colour = np.sqrt(radius) * (radius < _COLOUR_FREQUENCIES) / 2
    weights = np.stack([brightness, colour, colour])
    # NumPy's generators may change between versions, and SHAKE does not.
    random = hashlib.shake_256(b"vit_jax").digest(weights.size * HASH_BITS // 8)
    signs = 2.0 * np.unpackbits(np.frombuffer(random, np.uint8)).reshape(*weights.shape, -1) - 1
    projections = np.einsum("rc,cf,cfb->rfb", _RGB_TO_YCBCR, weights, signs)
    return cosines, projections.reshape(-1, HASH_BITS)


def has_digest(images: np.ndarray, digests: np.ndarray) -> Bool[np.ndarray, " images"]:
    """Returns which of some hashed images have one of the digests, for their pixels or file."""
    digests = digests[digests != UNREADABLE]
    return np.isin(images["digest"], digests) | np.isin(images["file_digest"], digests)


def find_copies(queries: np.ndarray, references: np.ndarray, *, loose: bool = False) -> Copies:
    """Returns the exact and near copies that some hashed images have among others.

    A near copy must be close to its query, and clearly closer than the query's other neighbours.
    That keeps apart images which only look alike, such as pictures of one kind of shoe.

    Args:
      queries: the images to find copies of. They are the `first` of each pair.
      references: the images to search.
      loose: also pair images that may only be similar, for when pairing too many does no harm.
    """
    exact = np.setdiff1d(np.intersect1d(queries["digest"], references["digest"]), _NO_DIGEST)
    pairs = [(exact, exact)]
    queries, references = _distinct(queries), _distinct(references)
    if not len(references):
        return Copies(exact, exact)
    reference_signs, rows = _signs(references), max(2**24 // len(references), 64)
    for start in range(0, len(queries), rows):
        chunk = queries[start : start + rows]
        agreements = _signs(chunk) @ reference_signs.T
        own = references["digest"].searchsorted(chunk["digest"]).clip(max=len(references) - 1)
        is_own = references["digest"][own] == chunk["digest"]
        agreements[is_own, own[is_own]] = -HASH_BITS
        for row in np.flatnonzero(agreements.max(axis=1) >= HASH_BITS - 2 * _LOOSE_DISTANCE):
            query = chunk[row]
            distances = (HASH_BITS - agreements[row]) / 2
            near = near_copies(distances, loose=loose)
            found = references[near]
            # Lossless files of one size are often rendered, and alike without being copies.
            if query["lossless_size"] and not (loose or stand_alone(near, distances)):
                found = found[found["lossless_size"] != query["lossless_size"]]
            pairs.append((np.full(len(found), query["digest"]), found["digest"]))
    return Copies(*map(np.concatenate, zip(*pairs, strict=True)))


def near_copies(distances: np.ndarray, *, loose: bool = False) -> np.ndarray:
    """Returns the indices of one image's near copies, from its distance to every other image."""
    nearest = np.argpartition(distances, min(_NEIGHBOURS, len(distances) - 1))[: _NEIGHBOURS + 1]
    nearest = nearest[distances[nearest].argsort()]
    ordered = np.append(distances[nearest], _UNRELATED)[: _NEIGHBOURS + 1]
    this, following = ordered[:-1], ordered[1:]
    ends_copies = this <= (_LOOSE_DISTANCE if loose else _STRICT_DISTANCE)
    ends_copies &= 1.5 * this + 6 <= following
    if loose:
        ends_copies |= this <= _ALWAYS_GROUPED
    if not ends_copies.any():
        return nearest[:0]
    # Ties are all included, so that the result does not depend on the order of a sort.
    return np.flatnonzero(distances <= this[ends_copies].max())


def stand_alone(near: np.ndarray, distances: np.ndarray) -> bool:
    """Returns whether an image's near copies are very close to it, and all other images are far."""
    farthest, next_nearest = distances[near].max(initial=0), np.delete(distances, near)
    return bool(farthest <= _VERY_CLOSE and next_nearest.min(initial=HASH_BITS) >= _FAR)


def mark_look_alikes(images: np.ndarray, classes: np.ndarray) -> None:
    """Sets `exact_only` in each class whose images all look alike, as from one fixed camera."""
    order = classes.argsort(kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
        signs = _signs(_distinct(images[members])[:64])
        if len(signs) >= 4:
            distances = (HASH_BITS - signs @ signs.T)[np.triu_indices(len(signs), 1)] / 2
            images["exact_only"][members] |= np.median(distances) <= _LOOSE_DISTANCE


def _distinct(images: np.ndarray) -> np.ndarray:
    """Returns one row for each image that has a usable perceptual hash, sorted by digest."""
    usable = images[~images["exact_only"]]
    return usable[np.unique(usable["digest"], return_index=True)[1]]


def _signs(images: np.ndarray) -> np.ndarray:
    """Returns the hashes' bits as 1 and -1, so that a matrix product counts their agreements."""
    return 2 * np.unpackbits(images["perceptual"], axis=1).astype(np.float32) - 1
