"""The layers of RF-DETR: its projector, its proposals, and its decoder with deformable attention.

Boxes here are a centre and a size, as fractions of the image.
"""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn.initializers import Initializer
from jaxtyping import Array, Bool, Float

from vit_jax.models.layers import Dense, LayerNorm, PaddedConv, parameter
from vit_jax.models.shapes import Map, Tokens
from vit_jax.models.transformer import Attention, BlockOptions
from vit_jax.ops.detection.sampling import sample_points
from vit_jax.ops.matmul import contract

Boxes = Float[Array, "*boxes 4"]

NORM_EPS = 1e-5
NORMAL, ZEROS = nn.initializers.normal(0.02), nn.initializers.zeros
RARE_CLASS_BIAS = nn.initializers.constant(-math.log(99))  # Every class starts at 1%.
_PROPOSAL_SIDE = 0.05


def refine(boxes: Boxes, deltas: Boxes) -> Boxes:
    """Moves each box by a share of its size, and scales it by the exponential of a delta."""
    centre, size = boxes[..., :2], boxes[..., 2:]
    return jnp.concatenate([centre + deltas[..., :2] * size, size * jnp.exp(deltas[..., 2:])], -1)


class Projector(nn.Module):
    """YOLOv8's C2f block, with LayerNorm: a chain of convolutions whose every output is kept."""

    width: int
    num_blocks: int
    precision: str

    @nn.compact
    def __call__(self, x: Map) -> Map:
        def unit(x: Map, features: int, window: int, name: str) -> Map:
            conv = PaddedConv(features, window, self.precision, bias_init=None, name=f"{name}_conv")
            return nn.silu(LayerNorm(NORM_EPS, name=f"{name}_norm")(conv(x)))

        half = self.width // 2
        maps = [unit(x, 2 * half, 1, "first")]
        x = maps[0][..., half:]
        for index in range(self.num_blocks):
            x = unit(unit(x, half, 3, f"chain{index}_1"), half, 3, f"chain{index}_2")
            maps.append(x)
        return LayerNorm(1e-6, name="norm")(unit(jnp.concatenate(maps, -1), self.width, 1, "last"))


class _DenseOfGroups(nn.Module):
    """A dense layer for each group of queries. An input with fewer groups uses the first ones."""

    features: int
    groups: int
    kernel_init: Initializer = NORMAL
    bias_init: Initializer = ZEROS

    @nn.compact
    def __call__(self, x: Float[Array, "groups batch tokens width"]) -> Array:
        used, batch, tokens, width = x.shape
        kernels = parameter(self, "kernels", self.kernel_init, (self.groups, width, self.features))
        biases = parameter(self, "biases", self.bias_init, (self.groups, self.features))
        y = contract("gnw,gwf->gnf", x.reshape(used, -1, width), kernels[:used], "float32")
        return (y + biases[:used, None]).reshape(used, batch, tokens, self.features)


class Proposals(nn.Module):
    """Chooses the cells of a feature map that look most like objects, and proposes a box for each.

    These boxes are where the decoder's queries start. Training has several groups of queries, and
    each group chooses its cells with layers of its own.
    """

    num_classes: int
    groups: int

    @nn.compact
    def __call__(
        self, x: Map, visible: Bool[Array, "batch rows columns"], used: int, count: int
    ) -> tuple[Array, Array, Boxes]:
        """Returns the features, logits and boxes of `count` cells, for the first `used` groups."""
        batch, width = len(x), x.shape[-1]
        anchors, is_inside = _anchors(visible)
        cells = x.reshape(batch, -1, width) * is_inside[..., None]

        dense = functools.partial(_DenseOfGroups, groups=self.groups)
        embed = dense(width, name="embedding")
        scales = parameter(self, "norm_scales", nn.initializers.ones, (self.groups, width))
        biases = parameter(self, "norm_biases", ZEROS, (self.groups, width))
        classify = dense(self.num_classes, bias_init=RARE_CLASS_BIAS, name="classes")

        def features_of(cells: Array) -> Array:
            y = embed(cells)
            y -= y.mean(axis=-1, keepdims=True)
            y /= jnp.sqrt(jnp.square(y).mean(axis=-1, keepdims=True) + NORM_EPS)
            return y * scales[:used, None, None] + biases[:used, None, None]

        # Choosing has no gradient, so only the chosen cells are computed again for one.
        every = jnp.broadcast_to(cells, (used, *cells.shape))
        scores = jax.lax.stop_gradient(classify(features_of(every))).max(axis=-1)
        _, best = jax.lax.top_k(jnp.where(is_inside, scores, np.float32(-np.inf)), count)

        def take(values: Array) -> Array:
            rows = best.swapaxes(0, 1).reshape(batch, -1, 1)
            chosen = jnp.take_along_axis(values, rows, axis=1)
            return chosen.reshape(batch, used, count, -1).swapaxes(0, 1)

        y = features = features_of(take(cells))
        for index in range(2):
            y = nn.relu(dense(width, name=f"box_dense{index}")(y))
        boxes = refine(take(anchors), dense(4, kernel_init=ZEROS, name="box_dense2")(y))
        return features.swapaxes(0, 1), classify(features).swapaxes(0, 1), boxes.swapaxes(0, 1)


