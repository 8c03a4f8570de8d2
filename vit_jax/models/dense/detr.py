"""DETR (Carion et al., arXiv 2005.12872), as mmdetection 2.13 builds it."""

import functools
import math
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from vit_jax.errors import UserError
from vit_jax.models.dense.base import (
    Detector,
    Sizes,
    Targets,
    Terms,
    box_errors,
    propagate_nan,
    with_one_background,
)
from vit_jax.models.layers import Dense, LayerNorm, parameter, to_tokens
from vit_jax.models.shapes import Images, Tokens
from vit_jax.models.transformer import Attention, BlockOptions
from vit_jax.ops.detection import boxes
from vit_jax.ops.detection.assignment import match

Logits = Float[Array, "layers batch queries classes+1"]
Fractions = Float[Array, "layers batch queries 4"]  # Centre and size, over the image's size.
# Tokens to attend to, their positions, and which of them are not padding.
Memory = tuple[Tokens, Array, Bool[Array, "batch tokens"]]

_L1_WEIGHT, _GIOU_WEIGHT, _BACKGROUND_WEIGHT = 5.0, 2.0, 0.1
_TORCH_DEFAULT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class PostNormLayer(nn.Module):
    """Self-attention, attention to any `memory`, and an MLP. Positions never reach the values."""

    num_heads: int
    ffn_width: int
    options: BlockOptions

    @nn.compact
    def __call__(
        self, x: Tokens, positions: Array, visible: Array | None, memory: Memory | None, train: bool
    ) -> Tokens:
        options = self.options
        dropout = nn.Dropout(options.dropout_rate, deterministic=not train)
        sources = [(x, positions, visible), *([memory] if memory else [])]
        for index, (tokens, places, seen) in enumerate(sources):
            attend = Attention(self.num_heads, options, name=f"attention{index}")
            y = attend(x + positions, tokens + places, train=train, values=tokens, visible=seen)
            x = LayerNorm(options.norm_eps, name=f"norm{index}")(x + dropout(y))
        dense = functools.partial(
            Dense, precision=options.precision, kernel_init=options.kernel_init
        )
        y = dropout(nn.relu(dense((self.ffn_width,), name="dense0")(x)))
        y = dense((x.shape[-1],), name="dense1")(y)
        return LayerNorm(options.norm_eps, name=f"norm{len(sources)}")(x + dropout(y))


