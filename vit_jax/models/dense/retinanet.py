"""RetinaNet (Lin et al., arXiv 1708.02002), as mmdetection 2.13 builds it."""

import functools
import math
from collections.abc import Sequence
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from vit_jax.models import checks
from vit_jax.models.dense.base import Detector, Sizes, Targets, Terms, box_errors, propagate_nan
from vit_jax.models.dense.necks import FPN
from vit_jax.models.layers import PaddedConv
from vit_jax.models.shapes import Images, Map
from vit_jax.ops import hardware
from vit_jax.ops.activations import relu
from vit_jax.ops.detection import boxes
from vit_jax.ops.detection.anchors import Anchors
from vit_jax.ops.detection.assignment import BACKGROUND
from vit_jax.ops.detection.nms import nms

_STRIDES = (8, 16, 32, 64, 128)
_SCALES = tuple(4 * 2 ** (step / 3) for step in range(3))
_ANCHORS = 9
_PRIOR = 0.01


class Tower(nn.Module):
    """Four convolutions and an output layer. All the levels share it."""

    channels: int
    outputs: int
    precision: str
    output_bias: float = 0.0

    @nn.compact
    def __call__(self, x: Map) -> Map:
        conv = functools.partial(
            PaddedConv, window=3, precision=self.precision, kernel_init=nn.initializers.normal(0.01)
        )
        for index in range(4):
            x = relu(conv(self.channels, name=f"conv{index}")(x))
        bias = nn.initializers.constant(self.output_bias)
        return conv(self.outputs, bias_init=bias, is_last=True, name="output")(x)


class RetinaNet(Detector):
    """A detector that classifies and adjusts nine anchors at every place of the levels P3 to P7.

    Attributes:
      candidates_per_level: how many of each level's predictions go on to NMS.
      candidate_rule: they are the best `anchors`, with all their classes, or as in later releases
        of mmdetection the best `pairs` of an anchor and a class.
    """

    fpn_channels: int = 256
    head_channels: int = 256
    candidates_per_level: int = 1000
    candidate_rule: str = "anchors"
    score_threshold: float = 0.05
    nms_iou: float = 0.5

    class_layers: ClassVar[tuple[str, ...]] = ("class_tower/output/",)
    finest_stride: ClassVar[int] = 8

    def setup(self) -> None:
        checks.check_choice(self, "candidate_rule", ("anchors", "pairs"))
        self.neck = FPN(self.fpn_channels, self.precision, "convolved")
        bias, width = math.log(_PRIOR / (1 - _PRIOR)), self.head_channels
        self.class_tower = Tower(width, _ANCHORS * self.num_classes, self.precision, bias)
        self.box_tower = Tower(width, _ANCHORS * 4, self.precision)

    def __call__(self, inputs: Images, *, train: bool) -> tuple[list[Map], list[Map]]:
        """Returns each level's logits and box deltas, with a run of channels for each anchor."""
        pyramid = self.pyramid(inputs, train=train)
        return [*map(self.class_tower, pyramid)], [*map(self.box_tower, pyramid)]

    def pyramid(self, images: Images, *, train: bool) -> list[Map]:
        """Returns the feature pyramid's levels P3 to P7."""
        return self.neck(self.stages(images, 8, train=train))

    @staticmethod
    def assignments(maps: Sequence[Map], targets: Targets) -> Int[Array, "batch anchors"]:
        """Assigns anchors to objects at an IoU of 0.5, and to the background under 0.4."""
        return targets.assigned_to(Anchors.on(maps, _STRIDES, _SCALES), low=0.4, high=0.5, least=0)

    def losses(self, images: Images, targets: Targets, *, train: bool) -> Terms:
        """Returns the focal loss and an L1 loss, each divided by the number of assigned anchors."""
        maps, delta_maps = self(images, train=train)
        logits = jnp.concatenate([x.reshape(len(x), -1, self.num_classes) for x in maps], axis=1)
        deltas = jnp.concatenate([x.reshape(len(x), -1, 4) for x in delta_maps], axis=1)
        assigned = self.assignments(maps, targets)
        labels, objects = targets.at(assigned)

        wanted = jax.nn.one_hot(labels, self.num_classes)
        focal = optax.sigmoid_focal_loss(logits, wanted, alpha=0.25, gamma=2)
        focal = jnp.where((assigned >= BACKGROUND)[..., None], focal, 0).sum(axis=(1, 2))
        ideal = boxes.encode(Anchors.on(maps, _STRIDES, _SCALES).boxes, objects)
        count = targets.normaliser(jnp.maximum((labels >= 0).sum(axis=1), 1))
        return {"classes": focal / count, "boxes": box_errors(deltas, ideal, labels) / count}

    def predict(self, images: Images, sizes: Sizes) -> dict[str, Array]:
        """Returns the detections that survive NMS, class by class, among each level's best."""
        maps, delta_maps = self(images, train=False)
        anchors = Anchors.on(maps, _STRIDES, _SCALES).levels

        def of_image(size: Array, logits: list[Array], deltas: list[Array]) -> tuple[Array, ...]:
            levels = zip(anchors, logits, deltas, strict=True)
            candidates = [self._candidates(*level, size) for level in levels]
            found, scores = map(jnp.concatenate, zip(*candidates, strict=True))
            scores = jnp.where(scores > self.score_threshold, scores, -jnp.inf)
            return nms(found[None], scores.T, self.nms_iou, self.max_detections)

        found, scores, labels = hardware.map_examples(of_image, sizes, maps, delta_maps)
        return {
            "boxes": found,
            "scores": propagate_nan(scores, *maps, *delta_maps),
            "labels": labels,
        }

    @nn.nowrap
    def _candidates(
        self, anchors: Array, logits: Array, deltas: Array, size: Array
    ) -> tuple[Float[Array, "candidates 4"], Float[Array, "candidates classes"]]:
        logits, count = logits.reshape(-1, self.num_classes), self.candidates_per_level
        _, best = jax.lax.top_k(logits.max(axis=1), min(count, len(logits)))
        logits = logits[best]
        if self.candidate_rule == "pairs":  # The best pairs are all among the best anchors.
            cut = jax.lax.top_k(logits.ravel(), min(count, logits.size))[0].min()
            logits = jnp.where(logits >= cut, logits, -jnp.inf)
        return boxes.decode(anchors[best], deltas.reshape(-1, 4)[best], size), nn.sigmoid(logits)
