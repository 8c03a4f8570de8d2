"""3x3 convolutions by Winograd's F(4x4, 3x3) (Lavin and Gray, arXiv 1509.09308).

Each 4x4 tile of the output is A^T [(G k G^T) * (B^T x B)] A, which takes a quarter of the
multiplications. It is always float32, since the transforms magnify rounding errors.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax.ops import hardware
from vit_jax.ops.matmul import contract

_TILE, _SPAN = 4, 6
_POINTS = np.array([0, 2 / 3, -2 / 3, 1.5, -1.5])  # They round less than the usual 1 and 2 do.


def _evaluation(terms: int) -> np.ndarray:
    """From a polynomial's coefficients to its values at the points, and at infinity."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_A = _evaluation(_TILE).astype(np.float32)
_B = np.linalg.inv(_evaluation(_SPAN)).astype(np.float32)
_G = np.kron(_evaluation(3), _evaluation(3)).astype(np.float32)  # For a flattened kernel.


def tile_count(x: Array) -> int:
    """The rows of each matrix product for a batch of maps."""
    return len(x) * -(-x.shape[1] // _TILE) * -(-x.shape[2] // _TILE)


def convolve(
    x: Float[Array, "batch height width inputs"], kernel: Float[Array, "3 3 inputs outputs"]
) -> Float[Array, "batch height width outputs"]:
    """With a stride of 1 and one pixel of zero padding."""
    batch, height, width, inputs = x.shape
    filters = contract("nk,kv->nv", _G, kernel.reshape(9, -1), "float32")
    y = contract("nti,nio->nto", _tiles(x, _B.T), filters.reshape(len(_G), inputs, -1), "float32")
    y = y.reshape(_SPAN, _SPAN, batch, -(-height // _TILE), -(-width // _TILE), -1)
    y = _mixed(_A.T, [y[:, column] for column in range(_SPAN)], axis=4)
    y = _mixed(_A.T, list(y), axis=2)
    return y.reshape(batch, y.shape[1] * _TILE, -1, y.shape[-1])[:, :height, :width]


def kernel_gradient(
    x: Float[Array, "batch height width inputs"],
    cotangent: Float[Array, "batch height width outputs"],
) -> Float[Array, "3 3 inputs outputs"]:
    """The transpose of `convolve` in its kernel."""
    products = contract("nti,nto->nio", _tiles(x, _B.T), _tiles(cotangent, _A), "float32")
    gradient = contract("kn,nv->kv", _G.T, products.reshape(len(_G), -1), "float32")
    return gradient.reshape(3, 3, *products.shape[1:])


def _tiles(x: Array, matrix: np.ndarray) -> Float[Array, "36 tiles channels"]:
    """Applies a matrix to both axes of each tile. One with six columns takes the margin too."""
    span, (_, height, width, channels) = matrix.shape[1], x.shape
    margin = (span - _TILE) // 2
    x = jnp.pad(x, ((0, 0), *((margin, margin + -n % _TILE) for n in (height, width)), (0, 0)))
    x = hardware.materialise(x)
    x = _mixed(matrix, [x[:, n : n + height : _TILE] for n in range(span)], axis=0)
    x = _mixed(matrix, [x[..., n : n + width : _TILE, :] for n in range(span)], axis=1)
    return x.reshape(_SPAN**2, -1, channels)


def _mixed(matrix: np.ndarray, parts: list[Array], axis: int) -> Array:
    """`matrix @ parts`, on a new axis. As one fused loop, it is faster than a product so thin."""
    others = [n for n in range(parts[0].ndim + 1) if n != axis]
    terms = [
        jnp.expand_dims(part, axis) * np.expand_dims(column, others)
        for part, column in zip(parts, matrix.T, strict=True)
    ]
    return hardware.materialise(sum(terms[1:], terms[0]))
