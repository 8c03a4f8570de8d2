"""RF-DETR (Robinson et al., 2025, arXiv 2511.09554), a detector for DINOv2, as in transformers.

A ViT's outputs at several depths are projected to one map. Its best cells propose boxes, and a
small decoder refines them. Training repeats the queries in groups, each matched to the objects by
itself (Chen et al., arXiv 2207.13085), and inference uses the first group.
"""

import functools
import math
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from vit_jax.errors import UserError
from vit_jax.models import checks
from vit_jax.models.dense import rf_detr_layers as layers
from vit_jax.models.dense.base import Detector, Sizes, Targets, Terms, propagate_nan
from vit_jax.models.dense.detr import on_image
from vit_jax.models.dense.necks import whole_patches
from vit_jax.models.dense.rf_detr_layers import NORM_EPS, NORMAL, ZEROS
from vit_jax.models.layers import Dense, LayerNorm, parameter
from vit_jax.models.methods.block_outputs import BlockOutputs
from vit_jax.models.shapes import Images, Map
from vit_jax.models.transformer import BlockOptions
from vit_jax.models.vit import VisionTransformer
from vit_jax.ops.detection import boxes
from vit_jax.ops.detection.assignment import match

# The query that answers for each object, or -1 for padding.
Matches = Int[Array, "stages batch groups objects"]

_FOCAL_ALPHA = 0.25  # It also weighs a query's score against its IoU, in the class loss.


class Outputs(NamedTuple):
    """What RF-DETR computes. The first stage is the proposals', and each decoder layer adds one.

    Attributes:
      fractions: each box's centre and size, as fractions of its image.
      memory: the projected map that the decoder reads.
    """

    logits: Float[Array, "stages batch groups queries classes"]
    fractions: Float[Array, "stages batch groups queries 4"]
    states: Float[Array, "stages batch groups queries width"]
    memory: Map


