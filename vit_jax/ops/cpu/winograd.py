"""3x3 convolutions by Winograd's F(4x4, 3x3) (Lavin and Gray, arXiv 1509.09308).

Each 4x4 tile of the output is A^T [(G k G^T) * (B^T x B)] A, which takes a quarter of the
multiplications. It is always float32, since the transforms magnify rounding errors.
"""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax.ops import hardware
from vit_jax.ops.matmul import contract

_TILE, _SPAN = 4, 6
_BAND_VALUES = 170_000  # Tiles times channels: about 25 MB once they are transformed.
_POINTS = np.array([0, 2 / 3, -2 / 3, 1.5, -1.5])  # They round less than the usual 1 and 2 do.


def _evaluation_matrix(terms: int) -> np.ndarray:
    """Returns the matrix that evaluates a polynomial at `_POINTS` and at infinity."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_A = _evaluation_matrix(_TILE).astype(np.float32)
_B = np.linalg.inv(_evaluation_matrix(_SPAN)).astype(np.float32)
_G = np.kron(_evaluation_matrix(3), _evaluation_matrix(3)).astype(
    np.float32
)  # For a flattened kernel.


def tile_count(x: Array) -> int:
    """Returns the number of 4x4 tiles that cover a batch of maps."""
    return len(x) * -(-x.shape[1] // _TILE) * -(-x.shape[2] // _TILE)


def convolve(
    x: Float[Array, "batch height width inputs"], kernel: Float[Array, "3 3 inputs outputs"]
) -> Float[Array, "batch height width outputs"]:
    """Applies a 3x3 convolution with a stride of 1 and one pixel of zero padding."""
    batch, height, width, inputs = x.shape
    filters = contract("nk,kv->nv", _G, kernel.reshape(9, -1), "float32")
    filters, bands = filters.reshape(len(_G), inputs, -1), _Bands.of(x, kernel.shape[-1])
    padded = bands.padded(x, 1)

    def one_band(index: Array | int) -> Array:
        y = contract("nti,nio->nto", bands.tiles(padded, index, _B.T), filters, "float32")
        y = y.reshape(_SPAN, _SPAN, batch, bands.rows // _TILE, bands.columns // _TILE, -1)
        y = _combine(_A.T, [y[:, column] for column in range(_SPAN)], axis=4)
        return _combine(_A.T, list(y), axis=2).reshape(batch, bands.rows, bands.columns, -1)

    y = bands.map(one_band, padded).swapaxes(0, 1)
    return jax.lax.collapse(y, 1, 3)[:, :height, :width]


def kernel_gradient(
    x: Float[Array, "batch height width inputs"],
    cotangent: Float[Array, "batch height width outputs"],
) -> Float[Array, "3 3 inputs outputs"]:
    """Returns the gradient of `convolve` with respect to its kernel."""
    bands = _Bands.of(x, cotangent.shape[-1])
    maps = bands.padded(x, 1), bands.padded(cotangent, 0)

    def one_band(index: Array | int) -> Array:
        tiles = (bands.tiles(y, index, matrix) for y, matrix in zip(maps, (_B.T, _A), strict=True))
        products = contract("nti,nto->nio", *tiles, "float32")
        return contract("kn,nv->kv", _G.T, products.reshape(len(_G), -1), "float32")

    return bands.map(one_band, maps[1]).sum(axis=0).reshape(3, 3, x.shape[-1], -1)


@dataclasses.dataclass(frozen=True)
class _Bands:
    """Cuts a large map into `count` horizontal bands, since its tiles take twice its memory."""

    count: int
    rows: int
    columns: int

    @classmethod
    def of(cls, x: Array, outputs: int) -> Self:
        down, across = (-(-n // _TILE) for n in x.shape[1:3])
        wanted = max(tile_count(x) * max(x.shape[-1], outputs) // _BAND_VALUES, 1)
        each = -(-down // wanted)
        return cls(-(-down // each), each * _TILE, across * _TILE)

    def padded(self, x: Array, margin: int) -> Array:
        spare = (self.count * self.rows - x.shape[1], self.columns - x.shape[2])
        sides = ((margin, margin + n) for n in spare)
        return hardware.materialise(jnp.pad(x, ((0, 0), *sides, (0, 0))))

    def map(self, function: Callable[[Array | int], Array], read: Array) -> Array:
        """Stacks `function(index)` for each band, in memory taken only once `read` exists."""
        if self.count == 1:
            return function(0)[None]
        function = jax.jit(function)  # Traced once.
        zeros = hardware.zeros_after(read, (self.count, *jax.eval_shape(function, 0).shape))
        return jax.lax.fori_loop(0, self.count, lambda n, x: x.at[n].set(function(n)), zeros)

    def tiles(
        self, padded: Array, index: Array | int, matrix: np.ndarray
    ) -> Float[Array, "36 tiles channels"]:
        """Applies a matrix to both axes of each tile. One with six columns takes the margin too."""
        span = matrix.shape[1]
        x = jax.lax.dynamic_slice_in_dim(padded, index * self.rows, self.rows + span - _TILE, 1)
        x = hardware.materialise(x)
        x = _combine(matrix, [x[:, n : n + self.rows : _TILE] for n in range(span)], axis=0)
        x = _combine(matrix, [x[..., n : n + self.columns : _TILE, :] for n in range(span)], axis=1)
        return x.reshape(_SPAN**2, -1, padded.shape[-1])


def _combine(matrix: np.ndarray, parts: list[Array], axis: int) -> Array:
    """Computes `matrix @ parts` on a new axis, as a fused sum, which beats so thin a matmul."""
    others = [n for n in range(parts[0].ndim + 1) if n != axis]
    terms = [
        jnp.expand_dims(part, axis) * np.expand_dims(column, tuple(others))
        for part, column in zip(parts, matrix.T, strict=True)
    ]
    return hardware.materialise(sum(terms[1:], terms[0]))  # So XLA computes it only once.
