"""Positions: the fixed sin-cos table, rotary ones, and fitting learned weights to another grid."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from vit_jax.ops.resize import resize

Grid = tuple[int, int]


def sincos_table(grid: Grid, width: int) -> Float[Array, "1 patches width"]:
    """big_vision's table: the channels are sin x, cos x, sin y and cos y, at whole coordinates."""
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
    """DINOv3's rotary positions (arXiv 2508.10104), on the first of `tokens` that end in a grid.

    Channels i and i + d/2 turn together, by an angle that follows the patch's row or column. Those
    run from -1 to 1 at any size. The tokens in front of the grid do not turn. If some tokens
    are gone, `places` says which remain.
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
    """FlexiViT's rule (arXiv 2212.08013): a resized patch gets nearly its old token."""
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
    """Resizes the patches' part of a table. The slots in front of it are kept."""
    if stored == grid:
        return table
    first_patch, width = table.shape[1] - stored[0] * stored[1], table.shape[2]
    patches = resize(table[:, first_patch:].reshape(1, *stored, width), grid, rule)
    return jnp.concatenate([table[:, :first_patch], patches.reshape(1, -1, width)], axis=1)
