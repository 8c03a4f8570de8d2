"""One label for each image."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from vit_jax.checkpoints.labels import match_classes
from vit_jax.checkpoints.weights import Weights
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings
from vit_jax.data import augment
from vit_jax.data.device import to_model_input
from vit_jax.data.loader import Feed, Loader
from vit_jax.models.params import Params
from vit_jax.released import moved
from vit_jax.tasks import start
from vit_jax.tasks.base import Context, Evaluation, Task
from vit_jax.tasks.bound import Arrays, Job, Losses, Means
from vit_jax.tasks.features import LoaderSettings, loader_for
from vit_jax.tasks.forward import Forward
from vit_jax.tasks.review import Review

__getattr__ = moved(HeadOnly="vit_jax.tasks.linear")

# `accuracy_test` is upstream's name for top-1.
_CURVES = {"top1": "accuracy_test", "loss": "test_loss"}


@dataclasses.dataclass(frozen=True)
class Classification:
    """Cross-entropy, and top-1 and top-5 accuracy.

    Attributes:
      outputs: for each of the data's classes, the model's output that stands for it.
      loss: `softmax`, or `sigmoid` summed over the classes. Evaluation always reports the first.
      label_smoothing: the part of each training target that is spread evenly over the classes.
    """

    module: Any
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
        model, targets = (
            Forward(self.module, params, key),
            self._targets(batch, self.module.num_classes),
        )
        logits, targets = self._training_logits(model, batch, targets)
        if self.loss == "sigmoid":
            losses = optax.sigmoid_binary_cross_entropy(logits, targets).sum(axis=-1)
        else:
            losses = optax.softmax_cross_entropy(logits, targets)
        if model.sown:
            return model.with_sown({"classes": losses}, len(losses))
        return (losses, model.statistics) if model.statistics else losses

    def scores(self, params: Params, batch: Arrays) -> dict[str, Float[Array, " batch"]]:
        """`top_scores`."""
        return top_scores(self._logits(params, batch), self._labels(batch))

    def scalars(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Each score, marked as the evaluation split's."""
        names = (name for name in metrics if name not in ("examples", "skipped"))
        return {_CURVES.get(name, f"{name}_test"): metrics[name] for name in names}

    def _labels(self, batch: Arrays) -> Array:
        return jnp.asarray(self.outputs)[batch["label"]]

    def _targets(self, batch: Arrays, classes: int) -> Array:
        one_hot = jax.nn.one_hot(self._labels(batch), classes)
        return optax.smooth_labels(one_hot, self.label_smoothing)

    def _logits(self, params: Params, batch: Arrays) -> Array:
        return outputs_for(self.module, self.preprocessing, params, batch)

    def _training_logits(
        self, model: Forward, batch: Arrays, targets: Array
    ) -> tuple[Array, Array]:
        """The targets come back too, since mixing images changes them."""
        images, targets = augment.apply(batch, targets, self.aug, self.preprocessing)
        return model(images).astype(jnp.float32), targets


class Reviewed(Classification):
    """Its scores include each image's likeliest class."""

    def scores(self, params: Params, batch: Arrays) -> dict[str, Array]:
        """The usual ones, `predicted` and its `probability`."""
        logits = self._logits(params, batch)
        best = {"predicted": logits.argmax(-1), "probability": jax.nn.softmax(logits).max(-1)}
        return top_scores(logits, self._labels(batch)) | best


@dataclasses.dataclass(frozen=True)
class ClassifySettings(start.DataSettings, start.StartSettings, LoaderSettings):
    """The keys that classification reads."""

    loss: str
    label_smoothing: float
    aug: AugmentSettings
    cache_mb: int


class Classify(Task):
    """Trains on crops of labelled images."""

    reads: ClassVar[type] = ClassifySettings
    bound: ClassVar[type[Classification]] = Classification

    def data(self, settings: ClassifySettings, given: Any = None) -> start.Data:
        """Any layout that has a class for each image."""
        dataset = start.open_data(settings, given)
        return start.Data(dataset.classes, *start.choose_splits(dataset, settings))

    def first_weights(
        self, settings: ClassifySettings, data: start.Data, read: start.ReadWeights
    ) -> Weights:
        """With a head for its `outputs`."""
        return start.first_weights(settings, tuple(self.outputs(data.classes)), read)

    def feeds(
        self, settings: ClassifySettings, data: start.Data, weights: Weights, context: Context
    ) -> tuple[Feed, Feed]:
        """Those of training and of evaluation."""
        train = loader_for(data.train, weights.preprocessing, settings, settings.cache_mb)
        return train, loader_for(data.test, weights.preprocessing, settings)

    def job(
        self, settings: ClassifySettings, data: start.Data, weights: Weights, context: Context
    ) -> Job:
        """A fall back to the loss of guessing is flagged."""
        model = weights.module, weights.preprocessing, range(len(data.classes))
        task = self.bound(*model, settings.loss, settings.label_smoothing, settings.aug)
        feeds = self.feeds(settings, data, weights, context)
        return Job(task, *feeds, context.total_steps, task.chance_loss(data.train.class_sizes))

    def evaluation(
        self, weights: Weights, dataset: Any, split: str, out: Path | None
    ) -> Evaluation:
        """Classes are matched by name. `out` gets the confusion matrix and the worst mistakes."""
        images, count = dataset.split(split), weights.module.num_classes
        outputs = match_classes(dataset.classes, weights.labels, count, ordered=dataset.ordered)
        model = weights.module, weights.preprocessing, outputs
        loader = Loader(images, weights.preprocessing)
        if not out:
            return Evaluation(Classification(*model), loader, 64, Means())
        review, names = Review(), weights.labels or [*map(str, range(count))]
        return Evaluation(
            Reviewed(*model), loader, 64, review, lambda: review.write(images, outputs, names, out)
        )


def top_scores(
    logits: Float[Array, "batch classes"], labels: Int[Array, " batch"]
) -> dict[str, Array]:
    """Among equal logits the lowest class wins, so a constant output scores chance."""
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
    """What a model makes of a loader's images, as in evaluation."""
    images = to_model_input(batch["image"], batch.get("box"), preprocessing)
    return jnp.asarray(Forward(module, params)(images), jnp.float32)
