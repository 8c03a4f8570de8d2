"""Finds the copies among hashed images. docs/splits.md gives the rules and their limits.

An exact copy has the same decoded pixels, whatever its name or file format. A near copy was resized
or compressed again. It is found by its perceptual hash or, among images that all look alike, by its
sketch. `image_hashes.py` computes all three.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from vit_jax.ops.image_hashes import HASH_BITS, SKETCH_LENGTH, UNREADABLE

_NO_DIGEST = np.array([UNREADABLE], np.uint64)

# Distances are in bits. A photograph and its copy are within 5, and unrelated ones are 128 apart.
_STRICT_DISTANCE, _LOOSE_DISTANCE, _ALWAYS_GROUPED = 24, 48, 16
_VERY_CLOSE, _FAR = 12, 64
_NEIGHBOURS = 32
_UNRELATED = 96  # Stands in for the next neighbour where there is none.

# Distances between sketches. A resized JPEG of 128 pixels is within 1 of its original, and one of
# 32 pixels is within 3. Consecutive frames of a driving video are 10 or more apart.
_STRICT_SKETCH_DISTANCE, _LOOSE_SKETCH_DISTANCE = 4.0, 8.0
_MAX_COPIES_BY_SKETCH = 3


class Copies(NamedTuple):
    """Pairs of images that are copies of each other, as the digests of each pair's two sides."""

    first: np.ndarray
    second: np.ndarray


def has_digest(images: np.ndarray, digests: np.ndarray) -> Bool[np.ndarray, " images"]:
    """Returns which of some hashed images have one of the digests, for their pixels or file."""
    digests = digests[digests != UNREADABLE]
    return np.isin(images["digest"], digests) | np.isin(images["file_digest"], digests)


def find_copies(queries: np.ndarray, references: np.ndarray, *, loose: bool = False) -> Copies:
    """Returns the exact and near copies that some hashed images have among others.

    A near copy must be close to its query, and clearly closer than the query's other neighbours.
    That keeps apart images which are only similar, such as pictures of one kind of shoe.

    Args:
      queries: the images to find copies of. They are the `first` of each pair.
      references: the images to search.
      loose: also pair images that may only be similar, for when pairing too many does no harm.
    """
    found = (find(queries, references, loose=loose) for find in (copies_by_hash, copies_by_sketch))
    return Copies(*map(np.concatenate, zip(*found, strict=True)))


def copies_by_hash(queries: np.ndarray, references: np.ndarray, *, loose: bool = False) -> Copies:
    """Returns the part of `find_copies` that the digests and the perceptual hashes show."""
    exact = np.setdiff1d(np.intersect1d(queries["digest"], references["digest"]), _NO_DIGEST)
    pairs = [(exact, exact)]
    queries, references = (_distinct(x[~x["looks_alike"]]) for x in (queries, references))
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
            if query["lossless_size"] and not loose:
                is_certain = same_colour(found, query["mean_colour"]) & stand_alone(near, distances)
                found = found[is_certain | (found["lossless_size"] != query["lossless_size"])]
            pairs.append((np.full(len(found), query["digest"]), found["digest"]))
    return Copies(*map(np.concatenate, zip(*pairs, strict=True)))


def copies_by_sketch(queries: np.ndarray, references: np.ndarray, *, loose: bool = False) -> Copies:
    """Returns the part of `find_copies` that involves an image of a class that looks alike."""
    pairs = [(_NO_DIGEST[:0], _NO_DIGEST[:0])]
    queries, references = (_distinct(x[x["sketch"].any(axis=1)]) for x in (queries, references))
    if not references["looks_alike"].any():
        queries = queries[queries["looks_alike"]]
    if not len(references):
        return Copies(*pairs[0])
    sketches, rows = Sketches(references), max(2**24 // len(references), 64)
    for start in range(0, len(queries), rows):
        chunk = queries[start : start + rows]
        for query, distances in zip(chunk, sketches.distances(chunk["sketch"]), strict=True):
            own = references["digest"].searchsorted(query["digest"]).clip(max=len(references) - 1)
            if references["digest"][own] == query["digest"]:
                distances[own] = np.inf
            found = references[near_sketches(distances, loose=loose)]
            found = found[found["looks_alike"] | query["looks_alike"]]
            if query["lossless_size"] and not loose:
                found = found[found["lossless_size"] != query["lossless_size"]]
            pairs.append((np.full(len(found), query["digest"]), found["digest"]))
    return Copies(*map(np.concatenate, zip(*pairs, strict=True)))


class Sketches:
    """The sketches of some hashed images, from which others' distances can be measured."""

    def __init__(self, images: np.ndarray) -> None:
        sketches = images["sketch"].astype(np.float32)
        self._mean = sketches.mean(axis=0)  # Taking it away keeps small distances precise.
        self._sketches = sketches - self._mean
        self._squares = np.square(self._sketches).sum(axis=1)

    def distances(self, sketches: np.ndarray) -> np.ndarray:
        """Returns the root-mean-square difference of each given sketch from each of these."""
        given = sketches.astype(np.float32) - self._mean
        squares = np.square(given).sum(axis=-1, keepdims=True) - 2 * given @ self._sketches.T
        return np.asarray(np.sqrt((squares + self._squares).clip(min=0) / SKETCH_LENGTH))


def near_sketches(distances: np.ndarray, *, loose: bool = False) -> np.ndarray:
    """Returns the indices of one image's near copies, from its sketch's distance to all others."""
    limit, gap = (_LOOSE_SKETCH_DISTANCE, 1.5) if loose else (_STRICT_SKETCH_DISTANCE, 2.0)
    nearby = np.flatnonzero(distances <= gap * limit + 0.1)
    if len(nearby) == np.isfinite(distances).sum():  # The farthest image has no gap after it.
        ordered = np.sort(distances[nearby])
    else:
        ordered = np.append(np.sort(distances[nearby]), np.inf)
    ordered = ordered[: _MAX_COPIES_BY_SKETCH + 1]
    this, following = ordered[:-1], ordered[1:]
    ends_copies = (this <= limit) & (gap * this + 0.1 <= following)
    return nearby[distances[nearby] <= this[ends_copies].max(initial=-1)]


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


def same_colour(images: np.ndarray, colour: np.ndarray) -> Bool[np.ndarray, " images"]:
    """Returns which hashed images have about this mean colour, as a recompressed copy would."""
    return np.asarray(np.abs(images["mean_colour"].astype(int) - colour).max(axis=-1) <= 3)


def mark_look_alikes(images: np.ndarray, classes: np.ndarray) -> None:
    """Sets `looks_alike` in each class whose images all look alike, as from one fixed camera."""
    order = classes.argsort(kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
        signs = _signs(_distinct(images[members[~images["looks_alike"][members]]])[:64])
        if len(signs) >= 4:
            distances = (HASH_BITS - signs @ signs.T)[np.triu_indices(len(signs), 1)] / 2
            images["looks_alike"][members] |= np.median(distances) <= _LOOSE_DISTANCE


def _distinct(images: np.ndarray) -> np.ndarray:
    """Returns one row for each different image, sorted by digest."""
    return images[np.unique(images["digest"], return_index=True)[1]]


def _signs(images: np.ndarray) -> np.ndarray:
    """Returns the hashes' bits as 1 and -1, so that a matrix product counts their agreements."""
    return 2 * np.unpackbits(images["perceptual"], axis=1).astype(np.float32) - 1