class RFDETR(Detector):
    """The detector. A backbone that is no ViT gives its map with a stride of 16.

    Attributes:
      feature_blocks: the ViT's blocks that are read, from 0. By default, each quarter's last.
      windows: the ViT attends within so many windows along each side of the image.
      global_blocks: those that attend across windows. By default, the next after each that is read.
      attention_heads, sampling_heads: those of the self-attention, and of the deformable one.
      sampled_points: the points that each of the latter heads reads.
      query_groups: the copies of the queries in training.
      match_weights, loss_weights: those of the classes, the L1 distance and the generalised IoU.
    """

    feature_blocks: tuple[int, ...] = ()
    windows: int = 1
    global_blocks: tuple[int, ...] | None = None
    width: int = 256
    projector_blocks: int = 3
    ffn_width: int = 2048
    attention_heads: int = 8
    sampling_heads: int = 16
    sampled_points: int = 2
    decoder_layers: int = 3
    num_queries: int = 300
    query_groups: int = 13
    dropout: float = 0.0
    match_weights: tuple[float, float, float] = (2.0, 5.0, 2.0)
    loss_weights: tuple[float, float, float] = (1.0, 5.0, 2.0)

    published_size: ClassVar[tuple[int, int]] = (512, 1024)
    class_layers: ClassVar[tuple[str, ...]] = ("classes/", "proposals/classes/")
    finest_stride: ClassVar[int] = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % math.lcm(4, self.attention_heads, self.sampling_heads):
            raise UserError(f"RF-DETR's width must divide by 4 and its heads, and is {self.width}.")

    def __call__(self, inputs: Images, sizes: Sizes | None = None, *, train: bool) -> Outputs:
        return self.decode(inputs, sizes, train=train)

    @nn.compact
    def decode(self, images: Images, sizes: Sizes | None, *, train: bool) -> Outputs:
        """Returns every stage's outputs, for all the groups in training and otherwise for one."""
        sizes = jnp.full((len(images), 2), jnp.array(images.shape[1:3])) if sizes is None else sizes
        projector = layers.Projector(
            self.width, self.projector_blocks, self.precision, name="projector"
        )
        memory = projector(self._backbone_map(images, train))
        rows, columns = memory.shape[1:3]
        visible = on_image(sizes, images.shape[1:3], (rows, columns))

        # The proposals, each shifted by its query's own learned amount, are the decoder's boxes.
        groups, count = self.query_groups if train else 1, min(self.num_queries, rows * columns)
        propose = layers.Proposals(self.num_classes, self.query_groups, name="proposals")
        features, first_logits, proposed = propose(memory, visible, groups, count)
        shape = (self.query_groups, self.num_queries)
        shifts = parameter(self, "box_shifts", ZEROS, (*shape, 4))[:groups, :count]
        queries = parameter(self, "queries", NORMAL, (*shape, self.width))[:groups, :count]
        references = layers.refine(jax.lax.stop_gradient(proposed), shifts)
        image_share = layers.visible_cells(visible) / jnp.array([columns, rows], jnp.float32)
        on_canvas = references * jnp.tile(image_share, 2)[:, None, None]

        dense = functools.partial(Dense, precision=self.precision, kernel_init=NORMAL)
        positions = layers.sine_embedding(on_canvas, self.width)
        positions = nn.relu(dense((self.width,), name="position_dense0")(positions))
        positions = dense((self.width,), name="position_dense1")(positions)
        options = BlockOptions(self.precision, "exact", NORM_EPS, self.dropout, 0.0, NORMAL)
        shapes = self.attention_heads, self.sampling_heads, self.sampled_points, self.ffn_width
        states = [jnp.broadcast_to(queries, positions.shape)]
        for index in range(self.decoder_layers):
            layer = layers.DecoderLayer(*shapes, options, name=f"decoder{index}")
            states.append(layer(states[-1], positions, on_canvas, memory, visible, train))
        y = decoded = LayerNorm(NORM_EPS, name="decoder_norm")(jnp.stack(states[1:]))

        classify = Dense(
            (self.num_classes,), "float32", NORMAL, layers.RARE_CLASS_BIAS, name="classes"
        )
        for index in range(2):
            y = nn.relu(dense((self.width,), name=f"box_dense{index}")(y))
        refined = layers.refine(references, Dense((4,), "float32", ZEROS, name="box_dense2")(y))
        stages = (first_logits, classify(decoded)), (proposed, refined), (features, decoded)
        logits, fractions, embeddings = (jnp.concatenate([x[None], rest]) for x, rest in stages)
        return Outputs(logits, fractions, embeddings, memory)

    @nn.nowrap
    def _backbone_map(self, images: Images, train: bool) -> Map:
        if not isinstance(self.backbone, VisionTransformer):
            return self.stages(images, 16, train=train)[0]
        checks.check_images(images)
        depth = self.backbone.num_layers
        last_of_quarters = {math.ceil(depth * n / 4) - 1 for n in (1, 2, 3, 4)}
        chosen = self.feature_blocks or tuple(sorted(last_of_quarters))
        if not set(chosen) <= set(range(depth)):
            raise UserError(f"feature_blocks counts the {depth} blocks from 0, and is {chosen}.")
        if not set(self.global_blocks or ()) <= set(range(depth)):
            raise UserError(f"global_blocks counts {depth} blocks, and is {self.global_blocks}.")
        across = tuple(x + 1 for x in chosen) if self.global_blocks is None else self.global_blocks
        collect = BlockOutputs(chosen, self.windows, across)
        covered = whole_patches(images, self.strides[0] * self.windows)
        return self.backbone.features(covered, train=train, run_blocks=collect)[0]

    def losses(self, images: Images, targets: Targets, *, train: bool) -> Terms:
        """Returns each stage's IoU-aware class loss, and its L1 and generalised IoU losses."""
        outputs = self.decode(images, targets.sizes, train=train)
        matches = self._matches(self._costs(outputs, targets), targets)
        return by_stage(self._box_losses(outputs, matches, targets))

    def predict(self, images: Images, sizes: Sizes) -> dict[str, Array]:
        """Returns the likeliest pairs of a query and a class, with no NMS and no clipping."""
        return self._detections(self.decode(images, sizes, train=False), sizes)[0]

    @property
    def most_objects(self) -> float:
        """The most objects that one training image may have, which is one for each query."""
        return self.num_queries

    @nn.nowrap
    def _detections(self, outputs: Outputs, sizes: Sizes) -> tuple[dict[str, Array], Array]:
        """Returns what `predict` does, and the query that each detection came from."""
        logits, fractions = outputs.logits[-1, :, 0], outputs.fractions[-1, :, 0]
        chances = nn.sigmoid(logits).reshape(len(logits), -1)
        scores, best = jax.lax.top_k(chances, min(self.max_detections, chances.shape[1]))
        queries, found = best // self.num_classes, boxes.from_centres(fractions)
        return {
            "boxes": jnp.take_along_axis(found, queries[..., None], 1)
            * boxes.extent(sizes)[:, None],
            "scores": propagate_nan(scores, logits, fractions),
            "labels": best - queries * self.num_classes,
        }, queries

    @nn.nowrap
    def _costs(
        self, outputs: Outputs, targets: Targets
    ) -> Float[Array, "stages batch groups objects queries"]:
        """Returns what it would cost for each query to answer for each object."""
        labels = targets.labels.clip(0)[None, :, None, None]
        logits = jnp.take_along_axis(outputs.logits, labels, axis=-1).swapaxes(-1, -2)
        chances = nn.sigmoid(logits)
        focal = (1 - _FOCAL_ALPHA) * chances**2 * nn.log_sigmoid(-logits)
        focal -= _FOCAL_ALPHA * (1 - chances) ** 2 * nn.log_sigmoid(logits)
        extent = boxes.extent(targets.sizes)[:, None, None, None]
        objects, fractions = targets.boxes[:, None, :, None], outputs.fractions[:, :, :, None]
        distance = abs(fractions - boxes.to_centres(objects / extent)).sum(axis=-1)
        giou = boxes.generalised_iou(boxes.from_centres(fractions) * extent, objects)
        of_class, of_distance, of_giou = self.match_weights
        return of_class * focal + of_distance * distance - of_giou * giou

    @staticmethod
    def _matches(costs: Array, targets: Targets) -> Matches:
        real = jnp.broadcast_to(targets.labels[:, None] >= 0, costs.shape[:-1])
        problems = jax.lax.collapse(jax.lax.stop_gradient(costs), 0, 3)
        return jax.vmap(match)(problems, jax.lax.collapse(real, 0, 3)).reshape(real.shape)

    @nn.nowrap
    def _box_losses(self, outputs: Outputs, matches: Matches, targets: Targets) -> dict[str, Array]:
        """Returns the three losses, each with a row for each stage and a column for each image."""
        queries, extent = matches.clip(0)[..., None], boxes.extent(targets.sizes)[:, None, None]
        fractions = jnp.take_along_axis(outputs.fractions, queries, axis=3)
        found, objects = boxes.from_centres(fractions) * extent, targets.boxes[:, None]
        distance = abs(fractions - boxes.to_centres(objects / extent)).sum(axis=-1)

        # Every output is first taken for a miss, with a focal weight. A matched query's own class
        # is then put right: it should have a score that grows with its box's IoU.
        def as_miss(logits: Array) -> Array:
            return -(nn.sigmoid(logits) ** 2) * nn.log_sigmoid(-logits)

        labels = targets.labels.clip(0)[None, :, None, :, None]
        logits = jnp.take_along_axis(outputs.logits, queries, axis=3)
        logits = jnp.take_along_axis(logits, labels, axis=4)[..., 0]
        quality = nn.sigmoid(logits) ** _FOCAL_ALPHA * boxes.iou(found, objects) ** (
            1 - _FOCAL_ALPHA
        )
        quality = jnp.maximum(jax.lax.stop_gradient(quality), 0.01)
        as_hit = -quality * nn.log_sigmoid(logits) - (1 - quality) * nn.log_sigmoid(-logits)

        mean = functools.partial(mean_over_objects, matches, targets)
        misses = as_miss(outputs.logits).sum(axis=(2, 3, 4)) / _count(matches, targets)
        of_class, of_distance, of_giou = self.loss_weights
        return {
            "classes": of_class * (misses + mean(as_hit - as_miss(logits))),
            "boxes": of_distance * mean(distance),
            "giou": of_giou * mean(1 - boxes.generalised_iou(found, objects)),
        }


def mean_over_objects(matches: Matches, targets: Targets, values: Array) -> Array:
    """Returns each stage's and image's share of the mean over all the matched objects."""
    return jnp.where(matches >= 0, values, 0).sum(axis=(2, 3)) / _count(matches, targets)


def by_stage(losses: dict[str, Array]) -> Terms:
    """Gives each stage's row of a loss its own name. Stage 0 is the proposals'."""
    return {f"{name}{stage}": x for name in losses for stage, x in enumerate(losses[name])}


def _count(matches: Matches, targets: Targets) -> Array:
    return targets.normaliser((targets.labels >= 0).sum(axis=1) * matches.shape[2])
