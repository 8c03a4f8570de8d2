"""Position tables: the fixed sin-cos one, and fitting a learned one to another grid."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax.ops.resize import resize

Grid = tuple[int, int]


def sincos_table(grid: Grid, width: int) -> Float[Array, "1 patches width"]:
    """big_vision's table: the channels are sin x, cos x, sin y and cos y, at whole coordinates."""
    frequencies = 10_000.0 ** -np.linspace(0, 1, width // 4)
    y, x = np.indices(grid).reshape(2, -1, 1) * frequencies
    table = np.concatenate([np.sin(x), np.cos(x), np.sin(y), np.cos(y)], axis=-1)
    return jnp.asarray(table[None], jnp.float32)


def resize_table(
    table: Float[Array, "1 slots width"], stored: Grid, grid: Grid, rule: str
) -> Float[Array, "1 new_slots width"]:
    """Resizes the patches' part of a table. A class token's slot, which comes first, is kept."""
    if stored == grid:
        return table
    first_patch, width = table.shape[1] - stored[0] * stored[1], table.shape[2]
    patches = resize(table[:, first_patch:].reshape(1, *stored, width), grid, rule)
    return jnp.concatenate([table[:, :first_patch], patches.reshape(1, -1, width)], axis=1)
