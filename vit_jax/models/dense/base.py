"""What the dense models have in common: a backbone, and the form of their targets and results."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt8

from vit_jax.errors import UserError
from vit_jax.models import checks
from vit_jax.models.backbone import precision_of, require_maps
from vit_jax.models.dense.necks import STRIDES, SimplePyramid, whole_patches
from vit_jax.models.shapes import Images, Map
from vit_jax.ops import devices, hardware
from vit_jax.ops.detection.anchors import Anchors
from vit_jax.ops.detection.assignment import assign

Sizes = Int[Array, "batch 2"]  # The height and width of each image, at the canvas's top left.
# Named terms for each image. A batch's loss is the mean over the images of their sum.
Terms = dict[str, Float[Array, " batch"]]


class Targets(NamedTuple):
    """A batch's ground truth, on the canvas.

    Attributes:
      counted: false for a row that holds no image.
      labels: each object's class or, for segmentation, each pixel's. It is -1 where there is none.
      masks: each object's bitmap, after `np.packbits` on the last axis.
    """

    sizes: Sizes
    counted: Bool[Array, " batch"]
    labels: Int[Array, "batch ..."]
    boxes: Float[Array, "batch objects 4"] = None  # type: ignore[assignment]
    masks: UInt8[Array, "batch objects height bytes"] = None  # type: ignore[assignment]

    def at(self, assigned: Int[Array, "batch places"]) -> tuple[Array, Array]:
        """Returns the label and the box of each assigned object.

        No assignment gives the label -1.
        """
        labels, boxes = jax.vmap(lambda x, y, n: (x[n], y[n]))(
            self.labels, self.boxes, assigned.clip(0)
        )
        return jnp.where(assigned >= 0, labels, -1), boxes

    def assigned_to(self, anchors: Anchors, **thresholds: float) -> Int[Array, "batch anchors"]:
        """Returns each anchor's object, or a negative value from `ops.detection.assignment`."""

        def of_image(size: Array, objects: Array, labels: Array) -> Array:
            return assign(anchors.boxes, anchors.on_image(size), objects, labels >= 0, **thresholds)

        return hardware.map_examples(of_image, self.sizes, self.boxes, self.labels)

    def normaliser(self, counts: ArrayLike) -> Array:
        """Returns a count's mean over the images on all devices. Its total is at least 1."""
        total = devices.total(jnp.where(self.counted, counts, 0).sum())
        return jnp.maximum(total, 1) / jnp.maximum(devices.total(self.counted.sum()), 1)


class DenseModel(nn.Module):
    """A head on any backbone that has `features` and `strides`.

    Attributes:
      dense_output: `pixels` or `objects`, which chooses the task.
      head_kernels: those of the head's own attention, for the log.
      published_size: the short side and the longest side of the paper's images.
      class_layers: the layers that belong to one list of classes.
      finest_stride: the stride of the finest of the backbone's maps that the head reads. Finer
        ones are not cached for a frozen backbone.
    """

    backbone: Any
    num_classes: int = 80

    dense_output: ClassVar[str] = "pixels"
    head_kernels: ClassVar[tuple[str, ...]] = ()
    published_size: ClassVar[tuple[int, int]] = (800, 1333)
    class_layers: ClassVar[tuple[str, ...]] = ()
    finest_stride: ClassVar[int] = 1

    def __post_init__(self) -> None:
        require_maps(self.backbone)
        ours = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("vit_jax."))
        for field in dataclasses.fields(ours):  # A user's own fields may hold any number.
            value = getattr(self, field.name)
            if field.type is int and not (isinstance(value, int) and value > 0):
                raise UserError(f"{field.name} must be a positive integer, not {value!r}.")
            if field.type is float:
                checks.check_rates(self, field.name)
        super().__post_init__()

    def losses(self, images: Images, targets: Targets, *, train: bool) -> Terms:
        """Returns each image's named losses. It needs a `dropout` key, which also draws samples."""
        raise NotImplementedError

    def predict(self, images: Images, sizes: Sizes) -> dict[str, Array]:
        """Returns the arrays that are scored or drawn, with the images on the first axis."""
        raise NotImplementedError

    def features(self, inputs: Images, *, train: bool) -> list[Map]:
        """Returns the backbone's feature maps."""
        return self.backbone.features(inputs, train=train)

    def backbone_maps(self, images: Images, *, train: bool) -> list[Map]:
        """Returns the backbone's maps, checked. Each covers the whole of the images."""
        checks.check_images(images)
        strides = self.strides
        covered = whole_patches(images, strides[0]) if len(strides) == 1 else images
        maps = self.features(covered, train=train)
        _check_maps(maps, strides, covered, type(self.backbone).__name__)
        return maps

    @nn.compact
    def stages(self, images: Images, finest: int, *, train: bool) -> list[Map]:
        """Returns feature maps with the strides from `finest` to 32.

        Those that the backbone lacks, as a plain ViT lacks all, are made from its coarsest.
        """
        strides, own = STRIDES[STRIDES.index(finest) :], self.strides
        maps = self.backbone_maps(images, train=train)
        found = {} if len(own) == 1 else dict(zip(own, maps, strict=True))
        if lacking := tuple(stride for stride in strides if stride not in found):
            pyramid = SimplePyramid(own[-1], lacking, self.precision, name="simple_pyramid")
            found |= zip(lacking, pyramid(maps[-1], images.shape[1:3]), strict=True)
        return [found[stride] for stride in strides]

    @property
    def precision(self) -> str:
        """The type of matmul operands, in the head too."""
        return precision_of(self.backbone)

    @property
    def image_size(self) -> tuple[int, int] | None:
        """The size that the backbone's position tables are stored for."""
        return getattr(self.backbone, "image_size", None)

    @property
    def strides(self) -> tuple[int, ...]:
        """The stride, in pixels, of each map that `features` returns."""
        return tuple(self.backbone.strides)


