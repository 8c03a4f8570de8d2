"""One label for each image."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from vit_jax import models
from vit_jax.checkpoints.weights import Params
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings
from vit_jax.data import augment
from vit_jax.data.device import to_model_input
from vit_jax.models.layers import as_variables
from vit_jax.ops.matmul import affine
from vit_jax.tasks.task import Arrays, Losses, apply_in_training


@dataclasses.dataclass(frozen=True)
class Classification:
    """Cross-entropy, and top-1 and top-5 accuracy.

    Attributes:
      outputs: for each of the data's classes, the model's output that stands for it.
      loss: `softmax`, or `sigmoid` summed over the classes. Evaluation always reports the first.
      label_smoothing: the part of each training target that is spread evenly over the classes.
    """

    module: models.Classifier
    preprocessing: Preprocessing
    outputs: Sequence[int]
    loss: str = "softmax"
    label_smoothing: float = 0.0
    aug: AugmentSettings = dataclasses.field(default_factory=AugmentSettings)

    def chance_loss(self, class_sizes: Sequence[int] | None = None) -> float:
        """The least training loss of a model that ignores the image. Sizes default to equal."""
        sizes = np.array(class_sizes or [1] * self.module.num_classes)
        shares = (1 - self.label_smoothing) * sizes / sizes.sum()
        shares += self.label_smoothing / len(sizes)
        if self.loss == "sigmoid":
            shares = np.concatenate([shares, 1 - shares])
        return -sum(share * math.log(share) for share in shares.tolist() if share)

    def losses(self, params: Params, batch: Arrays, key: Array) -> Losses:
        """Each example's training loss."""
        targets = jax.nn.one_hot(self._labels(batch), self.module.num_classes)
        targets = optax.smooth_labels(targets, self.label_smoothing)
        logits, statistics, targets = self._training_logits(params, batch, targets, key)
        if self.loss == "sigmoid":
            losses = optax.sigmoid_binary_cross_entropy(logits, targets).sum(axis=-1)
        else:
            losses = optax.softmax_cross_entropy(logits, targets)
        return (losses, statistics) if statistics else losses

    def scores(self, params: Params, batch: Arrays) -> dict[str, Float[Array, " batch"]]:
        """Among equal logits the lowest class wins, so a constant output scores chance."""
        return self._scores_of(self._logits(params, batch), batch)

    def _scores_of(self, logits: Array, batch: Arrays) -> dict[str, Array]:
        labels = self._labels(batch)
        hits = jax.lax.top_k(logits, min(5, logits.shape[-1]))[1] == labels[:, None]
        return {
            "top1": hits[:, 0].astype(jnp.float32),
            "top5": hits.any(axis=-1).astype(jnp.float32),
            "loss": optax.softmax_cross_entropy_with_integer_labels(logits, labels),
        }

    def scalars(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """`accuracy_test` is upstream's name for top-1."""
        names = {"top1": "accuracy_test", "top5": "top5_test", "loss": "test_loss"}
        return {scalar: metrics[metric] for metric, scalar in names.items()}

    def _labels(self, batch: Arrays) -> Array:
        return jnp.asarray(self.outputs)[batch["label"]]

    def _logits(self, params: Params, batch: Arrays) -> Array:
        return outputs_for(self.module, self.preprocessing, params, batch)

    def _training_logits(
        self, params: Params, batch: Arrays, targets: Array, key: Array
    ) -> tuple[Array, Params, Array]:
        """The targets come back too, since mixing images changes them."""
        images, targets = augment.apply(batch, targets, self.aug, self.preprocessing)
        return *apply_in_training(self.module, params, key, images), targets


class HeadOnly(Classification):
    """The same, for batches that hold the head's inputs as `features`, in place of images."""

    def _logits(self, params: Params, batch: Arrays) -> Array:
        head = params["head"]
        return affine(batch["features"], head["kernel"], head["bias"], "float32")

    def _training_logits(
        self, params: Params, batch: Arrays, targets: Array, key: Array
    ) -> tuple[Array, Params, Array]:
        return self._logits(params, batch), {}, targets


def outputs_for(
    module: models.Classifier, preprocessing: Preprocessing, params: Params, batch: Arrays
) -> Float[Array, "batch outputs"]:
    """What a model makes of a loader's images, as in evaluation."""
    images = to_model_input(batch["image"], batch.get("box"), preprocessing)
    return jnp.asarray(module.apply(as_variables(params), images, train=False))
