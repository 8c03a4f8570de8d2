"""Mask R-CNN (He et al., arXiv 1703.06870), as mmdetection 2.13 builds it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from vit_jax.models.dense import rpn
from vit_jax.models.dense.base import (
    Detector,
    Sizes,
    Targets,
    Terms,
    box_errors,
    propagate_nan,
    with_one_background,
)
from vit_jax.models.dense.necks import FPN, STRIDES
from vit_jax.models.layers import Dense, PaddedConv, Upsample
from vit_jax.models.shapes import Images, Map
from vit_jax.ops import hardware
from vit_jax.ops.activations import relu
from vit_jax.ops.detection import boxes
from vit_jax.ops.detection.assignment import ABSENT, BACKGROUND, assign, sample
from vit_jax.ops.detection.nms import nms
from vit_jax.ops.detection.roi_align import crop_bitmaps, roi_align

Regions = Float[Array, "batch regions 4"]

_BOX_CROP, _MASK_CROP = 7, 14
_DELTA_SCALES = (0.1, 0.1, 0.2, 0.2)


class BoxHead(nn.Module):
    """Predicts a crop's logits, with the background last, and its box deltas for each class."""

    width: int
    num_classes: int
    precision: str
    background_rows: int = 1

    @nn.compact
    def __call__(self, crops: Array) -> tuple[Array, Array]:
        xavier, normal = nn.initializers.xavier_uniform(), nn.initializers.normal
        x = relu(Dense((self.width,), self.precision, xavier, input_axes=3, name="dense0")(crops))
        x = relu(Dense((self.width,), self.precision, xavier, name="dense1")(x))
        rows = self.num_classes + self.background_rows
        logits = Dense((rows,), "float32", normal(0.01), name="classes")(x)
        logits = with_one_background(logits, self.num_classes)
        return logits, Dense((self.num_classes, 4), "float32", normal(0.001), name="boxes")(x)


class MaskHead(nn.Module):
    """Predicts each crop's mask logits for its given class, at twice the crop's size."""

    channels: int
    num_classes: int
    precision: str

    @nn.compact
    def __call__(self, x: Map, labels: Int[Array, " batch"]) -> Float[Array, "batch rows columns"]:
        for index in range(4):
            x = relu(PaddedConv(self.channels, 3, self.precision, name=f"conv{index}")(x))
        x = relu(Upsample(self.channels, self.precision, name="upsample")(x))
        x = PaddedConv(self.num_classes, 1, self.precision, is_last=True, name="classes")(x)
        return (x * jax.nn.one_hot(labels, self.num_classes)[:, None, None]).sum(axis=-1)