class Detector(DenseModel):
    """A dense model that finds objects.

    `predict` gives each image's `boxes`, `scores` and `labels`, best first. Spare rows have the
    label -1. If the network's outputs are not finite, neither are the scores. Masks are either
    `mask_probabilities` over each box, or `mask_logits` over the boxes in `mask_regions`.
    """

    max_detections: int = 100

    dense_output: ClassVar[str] = "objects"
    predicts_masks: ClassVar[bool] = False

    @property
    def most_objects(self) -> float:
        """The most objects that one training image may have."""
        return math.inf


def box_errors(predicted: Array, ideal: ArrayLike, labels: Array) -> Float[Array, " batch"]:
    """Returns each image's L1 distance, summed over the places that have an object."""
    real = (labels >= 0)[..., None]
    return jnp.where(real, abs(predicted - jnp.where(real, ideal, 0)), 0).sum(axis=(1, 2))


def with_one_background(logits: Array, num_classes: int) -> Array:
    """Merges the logits that follow the classes' into one, which has their summed probability."""
    if logits.shape[-1] == num_classes + 1:
        return logits
    classes, rest = logits[..., :num_classes], logits[..., num_classes:]
    largest = jax.lax.stop_gradient(rest.max(axis=-1, keepdims=True))
    background = largest + jnp.log(jnp.exp(rest - largest).sum(axis=-1, keepdims=True))
    return jnp.concatenate([classes, background], axis=-1)


def propagate_nan(scores: Float[Array, "batch found"], *outputs: Array) -> Array:
    """Makes an image's scores NaN if any of its outputs is, which a threshold would hide."""
    sums = sum(x.reshape(len(x), -1).sum(axis=1, keepdims=True) for x in outputs)
    return jnp.where(jnp.isfinite(sums), scores, jnp.nan)


def _check_maps(maps: Any, strides: tuple[int, ...], images: Images, name: str) -> None:
    """Refuses maps whose strides are not the stated ones, which would misplace every box."""
    shapes = [x.shape for x in maps] if isinstance(maps, list | tuple) else []
    fit = len(shapes) == len(strides) and all(
        len(shape) == 4 and abs(shape[1] - images.shape[1] / stride) < 1
        for shape, stride in zip(shapes, strides, strict=True)
    )
    if not fit or sorted(strides) != [*strides]:
        raise UserError(
            f"{name}.features must return a list of maps, from fine to coarse, with the strides "
            f"{strides}. For images of shape {images.shape}, it gives {shapes or 'no list'}."
        )
