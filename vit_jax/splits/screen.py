"""Finding copies of held-out images as training reads them, for sets too large to check first."""

from typing import Any

import numpy as np

from vit_jax.data.decode import Pixels
from vit_jax.data.pipeline.batch import LEFT_OUT
from vit_jax.ops.image_copies import Sketches, near_copies, near_sketches, same_colour, stand_alone
from vit_jax.ops.image_hashes import UNREADABLE, mean_colour, perceptual_hash
from vit_jax.splits.hashing import name_of

_BANDS = np.arange(8, dtype=np.uint64) << np.uint64(32)
_MOST_COMPARED = 4


class Screen:
    """Recognises the images of one held-out split in the pixels that a loader has decoded.

    Hashes that differ in under eight bits share one of their eight 32-bit bands, so one look-up of
    the bands clears nearly every image. Only the rest are compared with the whole split.
    """

    def __init__(self, held_out: Any, hashes: np.ndarray) -> None:
        digests, indices = np.unique(hashes["digest"], return_index=True)
        self._split, self._indices = held_out, indices[digests != UNREADABLE]
        self._hashes = hashes[self._indices]
        self._bits = np.ascontiguousarray(self._hashes["perceptual"])
        self._bands = np.unique(np.append(self._bits.view(np.uint32) + _BANDS, ~np.uint64(0)))
        self._sketches = Sketches(self._hashes) if self._hashes["looks_alike"].any() else None

    def __call__(self, pixels: Pixels) -> str | None:
        """Returns a message if the image is a copy of a held-out one, and otherwise None."""
        bits, sketch = perceptual_hash(pixels)
        if self._sketches and sketch.any():
            for row in near_sketches(self._sketches.distances(sketch)).tolist():
                if self._hashes["looks_alike"][row] and self._is_copy(pixels, row, is_near=True):
                    return self._message(row)
        bands = bits.view(np.uint32) + _BANDS
        if not (self._bands[self._bands.searchsorted(bands)] == bands).any():
            return None
        differences = self._bits.view(np.uint64) ^ bits.view(np.uint64)
        distances = np.bitwise_count(differences).sum(axis=1, dtype=int)
        near = near_copies(distances)
        is_certain = stand_alone(near, distances)
        for row in distances.argsort(kind="stable")[:_MOST_COMPARED].tolist():
            is_near = row in near and not self._hashes["looks_alike"][row]
            if self._is_copy(pixels, row, is_near=is_near, is_certain=is_certain):
                return self._message(row)
        return None

    def _message(self, row: int) -> str:
        return f"{LEFT_OUT} {name_of(self._split, self._indices[row])}."

    def _is_copy(
        self, pixels: Pixels, row: int, *, is_near: bool, is_certain: bool = False
    ) -> bool:
        """Compares an image with a held-out one, whose hash `is_near` to its own or is not.

        Two lossless images of one size must be equal, unless the likeness `is_certain`.
        """
        index, image = int(self._indices[row]), self._hashes[row]
        reduced = getattr(self._split, "read_reduced", None)
        other = (reduced(index, min(pixels.shape[:2])) if reduced else self._split.read(index))[0]
        is_certain = is_certain and bool(same_colour(image, mean_colour(pixels)))
        is_resampled = is_certain or not image["lossless_size"] or other.shape != pixels.shape
        return (is_near and is_resampled) or np.array_equal(pixels, other)