class MaskRCNN(Detector):
    """Proposes regions, classifies and adjusts each, and predicts a mask for each detection.

    Attributes:
      rpn_samples: the anchors of an image that the proposals' losses read.
      roi_samples: the regions of an image that the box head trains on. Up to a quarter are objects.
      background_rows: the outputs that mean "no object", as in `DETR`.
    """

    fpn_channels: int = 256
    rpn_channels: int = 256
    box_head_width: int = 1024
    mask_head_channels: int = 256
    rpn_samples: int = 256
    roi_samples: int = 512
    train_proposals_per_level: int = 2000
    train_proposals: int = 1000
    test_proposals_per_level: int = 1000
    test_proposals: int = 1000
    score_threshold: float = 0.05
    nms_iou: float = 0.5
    background_rows: int = 1

    predicts_masks: ClassVar[bool] = True
    class_layers: ClassVar[tuple[str, ...]] = (
        *("box_head/classes/", "box_head/boxes/", "mask_head/classes/"),
    )

    def setup(self) -> None:
        self.neck = FPN(self.fpn_channels, self.precision, "subsampled")
        self.rpn_head = rpn.RpnHead(self.rpn_channels, self.precision)
        self.box_head = BoxHead(
            self.box_head_width, self.num_classes, self.precision, self.background_rows
        )
        self.mask_head = MaskHead(self.mask_head_channels, self.num_classes, self.precision)

    def __call__(self, inputs: Images, *, train: bool) -> tuple[list[Map], list[Map], list[Map]]:
        """Runs the first stage. Returns P2 to P6, and their objectness logits and box deltas."""
        pyramid = self.neck(self.stages(inputs, 4, train=train))
        if self.is_initializing():
            self.box_head(jnp.zeros((1, _BOX_CROP, _BOX_CROP, self.fpn_channels)))
            self.mask_head(jnp.zeros((1, 1, 1, self.fpn_channels)), jnp.zeros(1, int))
        maps, delta_maps = zip(*map(self.rpn_head, pyramid), strict=True)
        return pyramid, list(maps), list(delta_maps)

    def classify(
        self, pyramid: Sequence[Map], regions: Regions, exist: Bool[Array, "batch regions"]
    ) -> tuple[Array, Array]:
        """Returns the box head's logits and deltas for some regions."""
        return self.box_head(roi_align(pyramid[:4], STRIDES, regions, _BOX_CROP, exist))

    def losses(self, images: Images, targets: Targets, *, train: bool) -> Terms:
        """Returns the proposal network's two losses, the box head's two, and the mask loss."""
        pyramid, maps, delta_maps = self(images, train=train)
        anchor_key, region_key = jax.random.split(self.make_rng("dropout"))
        counts = (self.train_proposals_per_level, self.train_proposals)
        proposals, _, exist = rpn.propose(maps, delta_maps, targets.sizes, *counts)
        keys = jax.random.split(region_key, len(images))
        draw = jax.vmap(self._training_regions)
        regions, assigned = draw(keys, proposals, exist, targets.boxes, targets.labels >= 0)
        labels, objects = targets.at(assigned)

        sampled = assigned >= BACKGROUND
        logits, deltas = self.classify(pyramid, regions, sampled)
        wanted = jnp.where(labels >= 0, labels, self.num_classes)
        entropy = optax.softmax_cross_entropy_with_integer_labels(logits, wanted)
        deltas = jnp.take_along_axis(deltas, labels.clip(0)[..., None, None], axis=2)[:, :, 0]
        ideal = boxes.encode(regions, objects, _DELTA_SCALES)
        count = targets.normaliser(sampled.sum(axis=1))
        first = (x[:, : self._positives] for x in (regions, assigned, labels))
        if type(self) is MaskRCNN:  # A subclass's proposals may read more than a 3x3 window.
            at_anchors = functools.partial(rpn.outputs_at, self.rpn_head, pyramid)
            terms = rpn.sampled_losses(at_anchors, maps, targets, anchor_key, self.rpn_samples)
        else:
            terms = rpn.losses(maps, delta_maps, targets, anchor_key, self.rpn_samples)
        return terms | {
            "classes": jnp.where(sampled, entropy, 0).sum(axis=1) / count,
            "boxes": box_errors(deltas, ideal, labels) / count,
            "masks": self._mask_loss(pyramid, targets, *first),
        }

    def predict(self, images: Images, sizes: Sizes) -> dict[str, Array]:
        """Returns the detections, with `mask_probabilities`, a 28x28 map over each box."""
        pyramid, maps, delta_maps = self(images, train=False)
        counts = (self.test_proposals_per_level, self.test_proposals)
        proposals, _, exist = rpn.propose(maps, delta_maps, sizes, *counts)
        logits, deltas = self.classify(pyramid, proposals, exist)

        def of_image(
            size: Array, regions: Array, exist: Array, logits: Array, deltas: Array
        ) -> Any:
            scores = nn.softmax(logits)[:, :-1].T
            scores = jnp.where(exist & (scores > self.score_threshold), scores, -jnp.inf)
            found = boxes.decode(regions, deltas.swapaxes(0, 1), size, _DELTA_SCALES)
            return nms(found, scores, self.nms_iou, self.max_detections)

        found, scores, labels = hardware.map_examples(
            of_image, sizes, proposals, exist, logits, deltas
        )
        crops = roi_align(pyramid[:4], STRIDES, found, _MASK_CROP, labels >= 0)
        masks = nn.sigmoid(_for_objects(self._mask_logits(), labels, crops))
        scores = propagate_nan(scores, *maps, *delta_maps, logits, deltas, masks)
        return {"boxes": found, "scores": scores, "labels": labels, "mask_probabilities": masks}

    @property
    def _positives(self) -> int:
        return max(self.roi_samples // 4, 1)

    @nn.nowrap
    def _training_regions(
        self, key: Array, proposals: Array, exist: Array, objects: Array, real: Array
    ) -> tuple[Array, Array]:
        """Samples one image's regions from its proposals and its true boxes, and assigns them."""
        assigned = assign(proposals, exist, objects, real, low=0.5, high=0.5, least=0.5)
        assigned = jnp.concatenate([jnp.where(real, jnp.arange(len(real)), ABSENT), assigned])
        places, assigned = sample(key, assigned, self.roi_samples, self._positives)
        return jnp.concatenate([objects, proposals])[places], assigned

    @nn.nowrap
    def _mask_logits(self) -> Callable[..., Array]:
        """Returns the mask head as a pure function, which a loop can call."""
        head, variables = self.mask_head.unbind()
        return lambda labels, crops: jnp.asarray(head.apply(variables, crops, labels))

    @nn.nowrap
    def _mask_loss(
        self, pyramid: list[Map], targets: Targets, regions: Regions, assigned: Array, labels: Array
    ) -> Float[Array, " batch"]:
        mask_logits, bitmaps = self._mask_logits(), jax.lax.collapse(targets.masks, 0, 2)
        which = assigned.clip(0) + jnp.arange(len(labels))[:, None] * targets.masks.shape[1]

        def entropy(labels: Array, crops: Array, which: Array, regions: Array) -> Array:
            wanted = crop_bitmaps(bitmaps, which, regions, 2 * _MASK_CROP) >= 0.5
            logits = mask_logits(labels, crops)
            return optax.sigmoid_binary_cross_entropy(logits, wanted).mean(axis=(1, 2))

        crops = roi_align(pyramid[:4], STRIDES, regions, _MASK_CROP, labels >= 0)
        each = jnp.where(labels >= 0, _for_objects(entropy, labels, crops, which, regions), 0)
        return each.sum(axis=1) / targets.normaliser((labels >= 0).sum(axis=1))


@hardware.replaceable
def _for_objects(
    function: Callable[..., Array], labels: Int[Array, "batch regions"], *arrays: Array
) -> Array:
    """Applies `function(labels, *arrays)` to groups of regions. A group with no object gives 0.

    Most of the rows are usually spare, and the mask head costs half a billion products for each.
    """
    (batch, count), width = labels.shape, hardware.loop_width() // 2
    size = max(n for n in range(1, width + 1) if count % n == 0)
    groups = [x.reshape(-1, size, *x.shape[2:]) for x in (labels, *arrays)]
    function = jax.jit(function)  # Traced once.
    nothing = jnp.zeros(jax.eval_shape(function, *(x[0] for x in groups)).shape)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def on_group(group: list[Array]) -> Array:
        return jax.lax.cond((group[0] >= 0).any(), function, lambda *_: nothing, *group)

    return jax.lax.map(on_group, groups).reshape(batch, count, *nothing.shape[1:])
