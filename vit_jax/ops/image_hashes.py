"""Hashes that identify an image by its content. `image_copies.py` compares them.

Workdirs and exports store these hashes, so the way they are computed must never change.
"""

import functools
import hashlib

import cv2
import numpy as np
from jaxtyping import Float, Num, UInt8

HASH_BITS, SKETCH_LENGTH = 256, 32
UNREADABLE = 0  # The digest of an image that can't be decoded. It matches nothing.

# An array of this type has one row for each image.
IMAGE_HASH = np.dtype(
    [
        ("digest", "<u8"),  # Of the decoded pixels.
        ("file_digest", "<u8"),  # Of the file's bytes.
        ("perceptual", "u1", HASH_BITS // 8),
        ("lossless_size", "<u4"),  # A code for the height and width, or 0 in a lossy format.
        ("mean_colour", "u1", 3),  # Of an 8-bit image. The perceptual hash ignores it.
        ("looks_alike", "?"),  # Whether the perceptual hash can't tell this image from others.
        ("sketch", "<f2", SKETCH_LENGTH),  # It can tell such images apart. Zeros mean none.
    ]
)

_THUMBNAIL, _FREQUENCIES, _COLOUR_FREQUENCIES = 32, 8, 4
_SKETCH_UNIT = 512  # It keeps the sketch of an 8-bit image well within the range of float16.
_RGB_TO_YCBCR = np.array([[0.299, -0.169, 0.5], [0.587, -0.331, -0.419], [0.114, 0.5, -0.081]])


def digest(*parts: bytes | memoryview) -> int:
    """Returns the first 64 bits of the SHA-256 of some bytes."""
    sha = hashlib.sha256()
    for part in parts:
        sha.update(part)
    return int.from_bytes(sha.digest()[:8])


def mean_colour(pixels: Num[np.ndarray, "height width 3"]) -> UInt8[np.ndarray, " 3"]:
    """Returns the mean of each channel of an 8-bit image, and zeros for any other."""
    means = cv2.mean(pixels)[:3] if pixels.dtype == np.uint8 else (0, 0, 0)
    return np.round(means).astype(np.uint8)


def perceptual_hash(
    pixels: Num[np.ndarray, "height width 3"],
) -> tuple[UInt8[np.ndarray, " 32"], Float[np.ndarray, " 32"]]:
    """Returns 256 bits and a sketch, which change little when an image is resized or compressed.

    The bits are the signs of fixed projections of the image's lowest frequencies (SimHash;
    Charikar, 2002), so the number that differ measures the angle between two images. The sketch is
    the first few projections themselves, so a background that two images share cancels in their
    difference. An image of one colour gives all zeros.
    """
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    if min(pixels.shape[:2]) > 8 * _THUMBNAIL:  # Averaging is much quicker by a whole factor.
        pixels = cv2.resize(pixels, (8 * _THUMBNAIL,) * 2, interpolation=cv2.INTER_LINEAR)
    thumbnail = cv2.resize(pixels, (_THUMBNAIL,) * 2, interpolation=cv2.INTER_AREA)
    cosines, projections = _bases()
    channels = (thumbnail.astype(float) - thumbnail[0, 0]).transpose(2, 0, 1)
    projected = (cosines @ channels @ cosines.T).ravel() @ projections
    sketch = projected[:SKETCH_LENGTH] / _SKETCH_UNIT
    return np.packbits(projected > 0), sketch.clip(-6e4, 6e4).astype(np.float16)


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