class DETR(Detector):
    """Learned queries attend to the backbone's last map, and each gives one box.

    Attributes:
      background_rows: the outputs that mean "no object". A model that was fine-tuned on some of its
        classes keeps the others among them.
    """

    width: int = 256
    ffn_width: int = 2048
    attention_heads: int = 8
    encoder_layers: int = 6
    decoder_layers: int = 6
    num_queries: int = 100
    dropout: float = 0.1
    background_rows: int = 1

    head_kernels: ClassVar[tuple[str, ...]] = ("xla",)  # cuDNN is not given the padding's mask.
    class_layers: ClassVar[tuple[str, ...]] = ("classes/",)
    finest_stride: ClassVar[int] = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % math.lcm(4, self.attention_heads):
            raise UserError(f"DETR's width must divide by 4 and by its heads, and is {self.width}.")

    @nn.compact
    def __call__(
        self, inputs: Images, sizes: Sizes | None = None, *, train: bool
    ) -> tuple[Logits, Fractions]:
        """Returns each decoder layer's logits, with the background last, and its boxes."""
        sizes = jnp.full((len(inputs), 2), jnp.array(inputs.shape[1:3])) if sizes is None else sizes
        x, grid = to_tokens(self.stages(inputs, 32, train=train)[-1])
        visible = on_image(sizes, inputs.shape[1:3], grid)
        positions, _ = to_tokens(sine_positions(visible, self.width))
        visible = visible.reshape(len(x), -1)

        xavier = nn.initializers.xavier_uniform()
        options = BlockOptions(self.precision, "exact", 1e-5, self.dropout, self.dropout, xavier)
        layer = functools.partial(PostNormLayer, self.attention_heads, self.ffn_width, options)
        dense = functools.partial(Dense, precision="float32", kernel_init=_TORCH_DEFAULT)
        x = dense((self.width,), name="projection")(x)
        for index in range(self.encoder_layers):
            x = layer(name=f"encoder{index}")(x, positions, visible, None, train)

        shape = (self.num_queries, self.width)
        queries = parameter(self, "queries", nn.initializers.normal(1.0), shape)
        states = [jnp.zeros((len(x), *shape))]
        for index in range(self.decoder_layers):
            decoder = layer(name=f"decoder{index}")
            states.append(decoder(states[-1], queries, None, (x, positions, visible), train))
        y = LayerNorm(options.norm_eps, name="decoder_norm")(jnp.stack(states[1:]))

        logits = dense((self.num_classes + self.background_rows,), name="classes")(y)
        logits = with_one_background(logits, self.num_classes)
        for index in range(2):
            y = nn.relu(dense((self.width,), name=f"box_dense{index}")(y))
        return logits, nn.sigmoid(dense((4,), name="boxes")(y))

    @staticmethod
    def matches(
        logits: Logits, fractions: Fractions, targets: Targets
    ) -> Int[Array, "layers batch objects"]:
        """Returns the query that is matched to each object, by the cost of the paper's Eq. 1."""

        def of_image(
            logits: Array, fractions: Array, size: Array, objects: Array, labels: Array
        ) -> Array:
            distance, giou = _errors(fractions, objects[:, None], size)
            costs = _L1_WEIGHT * abs(distance).sum(axis=-1) - _GIOU_WEIGHT * giou
            return match(costs - nn.softmax(logits).T[labels], labels >= 0)

        of_layer = jax.vmap(jax.vmap(of_image), (0, 0, None, None, None))
        outputs = jax.lax.stop_gradient((logits, fractions))
        return of_layer(*outputs, targets.sizes, targets.boxes, targets.labels)

    def losses(self, images: Images, targets: Targets, *, train: bool) -> Terms:
        """Returns the cross-entropy, L1 and generalised IoU losses of each decoder layer."""
        if (objects := targets.labels.shape[1]) > self.num_queries:
            raise UserError(f"{self.num_queries} queries can't answer for {objects} objects.")
        logits, fractions = self(images, targets.sizes, train=train)
        count = (targets.labels >= 0).sum(axis=1)
        weight = targets.normaliser(count + _BACKGROUND_WEIGHT * (self.num_queries - count))
        count = targets.normaliser(count)

        def of_layer(logits: Array, fractions: Array, queries: Array) -> Terms:
            answers = queries[:, None] == jnp.arange(self.num_queries)[:, None]
            labels, objects = targets.at(
                jnp.where(answers.any(axis=-1), answers.argmax(axis=-1), -1)
            )
            wanted = jnp.where(labels >= 0, labels, self.num_classes)
            entropy = optax.softmax_cross_entropy_with_integer_labels(logits, wanted)
            distance, giou = _errors(fractions, objects, targets.sizes[:, None])
            return {
                "classes": (entropy * jnp.where(labels >= 0, 1, _BACKGROUND_WEIGHT)).sum(1)
                / weight,
                "boxes": _L1_WEIGHT * box_errors(distance, 0, labels) / count,
                "giou": _GIOU_WEIGHT * jnp.where(labels >= 0, 1 - giou, 0).sum(axis=1) / count,
            }

        terms = jax.vmap(of_layer)(logits, fractions, self.matches(logits, fractions, targets))
        return {f"{name}{n}": x for name in terms for n, x in enumerate(terms[name])}

    def predict(self, images: Images, sizes: Sizes) -> dict[str, Array]:
        """Returns each query's box and likeliest class other than the background, with no NMS."""
        logits, fractions = (x[-1] for x in self(images, sizes, train=False))
        chances, extent = nn.softmax(logits)[..., :-1], boxes.extent(sizes)[:, None]
        scores, best = jax.lax.top_k(
            chances.max(axis=-1), min(self.max_detections, self.num_queries)
        )
        found = jnp.clip(boxes.from_centres(fractions) * extent, 0, extent)
        return {
            "boxes": jnp.take_along_axis(found, best[..., None], axis=1),
            "scores": propagate_nan(scores, logits, fractions),
            "labels": jnp.take_along_axis(chances.argmax(axis=-1), best, axis=1),
        }

    @property
    def most_objects(self) -> float:
        """The most objects that one training image may have, which is one for each query."""
        return self.num_queries


def on_image(
    sizes: Sizes, canvas: tuple[int, ...], grid: tuple[int, int]
) -> Bool[Array, "batch rows columns"]:
    """Returns which cells of a feature map start on the image, and not on its padding."""
    rows, columns = (jnp.arange(grid[n]) * canvas[n] // grid[n] < sizes[:, n, None] for n in (0, 1))
    return rows[:, :, None] & columns[:, None]


def sine_positions(
    visible: Bool[Array, "batch rows columns"], width: int
) -> Float[Array, "batch rows columns width"]:
    """Returns interleaved sines and cosines of y and then x, which run to 2 pi across the image."""
    counts = jnp.stack([visible.cumsum(axis) for axis in (1, 2)], axis=-1)
    totals = jnp.stack(jnp.broadcast_arrays(counts[:, -1:, :, 0], counts[:, :, -1:, 1]), axis=-1)
    periods = 10_000.0 ** (jnp.arange(width // 4) / (width // 4))
    angles = (2 * jnp.pi * counts / (totals + 1e-6))[..., None] / periods
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(*visible.shape, width)


def _errors(fractions: Array, objects: Array, size: Array) -> tuple[Array, Array]:
    """Returns the boxes' differences, as fractions of the image, and their generalised IoU."""
    extent = boxes.extent(size)
    giou = boxes.generalised_iou(boxes.from_centres(fractions) * extent, objects)
    return fractions - boxes.to_centres(objects / extent), giou
