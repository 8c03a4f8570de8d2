"""Sin-cos positions, and the resizing of learned position tables and patch kernels."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax.ops.resize import resize

Grid = tuple[int, int]


def sincos_table(grid: Grid, width: int) -> Float[Array, "1 patches width"]:
    """Returns big_vision's table, whose channels are each patch's sin x, cos x, sin y, cos y."""
    frequencies = 10_000.0 ** -np.linspace(0, 1, width // 4)
    y, x = np.indices(grid).reshape(2, -1, 1) * frequencies
    table = np.concatenate([np.sin(x), np.cos(x), np.sin(y), np.cos(y)], axis=-1)
    return jnp.asarray(table[None], jnp.float32)


def resize_patches(
    kernel: Float[np.ndarray, "rows columns inputs width"], size: Grid, rule: str
) -> Float[np.ndarray, "new_rows new_columns inputs width"]:
    """Resizes a patch kernel as FlexiViT does (arXiv 2212.08013), so tokens barely change."""
    rows, columns = (
        np.linalg.pinv(
            np.array(resize(jnp.eye(old)[None, :, None], (new, 1), rule), float)[0, :, 0]
        )
        for old, new in zip(kernel.shape, size, strict=False)
    )
    return np.einsum("hi,wj,hwcd->ijcd", rows, columns, kernel, optimize=True).astype(np.float32)


def resize_table(
    table: Float[Array, "1 slots width"], stored: Grid, grid: Grid, rule: str
) -> Float[Array, "1 new_slots width"]:
    """Resizes a position table from the `stored` grid to another, and keeps any prefix rows."""
    if stored == grid:
        return table
    first_patch, width = table.shape[1] - stored[0] * stored[1], table.shape[2]
    patches = resize(table[:, first_patch:].reshape(1, *stored, width), grid, rule)
    return jnp.concatenate([table[:, :first_patch], patches.reshape(1, -1, width)], axis=1)
