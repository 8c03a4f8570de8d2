"""RoIAlign (He et al., arXiv 1703.06870), with mmcv's half-pixel shift and adaptive sampling.

A bin is the mean of ceil(its size) samples along each axis, so the count varies from box to box.
But the result is linear in the map and separable, so a box is a matrix of weights for each axis.
The maps are cut into tiles, and a loop runs over only the tiles that each box touches.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from vit_jax.ops import hardware
from vit_jax.ops.convolution import cut_patches
from vit_jax.ops.derivatives import differentiable
from vit_jax.ops.detection.boxes import area
from vit_jax.ops.matmul import contract

_TILE = 8
_FINEST_SIDE = 56
_BITMAPS_AT_ONCE = 8
_NEAR_SAMPLES = 6  # Samples are over half a cell apart, so no more can reach one cell.


class _Regions(NamedTuple):
    """Where each box lies on its own level's map, in cells. Pairs are (y, x)."""

    start: Float[Array, "boxes 2"]
    extent: Float[Array, "boxes 2"]
    grid: Int[Array, "boxes 2"]
    first_tile: Int[Array, " boxes"]  # The index of that map's first tile, among all maps' tiles.
    wanted: Bool[Array, " boxes"]


def pyramid_level(boxes: Float[Array, "*boxes 4"], levels: int) -> Int[Array, "*boxes"]:
    """Returns the level that suits each box's size, counted from the finest (FPN's Eq. 1)."""
    # This is the floor of a logarithm, written as comparisons because ONNX export lacks `log2`.
    ratio = jnp.sqrt(area(boxes)) / _FINEST_SIDE + 1e-6
    passed = ((ratio >= 2**level).astype(int) for level in range(1, levels))
    return sum(passed, jnp.zeros(ratio.shape, int))


