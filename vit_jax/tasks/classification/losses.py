"""The losses that all classifiers share. Subclasses adapt them to many labels and to values."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings
from vit_jax.data.augment import batch_augment
from vit_jax.data.augment.on_device import to_model_input
from vit_jax.models.head import apply_head
from vit_jax.models.params.tree import Params
from vit_jax.tasks.forward import Forward
from vit_jax.tasks.job import Arrays, Losses

# `accuracy_test` is upstream's name for top-1.
_CURVES = {"top1": "accuracy_test", "loss": "test_loss"}


@dataclasses.dataclass(frozen=True)
class Classification:
    """A classifier bound to its module, with cross-entropy and top-1 and top-5 accuracy.

    A batch may hold the head's inputs as `features`, in place of images.

    Attributes:
      outputs: for each of the data's classes, the model's output that stands for it.
      loss: `softmax`, or `sigmoid` summed over the classes. Evaluation always reports the first.
      label_smoothing: the part of each training target that is spread evenly over the classes.
      class_weights: how much each class counts in the training loss.
      logit_offsets: what is added to each class's logit in the training loss, and nowhere else.
    """

    module: Any
    preprocessing: Preprocessing
    outputs: Sequence[int]
    loss: str = "softmax"
    label_smoothing: float = 0.0
    aug: AugmentSettings = dataclasses.field(default_factory=AugmentSettings)
    class_weights: tuple[float, ...] | None = None
    logit_offsets: tuple[float, ...] | None = None

    def chance_loss(self, class_sizes: Sequence[int] | None = None) -> float:
        """Returns the lowest training loss that a model which ignores the image can reach."""
        sizes = np.array(class_sizes or [1] * self.module.num_classes)
        shares = (1 - self.label_smoothing) * sizes / sizes.sum()
        shares += self.label_smoothing / len(sizes)
        if self.loss == "sigmoid":
            shares = np.concatenate([shares, 1 - shares])
        return -sum(share * math.log(share) for share in shares.tolist() if share)

    def losses(self, params: Params, batch: Arrays, key: Array) -> Losses:
        """Augments a batch, and returns each example's training loss."""
        model = Forward(self.module, params, key)
        targets = self._targets(batch, self.module.num_classes)
        if "features" in batch:
            logits = self._logits(model.params, batch)
        else:
            images, targets = batch_augment.apply(batch, targets, self.aug, self.preprocessing)
            logits = model(images).astype(jnp.float32)
        losses = self._losses(logits, targets)
        if model.sown:
            return model.with_sown({"classes": losses}, len(losses))
        return (losses, model.statistics) if model.statistics else losses

    def scores(self, params: Params, batch: Arrays) -> dict[str, Float[Array, " batch"]]:
        """Returns each example's top-1 hit, top-5 hit and loss."""
        return top_scores(self._logits(params, batch), self._labels(batch))

    def scalars(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Returns an evaluation's metrics under the names that the run's curves use."""
        names = (name for name in metrics if name not in ("examples", "skipped"))
        return {_CURVES.get(name, f"{name}_test"): metrics[name] for name in names}

    def _labels(self, batch: Arrays) -> Array:
        return jnp.asarray(self.outputs)[batch["label"]]

    def _targets(self, batch: Arrays, classes: int) -> Array:
        one_hot = jax.nn.one_hot(self._labels(batch), classes)
        return optax.smooth_labels(one_hot, self.label_smoothing)

    def _losses(self, logits: Array, targets: Array) -> Array:
        if self.logit_offsets:
            logits += jnp.asarray(self.logit_offsets)
        if self.loss == "sigmoid":
            losses = optax.sigmoid_binary_cross_entropy(logits, targets).sum(axis=-1)
        else:
            losses = optax.softmax_cross_entropy(logits, targets)
        if self.class_weights:
            losses *= (targets * jnp.asarray(self.class_weights)).sum(axis=-1)
        return losses

    def _logits(self, params: Params, batch: Arrays) -> Array:
        if "features" in batch:
            return apply_head(self.module, params, self.preprocessing.size, batch["features"])
        return outputs_for(self.module, self.preprocessing, params, batch)


def top_scores(
    logits: Float[Array, "batch classes"], labels: Int[Array, " batch"]
) -> dict[str, Array]:
    """Returns each example's `top1`, `top5` and `loss`.

    Among equal logits the lowest class wins, so a constant output scores chance.
    """
    logits = logits.astype(jnp.float32)
    hits = jax.lax.top_k(logits, min(5, logits.shape[-1]))[1] == labels[:, None]
    return {
        "top1": hits[:, 0].astype(jnp.float32),
        "top5": hits.any(axis=-1).astype(jnp.float32),
        "loss": optax.softmax_cross_entropy_with_integer_labels(logits, labels),
    }


def outputs_for(
    module: Any, preprocessing: Preprocessing, params: Params, batch: Arrays
) -> Float[Array, "batch outputs"]:
    """Returns a model's outputs for a loader's batch, in evaluation mode."""
    images = to_model_input(batch["image"], batch.get("box"), preprocessing)
    return jnp.asarray(Forward(module, params)(images), jnp.float32)
