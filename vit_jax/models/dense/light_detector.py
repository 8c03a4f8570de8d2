"""A detector for small data sets, with one feature map and no anchors.

As in FCOS (Tian et al., arXiv 1904.01355), each cell of the map predicts a class and a box. As in
the generalised focal loss (Li et al., arXiv 2006.04388), a cell's score is trained to be the IoU of
its box, so that NMS keeps the best-placed one.
"""

import math
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from vit_jax.models.dense.base import Detector, Sizes, Targets, Terms, propagate_nan
from vit_jax.models.dense.light_neck import STRIDE, LightNeck
from vit_jax.models.layers import Dense, to_tokens
from vit_jax.models.shapes import Images, Map
from vit_jax.ops import hardware
from vit_jax.ops.detection import boxes
from vit_jax.ops.detection.assignment import BACKGROUND
from vit_jax.ops.detection.nms import nms

Logits = Float[Array, "batch cells classes"]
Boxes = Float[Array, "batch cells 4"]

_PRIOR = 0.01  # Every score starts here.
_FIRST_SIDE = 48  # Every box starts with sides of so many pixels.
_MIDDLE = 0.3  # An object is learned by the cells within this share of its width and its height.
_CANDIDATES = 2000  # The cells that go on to NMS.


class LightDetector(Detector):
    """Predicts a box and a score for each class at every eighth pixel.

    Attributes:
      width: the channels of the neck's map on the backbone's grid.
      head_channels: the channels of its fine map.
      dropout: the share of the backbone's channels that training drops.
    """

    width: int = 128
    head_channels: int = 96
    dropout: float = 0.1
    score_threshold: float = 0.05
    nms_iou: float = 0.5

    published_size: ClassVar[tuple[int, int]] = (448, 896)
    class_layers: ClassVar[tuple[str, ...]] = ("classes/",)
    finest_stride: ClassVar[int] = 16

    def setup(self) -> None:
        self.neck = LightNeck(self.width, self.head_channels, self.dropout, self.precision)
        small, prior = nn.initializers.normal(0.01), math.log(_PRIOR / (1 - _PRIOR))
        self.classes = Dense((self.num_classes,), "float32", small, nn.initializers.constant(prior))
        self.boxes = Dense((4,), "float32", small)

    def __call__(self, inputs: Images, *, train: bool) -> tuple[Map, Logits, Boxes]:
        """Returns the neck's fine map, and each of its cells' logits and box, row by row."""
        _, fine = self.neck(self.backbone_maps(inputs, train=train), inputs, train=train)
        cells, grid = to_tokens(fine)
        # The outputs are the logarithms of the distances from a cell's centre to the four edges.
        distances = _FIRST_SIDE / 2 * jnp.exp(jnp.clip(self.boxes(cells), -5, 5))
        corners = np.tile(_centres(grid), 2) + distances * np.array([-1, -1, 1, 1], np.float32)
        return fine, self.classes(cells), corners

    def losses(self, images: Images, targets: Targets, *, train: bool) -> Terms:
        """Returns the quality focal loss and a generalised IoU loss."""
        return self._box_losses(*self(images, train=train), targets)

    def predict(self, images: Images, sizes: Sizes) -> dict[str, Array]:
        """Returns the detections that survive NMS, class by class."""
        return self._detections(*self(images, train=False), sizes)

    @nn.nowrap
    def _box_losses(self, fine: Map, logits: Logits, found: Boxes, targets: Targets) -> Terms:
        centres, real = _centres(fine.shape[1:3]), targets.labels >= 0
        assigned = jax.vmap(assign_by_centre, (None, 0, 0))(centres, targets.boxes, real)
        labels, objects = targets.at(assigned)
        # Each object weighs the same, however many cells learn it.
        is_its = assigned[..., None] == jnp.arange(real.shape[1])
        shares = (is_its / jnp.maximum(is_its.sum(axis=1, keepdims=True), 1)).sum(axis=-1)
        count = targets.normaliser(real.sum(axis=1))

        quality = jax.lax.stop_gradient(boxes.iou(found, objects))
        wanted = jax.nn.one_hot(labels, self.num_classes) * quality[..., None]
        focus = jnp.square(nn.sigmoid(logits) - wanted)
        focal = (focus * optax.sigmoid_binary_cross_entropy(logits, wanted)).sum(axis=-1)
        focal *= jnp.where(labels >= 0, shares, 1 / 9)  # An object has about nine cells.
        giou = shares * (1 - boxes.generalised_iou(found, objects))
        return {"classes": 2 * focal.sum(axis=1) / count, "boxes": 2 * giou.sum(axis=1) / count}

    @nn.nowrap
    def _detections(
        self, fine: Map, logits: Logits, found: Boxes, sizes: Sizes
    ) -> dict[str, Array]:
        centres = _centres(fine.shape[1:3])

        def of_image(size: Array, logits: Array, found: Array) -> tuple[Array, ...]:
            is_on_image = (centres[:, 0] < size[1]) & (centres[:, 1] < size[0])
            scores = jnp.where(is_on_image[:, None], nn.sigmoid(logits), 0)
            _, best = jax.lax.top_k(scores.max(axis=1), min(_CANDIDATES, len(scores)))
            scores = jnp.where(scores[best] > self.score_threshold, scores[best], -jnp.inf)
            found = jnp.clip(found[best], 0, boxes.extent(size))
            return nms(found[None], scores.T, self.nms_iou, self.max_detections)

        kept, scores, labels = hardware.map_examples(of_image, sizes, logits, found)
        return {"boxes": kept, "scores": propagate_nan(scores, logits, found), "labels": labels}


def assign_by_centre(
    centres: Float[np.ndarray, "cells 2"],
    objects: Float[Array, "objects 4"],
    real: Bool[Array, " objects"],
) -> Int[Array, " cells"]:
    """Returns the object that each cell learns, or `BACKGROUND`.

    An object takes the cells in its middle, and a tiny one at least the cell that its centre is in.
    A cell that several objects want goes to the one whose centre is nearest.
    """
    middles, sides = jnp.split(boxes.to_centres(objects), 2, axis=-1)
    offsets = abs(centres[:, None] - middles)
    reach = jnp.maximum(sides * _MIDDLE / 2, jnp.clip(sides / 2, STRIDE / 2, STRIDE))
    wants = real & (offsets <= reach).all(axis=-1)
    nearest = jnp.where(wants, jnp.square(offsets).sum(axis=-1), jnp.inf).argmin(axis=1)
    return jnp.where(wants.any(axis=1), nearest, BACKGROUND)


def _centres(grid: tuple[int, ...]) -> Float[np.ndarray, "cells 2"]:
    """Returns the x and y of each cell's centre, row by row."""
    rows, columns = np.indices(grid, np.float32).reshape(2, -1)
    return (np.stack([columns, rows], axis=1) + 0.5) * STRIDE
