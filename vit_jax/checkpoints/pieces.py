"""Arrays as the pieces that one host holds of them, and those pieces as files of bytes."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

_FILE_BYTES = 2**26  # A bucket takes several files at once faster than it takes one.


class Piece(NamedTuple):
    """A block of an array, and the index of its first element."""

    start: tuple[int, ...]
    values: np.ndarray


@dataclasses.dataclass(frozen=True)
class Share:
    """What one host saves of an array. It is a leaf of a tree, as the array was."""

    shape: tuple[int, ...]
    dtype: np.dtype
    pieces: Sequence[Piece]

    @classmethod
    def of(cls, x: Any) -> "Share":
        """A plain array is its own only piece."""
        if isinstance(x, Share):
            return x
        x = np.asarray(x)
        return cls(x.shape, x.dtype, [Piece((0,) * x.ndim, x)])


def by_name(tree: Any) -> dict[str, Any]:
    """The leaves of any tree, in order, under their `/`-joined paths."""
    leaves = jax.tree.leaves_with_path(tree)
    named = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}
    if len(named) < len(leaves):
        raise ValueError("two of its arrays have the same path")
    return named


def grouped(shares: Mapping[str, Share]) -> Iterator[list[tuple[str, Piece]]]:
    """The pieces that go into each file, with their arrays' names."""
    group, size = [], 0
    for name, share in shares.items():
        for piece in share.pieces:
            group.append((name, piece))
            if (size := size + piece.values.nbytes) >= _FILE_BYTES:
                yield group
                group, size = [], 0
    if group:
        yield group


def encoded(piece: Piece) -> memoryview:
    """Its bytes in row-major order, which as a rule needs no copy."""
    return piece.values.ravel().view(np.uint8).data


def fill(arrays: Mapping[str, np.ndarray], contents: bytes, places: Sequence[Any]) -> None:
    """Puts a file's pieces into their arrays. Each has a name, a start and a shape in `places`."""
    offset = 0
    for name, start, shape in places:
        values = np.frombuffer(contents, arrays[name].dtype, math.prod(shape), offset)
        block = tuple(slice(at, at + n) for at, n in zip(start, shape, strict=True))
        arrays[name][block] = values.reshape(shape)
        offset += values.nbytes
