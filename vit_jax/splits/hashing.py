"""Reading the images of a split to hash them."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from vit_jax.data.decode import UnreadableImageError, decode_image, decode_layers
from vit_jax.data.images import encoded_of, layers_of
from vit_jax.data.pixel_range import Layers
from vit_jax.devices import hosts
from vit_jax.errors import UserError
from vit_jax.io.console import progress_bar
from vit_jax.names import printable
from vit_jax.ops.image_copies import mark_look_alikes
from vit_jax.ops.image_hashes import IMAGE_HASH, digest, mean_colour, perceptual_hash

_CHUNK = 64
_QUICK_SIDE = 64  # At this size, a hash is within a few bits of the whole image's.
_JPEG = b"\xff\xd8"


def hash_images(
    split: Any, indices: Sequence[int] | None = None, *, quickly: bool = False
) -> np.ndarray:
    """Returns a row of `IMAGE_HASH` for each image of a split, or for those at some indices.

    The hosts share the reading, and each gets the whole result. With `quickly`, a JPEG is decoded
    at a reduced size, and the digest of its file stands in for that of its pixels.
    """
    chosen = np.arange(split.size) if indices is None else np.asarray(indices, int)
    ours = np.array_split(chosen, jax.process_count())[jax.process_index()].tolist()
    rows, failure = b"", None
    try:
        rows = _hash_on_threads(split, ours, quickly)
    except (UserError, OSError) as error:
        if jax.process_count() == 1:
            raise
        failure = str(error)
    shares = hosts.gather([rows.hex(), failure])
    if failures := [failure for _, failure in shares if failure]:
        raise UserError(failures[0])
    hashes = np.frombuffer(bytearray.fromhex("".join(rows for rows, _ in shares)), IMAGE_HASH)
    mark_look_alikes(hashes, classes_of(split, chosen.tolist()))
    return hashes


def classes_of(split: Any, indices: Sequence[int]) -> np.ndarray:
    """Returns the images' classes if each has one that is known unread, and otherwise zeros."""
    read_label = getattr(split, "read_label", None)
    if not read_label or np.ndim(read_label(0)):
        return np.zeros(len(indices), int)
    return np.array([read_label(index) for index in indices], int).clip(0)


def name_of(split: Any, index: int | np.integer) -> str:
    """Returns an image's file, or else its place in the split, for a message."""
    if hasattr(split, "scenes"):
        return printable(split.scenes[index].name)
    return printable(getattr(split, "name_of", f"{split.name}[{{}}]".format)(int(index)))


def _hash_on_threads(split: Any, indices: list[int], quickly: bool) -> bytes:
    def hash_chunk(start: int) -> bytes:
        rows = [_hash_image(split, index, quickly) for index in indices[start : start + _CHUNK]]
        return np.array(rows, IMAGE_HASH).tobytes()

    starts, chunks = range(0, len(indices), _CHUNK), []
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        with progress_bar("Looking for copies", len(starts)) as advance:
            for chunk in pool.map(hash_chunk, starts):
                chunks.append(chunk)
                advance()
    finally:
        pool.shutdown(cancel_futures=True)
    return b"".join(chunks)


def _hash_image(split: Any, index: int, quickly: bool) -> tuple[Any, ...]:
    try:
        (colour, alpha), file = _read(split, index, quickly)
    except UnreadableImageError:
        return 0, 0, 0, 0, 0, True, 0
    parts = [np.ascontiguousarray(colour).data]
    if alpha is not None and alpha.min() < 255:
        parts.append(np.ascontiguousarray(alpha).data)
        colour = (colour - np.float32(128)) * (alpha[..., None] / np.float32(255))  # On grey.
    height, width = colour.shape[:2]
    size = 0 if _may_be_lossy(file) else (height * 65_521 + width) % 2**32
    perceptual, sketch = perceptual_hash(colour)
    of_file = digest(file) if file else 0
    of_pixels = of_file if quickly and file.startswith(_JPEG) else digest(*parts)
    return of_pixels, of_file, perceptual, size, mean_colour(colour), not perceptual.any(), sketch


def _read(split: Any, index: int, quickly: bool) -> tuple[Layers, bytes]:
    """Returns an image as it is stored, and its file's bytes, which are empty if it has no file."""
    if not getattr(split, "read_stored", None):
        return Layers(split.read(index)[0]), b""
    image, name = split.read_stored(index)[:2]
    if encoded := encoded_of(image, name):
        if quickly and encoded[0].startswith(_JPEG):
            return Layers(decode_image(*encoded, needed_side=_QUICK_SIDE)), encoded[0]
        return decode_layers(*encoded), encoded[0]
    return layers_of(image, name), b""


def _may_be_lossy(file: bytes) -> bool:
    """Whether a file starts as JPEG, lossy WebP, AVIF or HEIC does."""
    return file.startswith(_JPEG) or file[12:16] in (b"VP8 ", b"VP8X") or file[4:8] == b"ftyp"
