"""An instance segmenter for small data sets: `LightDetector` with Mask R-CNN's mask head."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from vit_jax.models.dense.base import Sizes, Targets, Terms, propagate_nan
from vit_jax.models.dense.light_detector import Boxes, LightDetector, Logits
from vit_jax.models.dense.light_neck import STRIDE
from vit_jax.models.dense.mask_rcnn import MaskHead
from vit_jax.models.layers import Dense
from vit_jax.models.shapes import Images, Map
from vit_jax.ops.detection import boxes
from vit_jax.ops.detection.roi_align import crop_bitmaps, roi_align

_CROP = 14
_JITTER = 0.1  # Training moves each edge of a true box by up to this share of the box's side.


class LightMasks(LightDetector):
    """Finds objects, and predicts a 28x28 mask within each one's box. All classes share that head.

    Attributes:
      roi_samples: the most objects of an image whose masks are trained on in one step.
    """

    mask_head_channels: int = 32
    roi_samples: int = 16

    predicts_masks: ClassVar[bool] = True

    def setup(self) -> None:
        super().setup()
        self.mask_inputs = Dense((self.mask_head_channels,), self.precision)
        self.mask_head = MaskHead(self.mask_head_channels, 1, self.precision)

    def __call__(self, inputs: Images, *, train: bool) -> tuple[Map, Logits, Boxes]:
        """Returns what `LightDetector` does. The masks come from `predict`."""
        if self.is_initializing():
            narrow = self.mask_inputs(jnp.zeros((1, 1, 1, self.head_channels)))
            self.mask_head(narrow, jnp.zeros(1, int))
        return super().__call__(inputs, train=train)

    def losses(self, images: Images, targets: Targets, *, train: bool) -> Terms:
        """Returns the detector's losses, and the masks' cross-entropy within the true boxes."""
        fine, logits, found = self(images, train=train)
        choice_key, jitter_key = jax.random.split(self.make_rng("dropout"))
        batch, slots = targets.labels.shape
        priority = jnp.where(
            targets.labels >= 0, jax.random.uniform(choice_key, (batch, slots)), -1
        )
        _, chosen = jax.lax.top_k(priority, min(self.roi_samples, slots))
        labels, regions = targets.at(chosen)
        sides = jnp.tile(boxes.to_centres(regions)[..., 2:], 2)
        regions += sides * _JITTER * jax.random.uniform(jitter_key, sides.shape, minval=-1)

        bitmaps, which = jax.lax.collapse(targets.masks, 0, 2), chosen + slots * jnp.c_[:batch]
        wanted = crop_bitmaps(bitmaps, which.ravel(), regions.reshape(-1, 4), 2 * _CROP)
        masks = self._mask_logits(fine, regions, labels)
        each = optax.sigmoid_binary_cross_entropy(masks, wanted.reshape(masks.shape)).mean((2, 3))
        total = jnp.where(labels >= 0, each, 0).sum(axis=1)
        return self._box_losses(fine, logits, found, targets) | {
            "masks": 2 * total / targets.normaliser((labels >= 0).sum(axis=1))
        }

    def predict(self, images: Images, sizes: Sizes) -> dict[str, Array]:
        """Returns the detections, with `mask_probabilities`, a 28x28 map over each box."""
        fine, logits, found = self(images, train=False)
        kept = self._detections(fine, logits, found, sizes)
        masks = nn.sigmoid(self._mask_logits(fine, kept["boxes"], kept["labels"]))
        return kept | {"scores": propagate_nan(kept["scores"], masks), "mask_probabilities": masks}

    @nn.nowrap
    def _mask_logits(
        self, fine: Map, regions: Float[Array, "batch boxes 4"], labels: Int[Array, "batch boxes"]
    ) -> Float[Array, "batch boxes 28 28"]:
        crops = roi_align([self.mask_inputs(fine)], [STRIDE], regions, _CROP, labels >= 0)
        crops = jax.lax.collapse(crops, 0, 2)
        logits = self.mask_head(crops, jnp.zeros(len(crops), int))
        return logits.reshape(*labels.shape, *logits.shape[1:])
