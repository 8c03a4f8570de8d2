"""Sin-cos and rotary positions, and the resizing of learned position tables and patch kernels."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from vit_jax.ops.resize import resize

Grid = tuple[int, int]


def sincos_table(grid: Grid, width: int) -> Float[Array, "1 patches width"]:
    """Returns big_vision's table, whose channels are each patch's sin x, cos x, sin y, cos y."""
    frequencies = 10_000.0 ** -np.linspace(0, 1, width // 4)
    y, x = np.indices(grid).reshape(2, -1, 1) * frequencies
    table = np.concatenate([np.sin(x), np.cos(x), np.sin(y), np.cos(y)], axis=-1)
    return jnp.asarray(table[None], jnp.float32)


def rotate(
    x: Float[Array, "batch first heads d"],
    grid: Grid,
    tokens: int,
    base: float,
    places: Int[Array, "batch remaining"] | None = None,
) -> Float[Array, "batch first heads d"]:
    """Applies DINOv3's rotary positions (arXiv 2508.10104) to queries or keys.

    Channels i and i + d/2 turn together, by an angle that follows the patch's row or column. Those
    coordinates run from -1 to 1 at any size. The whole sequence has `tokens` tokens and ends with
    the `grid`; those in front do not turn. `x` holds its first tokens or, if some were merged
    away, the first of those at the indices `places`.
    """
    periods = base ** np.linspace(0, 1, x.shape[-1] // 4, endpoint=False)
    centres = 2 * (np.indices(grid).reshape(2, -1).T + 0.5) / grid - 1
    angles = (2 * np.pi * centres[..., None] / periods).reshape(len(centres), 1, -1)
    angles = np.pad(angles, ((tokens - len(angles), 0), (0, 0), (0, 0)))
    tables = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first = x.shape[1]
    cos, sin = (y[:first] if places is None else jnp.asarray(y)[places[:, :first]] for y in tables)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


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
