"""RF-DETR with masks. A query's mask is its product with each pixel of an enlarged map.

As in Mask2Former (Cheng et al., arXiv 2112.01527), the losses read the masks at sampled points.
"""

import functools
from collections.abc import Callable
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, UInt8

from vit_jax.models.dense.base import Sizes, Targets, Terms, propagate_nan
from vit_jax.models.dense.rf_detr import RFDETR, Matches, Outputs, by_stage, mean_over_objects
from vit_jax.models.dense.rf_detr_layers import NORM_EPS, NORMAL, ZEROS
from vit_jax.models.layers import Dense, LayerNorm, parameter, to_map, to_tokens
from vit_jax.models.pvt import DepthwiseMixing
from vit_jax.models.shapes import Images
from vit_jax.ops.activations import gelu
from vit_jax.ops.detection.sampling import sample_points
from vit_jax.ops.matmul import contract
from vit_jax.ops.resize import resize

# Each ends in one more channel, which carries the masks' bias: a query has it, and a pixel has 1.
Vectors = Float[Array, "stages batch groups queries width"]
Pixels = Float[Array, "stages batch rows columns width"]

Truth = Callable[[Array], Array]  # Gives each object's true mask at some points.

_PIXELS_PER_POINT = 16
_CANDIDATES, _UNSURE_SHARE = 3, 0.75  # That share of the points is the least sure of so many times.