def _anchors(visible: Bool[Array, "batch rows columns"]) -> tuple[Boxes, Array]:
    """Returns a small box on each cell, and which cells are neither padding nor at the edge."""
    batch, rows, columns = visible.shape
    places = np.indices((rows, columns), np.float32)[::-1].reshape(2, -1).T + 0.5
    centres = places / visible_cells(visible)[:, None]
    is_inside = visible.reshape(batch, -1) & (abs(centres - 0.5).max(axis=-1) < 0.49)
    boxes = jnp.concatenate([centres, jnp.full_like(centres, _PROPOSAL_SIDE)], axis=-1)
    return boxes * is_inside[..., None], is_inside


def visible_cells(visible: Bool[Array, "batch rows columns"]) -> Float[Array, "batch 2"]:
    """Returns the number of columns and of rows that lie on each image."""
    counted = visible.astype(jnp.float32)
    return jnp.stack([counted[:, 0].sum(axis=1), counted[:, :, 0].sum(axis=1)], axis=-1)


def sine_embedding(boxes: Boxes, width: int) -> Array:
    """Returns `2 * width` interleaved sines and cosines of each box's y, x, width and height."""
    periods = 10_000.0 ** (np.arange(width // 4, dtype=np.float32) / (width // 4))
    ordered = jnp.concatenate([boxes[..., 1:2], boxes[..., :1], boxes[..., 2:]], axis=-1)
    angles = 2 * np.pi * ordered[..., None] / periods
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(*boxes.shape[:-1], -1)


class DeformableAttention(nn.Module):
    """Attention from object queries to a feature map that reads only a few points of the map.

    For each head, a query predicts those points as offsets from its box's centre, and a weight for
    each. The result is the weighted sum of the map's values there (Zhu et al., arXiv 2010.04159).
    """

    num_heads: int
    num_points: int
    precision: str

    @nn.compact
    def __call__(self, queries: Tokens, boxes: Boxes, memory: Map, visible: Array) -> Tokens:
        (batch, count, width), heads, points = queries.shape, self.num_heads, self.num_points
        xavier = nn.initializers.xavier_uniform()
        values = Dense((width,), self.precision, xavier, name="values")(memory) * visible[..., None]
        values = jnp.moveaxis(values.reshape(*memory.shape[:3], heads, -1), 3, 1)
        offsets = Dense((heads * points * 2,), "float32", ZEROS, self._star, name="offsets")(
            queries
        )
        weights = Dense((heads * points,), "float32", ZEROS, name="weights")(queries)
        weights = nn.softmax(weights.reshape(batch, count, heads, points)).swapaxes(1, 2)

        offsets = offsets.reshape(batch, count, -1, 2) / (2 * points)
        places = boxes[:, :, None, :2] + offsets * boxes[:, :, None, 2:]
        places = places.reshape(batch, count, heads, -1).swapaxes(1, 2)
        read = sample_points(
            values.reshape(batch * heads, *values.shape[2:]), places.reshape(batch * heads, -1, 2)
        )
        mixed = (read.reshape(*weights.shape, -1) * weights[..., None]).sum(axis=3)
        mixed = mixed.swapaxes(1, 2).reshape(queries.shape)
        return Dense((width,), self.precision, xavier, name="output")(mixed)

    @nn.nowrap
    def _star(self, *_: Any, **__: Any) -> Array:
        """Returns the first offsets: each head's points lie on a ray of its own."""
        angles = 2 * np.pi * np.arange(self.num_heads) / self.num_heads
        rays = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        rays /= abs(rays).max(axis=-1, keepdims=True)
        return jnp.ravel(rays[:, None] * np.arange(1, self.num_points + 1)[:, None])


class DecoderLayer(nn.Module):
    """Self-attention within each group of queries, deformable attention to the map, and an MLP."""

    num_heads: int
    sampling_heads: int
    num_points: int
    ffn_width: int
    options: BlockOptions

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch groups queries width"],
        positions: Float[Array, "batch groups queries width"],
        boxes: Boxes,
        memory: Map,
        visible: Array,
        train: bool,
    ) -> Float[Array, "batch groups queries width"]:
        options, (batch, _, count, width) = self.options, x.shape
        dropout = nn.Dropout(options.dropout_rate, deterministic=not train)

        def add(x: Array, y: Array, name: str) -> Array:
            return LayerNorm(NORM_EPS, name=name)(x + dropout(y.reshape(x.shape)))

        placed, values = (y.reshape(-1, count, width) for y in (x + positions, x))
        attend = Attention(self.num_heads, options, name="attention")
        x = add(x, attend(placed, placed, train=train, values=values), "norm0")

        read = DeformableAttention(
            self.sampling_heads, self.num_points, options.precision, name="deformable"
        )
        placed = (x + positions).reshape(batch, -1, width)
        x = add(x, read(placed, boxes.reshape(batch, -1, 4), memory, visible), "norm1")

        y = nn.relu(Dense((self.ffn_width,), options.precision, NORMAL, name="dense0")(x))
        return add(
            x, Dense((width,), options.precision, NORMAL, name="dense1")(dropout(y)), "norm2"
        )