@hardware.replaceable
def roi_align(
    maps: Sequence[Float[Array, "batch rows columns channels"]],
    strides: Sequence[int],
    boxes: Float[Array, "batch boxes 4"],
    size: int,
    wanted: Bool[Array, "batch boxes"] | None = None,
) -> Float[Array, "batch boxes size size channels"]:
    """Crops each box from the level that suits it. Boxes get no gradient; unwanted ones are 0."""
    (batch, count, _), boxes = boxes.shape, jax.lax.stop_gradient(boxes)
    if not count:
        return jnp.zeros((batch, 0, size, size, maps[0].shape[-1]))
    tiles, level = [_cut_tiles(x) for x in maps], pyramid_level(boxes, len(maps))
    counts = np.array([len(x) for x in tiles])
    first = jnp.asarray(counts.cumsum() - counts)[level]
    first += jnp.arange(batch)[:, None] * jnp.asarray(counts // batch)[level]
    cells = (boxes / jnp.asarray(strides)[level, None] - 0.5).reshape(-1, 4)
    regions = _Regions(
        start=cells[:, 1::-1],
        extent=cells[:, :1:-1] - cells[:, 1::-1],
        grid=jnp.asarray([x.shape[1:3] for x in maps])[level.ravel()],
        first_tile=first.ravel(),
        wanted=jnp.isfinite(cells).all(axis=1) & (True if wanted is None else wanted.ravel()),
    )
    crops = _crop(jnp.concatenate(tiles), *regions, size, int(counts.sum()))
    return crops.reshape(batch, count, size, size, -1)


def crop_bitmaps(
    bitmaps: UInt8[Array, "objects height bytes"],
    which: Int[Array, " boxes"],
    boxes: Float[Array, "boxes 4"],
    size: int,
) -> Float[Array, "boxes size size"]:
    """Crops the bit-packed mask `which[i]` to `boxes[i]`, giving each bin's covered share."""

    def crop(example: tuple[Array, Array]) -> Array:
        index, box = example
        bitmap, start, extent = jnp.unpackbits(bitmaps[index], -1), box[:2] - 0.5, box[2:] - box[:2]
        columns, rows = (
            _bin_weights(start[axis], extent[axis], size, jnp.arange(length), length)
            for axis, length in enumerate(bitmap.shape[::-1])
        )
        return contract(
            "iw,jw->ij", contract("ih,hw->iw", rows, bitmap, "float32"), columns, "float32"
        )

    # Each box unpacks a whole bitmap into floats, 4.3 MB at COCO's size, so only a few go at once.
    at_once = None if hardware.platform() == "cpu" else _BITMAPS_AT_ONCE
    return jax.lax.map(crop, (which, boxes), batch_size=at_once)


def _bin_weights(
    start: Array, extent: Array, bins: int, cells: Array, length: Array | int
) -> Float[Array, "bins cells"]:
    """Returns the weight of each of `cells` in each bin of one box, along an axis of `length`."""
    step, count = extent / bins, jnp.ceil(extent / bins)
    gap = jnp.maximum(step / jnp.maximum(count, 1), 1e-6)
    first = (start + jnp.arange(bins) * step + gap / 2)[:, None]
    nearest = jnp.where(count > 1, jnp.maximum(jnp.floor((cells - 1 - first) / gap), 0), 0)
    total = jnp.zeros((bins, len(cells)))
    for offset in range(_NEAR_SAMPLES):
        place = first + (nearest + offset) * gap
        exists = (nearest + offset < count) & (place >= -1) & (place <= length)
        total += exists * jnp.maximum(1 - abs(jnp.clip(place, 0, length - 1) - cells), 0)
    return total / jnp.maximum(count, 1)


def _cut_tiles(x: Array) -> Float[Array, "tiles cells channels"]:
    x = jnp.pad(x, ((0, 0), *((0, -n % _TILE) for n in x.shape[1:3]), (0, 0)))
    return cut_patches(x, (_TILE, _TILE)).reshape(-1, _TILE**2, x.shape[-1])


def _over_tiles(regions: _Regions, size: int, add: Callable[..., Array], total: Array) -> Array:
    """Folds `add(total, boxes, tiles, weights)` over every pair of a box and a tile it touches."""
    low, high = (
        jnp.clip(x, 0, regions.grid - 1).astype(int) // _TILE
        for x in (regions.start, regions.start + regions.extent + 1)
    )
    spans, group = high - low + 1, hardware.loop_width()
    counts = jnp.where(regions.wanted, spans.prod(axis=1), 0)
    ends = counts.cumsum()

    def pair(number: Array) -> tuple[Array, Array, Array]:
        box = jnp.minimum((ends <= number).sum(), len(ends) - 1)
        place = low[box] + jnp.stack(jnp.divmod(number - ends[box] + counts[box], spans[box, 1]))
        start, extent, grid, first_tile, _ = jax.tree.map(lambda x: x[box], regions)
        cells = place[:, None] * _TILE + jnp.arange(_TILE)
        rows, columns = hardware.materialise(
            jax.vmap(_bin_weights, (0, 0, None, 0, 0))(start, extent, size, cells, grid)
        )
        tile, exists = first_tile + place[0] * -(-grid[1] // _TILE) + place[1], number < ends[-1]
        return box, jnp.where(exists, tile, 0), jnp.where(exists, jnp.kron(rows, columns), 0)

    def add_group(index: Array, total: Array) -> Array:
        return add(total, *jax.vmap(pair)(index * group + jnp.arange(group)))

    return jax.lax.fori_loop(0, -(-ends[-1] // group), add_group, total)


def _gather_crops(tiles: Array, regions: _Regions, size: int, tile_count: int) -> Array:
    def add(crops: Array, box: Array, tile: Array, weights: Array) -> Array:
        return crops.at[box].add(contract("nbt,ntc->nbc", weights, tiles[tile], "float32"))

    zeros = hardware.zeros_after(tiles, (len(regions.grid), size**2, tiles.shape[-1]))
    return _over_tiles(regions, size, add, zeros)


def _scatter_crops(crops: Array, regions: _Regions, size: int, tile_count: int) -> Array:
    def add(tiles: Array, box: Array, tile: Array, weights: Array) -> Array:
        return tiles.at[tile].add(contract("nbt,nbc->ntc", weights, crops[box], "float32"))

    zeros = hardware.zeros_after(crops, (tile_count, _TILE**2, crops.shape[-1]))
    return _over_tiles(regions, size, add, zeros)


def _with_transpose(
    apply: Callable[..., Array], transpose: Callable[..., Array]
) -> Callable[..., Array]:
    """Makes a linear `apply` differentiable by its `transpose`. Autodiff can't reverse its loop.

    The result takes an array, then the fields of `_Regions`, then `size` and `tile_count`.
    """

    def plain(x: Array, *rest: Any) -> Array:
        return apply(x, _Regions(*rest[:-2]), *rest[-2:])

    def forward(x: Array, *rest: Any) -> tuple[Array, tuple[Array, ...]]:
        return linear(x, *rest), rest[:-2]

    def tangent(regions: tuple[Array, ...], dx: Array, *rest: Any) -> Array:
        return linear(dx, *regions, *rest[-2:])

    def backward(regions: tuple[Array, ...], cotangent: Array, *sizes: int) -> tuple[Array]:
        return (_with_transpose(transpose, apply)(cotangent, *regions, *sizes),)

    linear: Callable[..., Array] = differentiable(
        forward, tangent, backward, 1 + len(_Regions._fields), plain
    )
    return linear


_crop = _with_transpose(_gather_crops, _scatter_crops)
