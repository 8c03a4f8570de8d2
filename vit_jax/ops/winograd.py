"""3x3 convolutions by Winograd's F(4x4, 3x3) (Lavin and Gray, arXiv 1509.09308).

Each 4x4 tile of the output is A^T [(G k G^T) * (B^T x B)] A, which takes a quarter of the
multiplications. It is always float32, since the transforms magnify rounding errors.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax.ops.matmul import contract

_TILE, _SPAN = 4, 6
_POINTS = np.array([0, 2 / 3, -2 / 3, 1.5, -1.5])  # A fifth of the error of 0, ±1 and ±2.


def _evaluation(terms: int) -> np.ndarray:
    """From a polynomial's coefficients to its values at the points, and at infinity."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


# Each acts on both axes of a flattened tile.
_A, _G, _B = (
    np.kron(x, x).astype(np.float32)
    for x in (_evaluation(_TILE), _evaluation(3), np.linalg.inv(_evaluation(_SPAN)))
)


def tile_count(x: Array) -> int:
    """The rows of each matrix product for a batch of maps."""
    return len(x) * -(-x.shape[1] // _TILE) * -(-x.shape[2] // _TILE)


def convolve(
    x: Float[Array, "batch height width inputs"], kernel: Float[Array, "3 3 inputs outputs"]
) -> Float[Array, "batch height width outputs"]:
    """With a stride of 1 and one pixel of zero padding."""
    batch, height, width, inputs = x.shape
    filters = _mix(_G, kernel.reshape(9, inputs, -1))
    products = contract("nti,nio->nto", _mix(_B.T, _tiles(x, margin=1)), filters, "float32")
    rows, columns = -(-height // _TILE), -(-width // _TILE)
    tiles = _mix(_A.T, products).reshape(_TILE, _TILE, batch, rows, columns, -1)
    y = tiles.transpose(2, 3, 0, 4, 1, 5).reshape(batch, rows * _TILE, columns * _TILE, -1)
    return y[:, :height, :width]


def kernel_gradient(
    x: Float[Array, "batch height width inputs"],
    cotangent: Float[Array, "batch height width outputs"],
) -> Float[Array, "3 3 inputs outputs"]:
    """The transpose of `convolve` in its kernel."""
    inputs, outputs = _mix(_B.T, _tiles(x, margin=1)), _mix(_A, _tiles(cotangent, margin=0))
    gradient = _mix(_G.T, contract("nti,nto->nio", inputs, outputs, "float32"))
    return gradient.reshape(3, 3, *gradient.shape[1:])


def _tiles(x: Array, margin: int) -> Float[Array, "places tiles channels"]:
    span, (batch, height, width, channels) = _TILE + 2 * margin, x.shape
    x = jnp.pad(x, ((0, 0), *((margin, margin + -n % _TILE) for n in (height, width)), (0, 0)))
    pixels = jnp.arange(x.size // channels).reshape(x.shape[:3])
    corners = pixels[:batch, :height:_TILE, :width:_TILE].reshape(1, -1)
    places = pixels[0, :span, :span].reshape(-1, 1)
    return x.reshape(-1, channels).at[corners + places].get(mode="promise_in_bounds")


def _mix(matrix: np.ndarray, x: Array) -> Array:
    mixed = contract("mn,nv->mv", matrix, x.reshape(len(x), -1), "float32")
    return mixed.reshape(-1, *x.shape[1:])