class RFDETRMasks(RFDETR):
    """Finds objects, and predicts a mask of the whole canvas for each.

    Attributes:
      mask_stride: the pixels of the image along the side of a mask's cell.
      mask_ffn_width: the hidden width of the MLP that prepares the queries.
      mask_weights: those of the cross-entropy and the Dice loss, in matching too.
    """

    mask_stride: int = 4
    mask_ffn_width: int = 1024
    mask_weights: tuple[float, float] = (5.0, 5.0)

    predicts_masks: ClassVar[bool] = True

    def __call__(self, inputs: Images, sizes: Sizes | None = None, *, train: bool) -> Outputs:
        """Returns what `RFDETR` does. The masks come from `predict`."""
        outputs = self.decode(inputs, sizes, train=train)
        if self.is_initializing():
            self.embed_masks(outputs, inputs.shape[1:3])
        return outputs

    @nn.compact
    def embed_masks(self, outputs: Outputs, canvas: tuple[int, ...]) -> tuple[Vectors, Pixels]:
        """Returns each stage's vectors for the queries and for the pixels."""
        dense = functools.partial(Dense, precision=self.precision, kernel_init=NORMAL)
        grid = (canvas[0] // self.mask_stride, canvas[1] // self.mask_stride)
        x, _ = to_tokens(resize(outputs.memory, grid, "bilinear_aliased"))
        pixels, project = [to_map(x, grid)], dense((self.width,), name="mask_pixels")
        for index in range(self.decoder_layers):
            y = DepthwiseMixing(grid, False, self.precision, name=f"mask{index}_depthwise")(x)
            y = LayerNorm(1e-6, name=f"mask{index}_norm")(y)
            x += gelu(dense((self.width,), name=f"mask{index}_dense")(y), "exact")
            pixels.append(to_map(project(x), grid))

        y = LayerNorm(NORM_EPS, name="mask_query_norm")(outputs.states)
        y = gelu(dense((self.mask_ffn_width,), name="mask_query_dense1")(y), "exact")
        y = outputs.states + dense((self.width,), name="mask_query_dense2")(y)
        y = dense((self.width,), name="mask_queries")(y)
        bias = parameter(self, "mask_offset", ZEROS, (1,))
        return _append(y, bias), _append(jnp.stack(pixels), jnp.ones(1))

    def predict(self, images: Images, sizes: Sizes) -> dict[str, Array]:
        """Returns the detections, with `mask_logits` over the canvas, which `mask_regions` is."""
        outputs, (height, width) = self.decode(images, sizes, train=False), images.shape[1:3]
        found, queries = self._detections(outputs, sizes)
        vectors, pixels = self.embed_masks(outputs, (height, width))
        chosen = jnp.take_along_axis(vectors[-1, :, 0], queries[..., None], axis=1)
        masks = _masks(chosen, pixels[-1])
        canvas = jnp.broadcast_to(
            jnp.array([0, 0, width, height], jnp.float32), (*queries.shape, 4)
        )
        scores = propagate_nan(found["scores"], masks)
        return found | {"scores": scores, "mask_logits": masks, "mask_regions": canvas}

    def losses(self, images: Images, targets: Targets, *, train: bool) -> Terms:
        """Returns the detector's losses, and each stage's cross-entropy and Dice loss of masks."""
        outputs, canvas = self.decode(images, targets.sizes, train=train), images.shape[1:3]
        vectors, pixels = self.embed_masks(outputs, canvas)
        match_key, loss_key = jax.random.split(self.make_rng("dropout"))
        truth = functools.partial(_true_values, targets.masks, canvas)
        costs = self._mask_costs(match_key, *jax.lax.stop_gradient((vectors, pixels)), truth)
        matches = self._matches(self._costs(outputs, targets) + costs, targets)

        logits, wanted = _at_unsure_points(loss_key, vectors, pixels, matches, truth)
        chances = nn.sigmoid(logits)
        dice = _dice((chances * wanted).sum(-1), chances.sum(-1) + wanted.sum(-1))
        entropy = optax.sigmoid_binary_cross_entropy(logits, wanted).mean(axis=-1)
        mean = functools.partial(mean_over_objects, matches, targets)
        of_entropy, of_dice = self.mask_weights
        masks = {"masks": of_entropy * mean(entropy), "dice": of_dice * mean(dice)}
        return by_stage(self._box_losses(outputs, matches, targets) | masks)

    @nn.nowrap
    def _mask_costs(
        self, key: Array, vectors: Vectors, pixels: Pixels, truth: Truth
    ) -> Float[Array, "stages batch groups objects queries"]:
        """Compares every query's mask with every object's, at the same random points."""
        stages, batch, rows, columns, width = pixels.shape
        points = random_points(key, (max(rows * columns // _PIXELS_PER_POINT, 1),))
        everywhere = jnp.broadcast_to(points, (stages * batch, *points.shape))
        sampled = sample_points(jax.lax.collapse(pixels, 0, 2), everywhere)
        sampled = sampled.reshape(stages, batch, -1, width)
        logits = contract("sbgqw,sbpw->sbgqp", vectors, sampled, "float32")
        chances, wanted = nn.sigmoid(logits), truth(points)

        def on_objects(x: Array) -> Array:
            return contract("sbgqp,bop->sbgoq", x, wanted, "float32")

        entropy = (nn.softplus(logits).sum(-1)[:, :, :, None] - on_objects(logits)) / len(points)
        areas = chances.sum(-1)[:, :, :, None] + wanted.sum(-1)[:, None, :, None]
        return self.mask_weights[0] * entropy + self.mask_weights[1] * _dice(
            on_objects(chances), areas
        )


def random_points(key: Array, shape: tuple[int, ...]) -> Float[Array, "*shape 2"]:
    """Draws points on the canvas, as fractions of its width and height."""
    return jax.random.uniform(key, (*shape, 2))


def _at_unsure_points(
    key: Array, vectors: Vectors, pixels: Pixels, matches: Matches, truth: Truth
) -> tuple[Array, Array]:
    """Returns each matched mask's logits and true values, mostly where the logits are near 0."""
    chosen = jnp.take_along_axis(vectors, matches.clip(0)[..., None], axis=3)
    chosen = jax.lax.collapse(jax.lax.collapse(chosen, 2, 4), 0, 2)
    masks = jax.lax.collapse(_masks(chosen, jax.lax.collapse(pixels, 0, 2)), 0, 2)[..., None]
    rows, columns = masks.shape[1:3]
    count = max(rows, rows * columns // _PIXELS_PER_POINT)
    unsure, (first_key, second_key) = int(_UNSURE_SHARE * count), jax.random.split(key)

    candidates = random_points(first_key, (len(masks), _CANDIDATES * count))
    sureness = abs(sample_points(jax.lax.stop_gradient(masks), candidates)[..., 0])
    points = jnp.take_along_axis(candidates, jax.lax.top_k(-sureness, unsure)[1][..., None], axis=1)
    points = jnp.concatenate([points, random_points(second_key, (len(masks), count - unsure))], 1)
    logits = sample_points(masks, points).reshape(*matches.shape, count)
    # `truth` takes the images on the first axis, and their objects on the second.
    of_groups = jax.vmap(truth, in_axes=1, out_axes=1)
    return logits, jax.vmap(of_groups)(points.reshape(*logits.shape, 2))


def _true_values(
    bitmaps: UInt8[Array, "batch objects height bytes"], canvas: tuple[int, ...], points: Array
) -> Float[Array, "batch objects points"]:
    """Returns 0 or 1 from each object's packed bitmap, at the pixel that holds each point."""
    columns, rows = (
        jnp.minimum((points[..., axis] * side).astype(jnp.int32), side - 1)
        for axis, side in enumerate(canvas[::-1])
    )
    places = rows * bitmaps.shape[-1] + columns // 8
    places = jnp.broadcast_to(places, (*bitmaps.shape[:2], places.shape[-1]))
    packed = jnp.take_along_axis(jax.lax.collapse(bitmaps, 2), places, axis=2).astype(jnp.int32)
    return ((packed >> (7 - columns % 8)) & 1).astype(jnp.float32)


def _masks(
    vectors: Float[Array, "batch masks width"], pixels: Float[Array, "batch rows columns width"]
) -> Float[Array, "batch masks rows columns"]:
    logits = contract("bmw,bpw->bmp", vectors, to_tokens(pixels)[0], "float32")
    return logits.reshape(*vectors.shape[:2], *pixels.shape[1:3])


def _dice(shared: Array, summed_areas: Array) -> Array:
    return 1 - (2 * shared + 1) / (summed_areas + 1)


def _append(x: Array, value: Float[Array, " 1"]) -> Array:
    return jnp.concatenate([x, jnp.broadcast_to(value, (*x.shape[:-1], 1))], axis=-1)
