"""Digests of a checkpoint's arrays and description, since Orbax stores no checksums."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


class DamageError(Exception):
    """A checkpoint's files are not what was written. Failing to reach them is an `OSError`."""


def list_arrays(arrays: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns each array's shape, type and digest as JSON, or raises if a value is not finite."""
    digests = {name: _fetch_digest(array) for name, array in arrays.items()}
    if not all(is_finite for _, is_finite in digests.values()):
        raise FloatingPointError("An array is not finite.")
    return {
        name: {"shape": array.shape, "dtype": array.dtype.name, "digest": digests[name][0]}
        for name, array in arrays.items()
    }


def verify_arrays(arrays: Mapping[str, Any], listing: Mapping[str, Any]) -> None:
    """Raises `DamageError` unless the arrays have the digests that `list_arrays` gave."""
    # Every host must take part in every digest, so none may raise before they are all done.
    digests = {name: _fetch_digest(arrays[name])[0] for name in listing}
    for name, digest in digests.items():
        if digest != listing[name]["digest"]:
            raise DamageError(f"the array {name} does not match its digest")


def json_checksum(contents: Mapping[str, Any]) -> int:
    """Returns the CRC-32 of an object's JSON."""
    return zlib.crc32(json.dumps(contents).encode())


def _fetch_digest(array: Array) -> tuple[int, bool]:
    """Waits for `_digest`, since CPU devices can deadlock if several sums are under way at once."""
    digest, is_finite = jax.device_get(_digest(array))
    return int(digest), bool(is_finite)


@jax.jit
def _digest(array: Array) -> tuple[Array, Array]:
    """Returns a 32-bit digest of an array, and whether all its values are finite.

    The digest is the sum of a hash of each element's bits and position. A sum does not depend on
    the sharding, so each device hashes only its own shard. The hash is one-to-one, so a change to
    one element always changes the digest. Changing this function would need a new format.
    """
    width = min(8 * array.dtype.itemsize, 32)
    bits = array if array.dtype == bool else jax.lax.bitcast_convert_type(array, f"uint{width}")
    position = jnp.uint32(0)
    indices = jnp.indices(bits.shape, jnp.uint32, sparse=True)
    for length, index in zip(bits.shape, indices, strict=True):
        position = position * length + index
    hashes = bits.astype(jnp.uint32) ^ (position * jnp.uint32(0x9E3779B1))
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):  # MurmurHash3's last step.
        hashes = (hashes ^ (hashes >> shift)) * jnp.uint32(factor)
    return hashes.sum(dtype=jnp.uint32), jnp.isfinite(array).all()
