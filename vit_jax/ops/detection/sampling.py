"""Reads feature maps at points between their cells, as torch's `grid_sample` does."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def sample_points(
    maps: Float[Array, "batch rows columns width"], points: Float[Array, "batch points 2"]
) -> Float[Array, "batch points width"]:
    """Interpolates bilinearly at each (x, y), which run from 0 to 1. Outside, the maps are zero."""
    batch, rows, columns, width = maps.shape
    cells, total = maps.reshape(batch, rows * columns, width), jnp.zeros(())
    for row, row_weight in _neighbours(points[..., 1], rows):
        for column, column_weight in _neighbours(points[..., 0], columns):
            values = jnp.take_along_axis(cells, (row * columns + column)[..., None], axis=1)
            total += values * (row_weight * column_weight)[..., None]
    return total


def _neighbours(fraction: Array, length: int) -> list[tuple[Array, Array]]:
    """Returns the index and the weight of the cell on either side of each point, along one axis."""
    place = fraction * length - 0.5
    before = jnp.floor(place)
    sides = (before, 1 - (place - before)), (before + 1, place - before)
    return [
        (cell.clip(0, length - 1).astype(jnp.int32), weight * ((cell >= 0) & (cell < length)))
        for cell, weight in sides
    ]
