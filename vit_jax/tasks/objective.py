"""The short way to a new task: another loss on labelled images."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from vit_jax.config import unused_keys
from vit_jax.data.augment import batch_augment
from vit_jax.data.augment.on_device import to_model_input
from vit_jax.data.pipeline.loader import Feed, Loader
from vit_jax.data.source import Split, problem_of
from vit_jax.errors import UserError
from vit_jax.models.params.tree import Params
from vit_jax.tasks.base import Context, Evaluation
from vit_jax.tasks.classification.losses import top_scores
from vit_jax.tasks.classification.single_label import SingleLabel
from vit_jax.tasks.classification.task import PROBLEMS, Classify, ClassifySettings, balanced
from vit_jax.tasks.forward import Forward
from vit_jax.tasks.job import Arrays, Job, Losses, Means, Scorer
from vit_jax.tasks.start import Data
from vit_jax.weights.weights import Weights


class Examples:
    """One device's share of a batch.

    Attributes:
      images: cropped, augmented in training, and normalised.
    """

    def __init__(self, images: Array, labels: Array | None, targets: Array) -> None:
        self.images: Float[Array, "batch height width 3"] = images
        self._labels, self._targets, self.read = labels, targets, set[str]()

    @property
    def labels(self) -> Int[Array, " batch"]:
        """Each image's class or, with many labels and in a regression, its row of `targets`."""
        if self._labels is None:
            raise UserError(
                "With aug.mixup or aug.cutmix an image has two labels; read batch.targets, or set "
                "both to 0."
            )
        return self._labels

    @property
    def targets(self) -> Float[Array, "batch classes"]:
        """Each class's share, after any label smoothing and mixing."""
        self.read.add("targets")
        return self._targets


class Objective(Classify):
    """Subclass it with `losses`. Override `outputs` and `scores` too if it does not classify."""

    def losses(self, model: Forward, batch: Examples, key: Array) -> Mapping[str, Array]:
        """Named terms, each with a value for each example or one for all. Their sum is the loss."""
        raise UserError(f"{type(self).__name__} needs a method losses(model, batch, key).")

    def scores(self, model: Forward, batch: Examples) -> Mapping[str, Array]:
        """A value for each example, under each name. A result is its mean over the split."""
        return top_scores(model(batch.images), batch.labels)

    def can_calibrate(self) -> bool:
        """An objective has its own loss, so its outputs are left as they are."""
        return False

    def job(
        self, settings: ClassifySettings, data: Data, weights: Weights, context: Context
    ) -> Job:
        """A classifier's batches. What loss is chance is unknown, so no collapse is flagged."""
        if settings.loss != "softmax":
            unused_keys.report_unused("loss", f"{type(self).__name__} has its own")
        if settings.calibrate:
            unused_keys.report_unused("calibrate", f"{type(self).__name__} has its own loss")
        if settings.class_balance == "weights":
            raise UserError(
                f"class_balance=weights would have no effect, because {type(self).__name__} has "
                "its own loss; use sampling."
            )
        task = self._bound(weights, data.classes, problem_of(data.dataset))
        task = dataclasses.replace(
            task,
            label_smoothing=settings.label_smoothing,
            aug=settings.aug,
            must_read_targets=bool(settings.label_smoothing)
            and not unused_keys.is_excused("label_smoothing"),
        )
        problem = PROBLEMS[problem_of(data.dataset)](task.module, task.preprocessing, task.outputs)
        _, chances = balanced(problem, data.train, settings.class_balance)
        train = self.feed(settings, data.train, weights, context, trains=True, chances=chances)
        test, scorer = self.scoring(settings, data, data.test, weights, context)
        return Job(task, train, test, context.total_steps, scorer=scorer)

    def scoring(
        self,
        settings: ClassifySettings,
        data: Data,
        split: Split,
        weights: Weights,
        context: Context,
    ) -> tuple[Feed, Callable[[], Scorer]]:
        """The means of its own scores, or else a classifier's."""
        feed, usual = super().scoring(settings, data, split, weights, context)
        return feed, usual if type(self).scores is Objective.scores else Means

    def evaluation(
        self, weights: Weights, dataset: Any, split: str, out: Path | None
    ) -> Evaluation:
        """Its own scores, or else a classifier's."""
        if type(self).scores is Objective.scores:
            return super().evaluation(weights, dataset, split, out)
        if out:
            raise UserError(f"{type(self).__name__} has scores of its own, and nothing for --out.")
        if self.outputs(dataset.classes) != weights.labels:
            raise UserError(f"{type(self).__name__} was trained on other classes than the data's.")
        loader = Loader(dataset.split(split), weights.preprocessing)
        task = self._bound(weights, dataset.classes, problem_of(dataset))
        return Evaluation(task, loader, 64, Means())

    def _bound(self, weights: Weights, classes: tuple[str, ...], problem: str) -> "_Bound":
        classifies = self.outputs(classes) == classes and problem == "single_label"
        if not classifies and type(self).scores is Objective.scores:
            raise UserError(
                f"{type(self).__name__}'s outputs are not the data's classes, one to an image, "
                "so it needs a method scores(model, batch)."
            )
        return _Bound(weights.module, weights.preprocessing, range(len(classes)), objective=self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Bound(SingleLabel):
    objective: Objective = dataclasses.field(hash=False)
    must_read_targets: bool = False  # The user has set `label_smoothing`, which only they have.

    def losses(self, params: Params, batch: Arrays, key: Array) -> Losses:
        targets = self._targets(batch, len(self.outputs))
        images, targets = batch_augment.apply(batch, targets, self.aug, self.preprocessing)
        examples = Examples(images, None if self.aug.mixes else batch["label"], targets)
        for_model, for_objective = jax.random.split(key)
        model = Forward(self.module, params, for_model)
        terms = self.objective.losses(model, examples, for_objective)
        if self.must_read_targets and "targets" not in examples.read:
            name = type(self.objective).__name__
            raise unused_keys.unused_key_error("label_smoothing", f"{name} reads no batch.targets")
        return model.with_sown(terms, len(images))

    def _targets(self, batch: Arrays, classes: int) -> Array:
        return batch["label"] if batch["label"].ndim > 1 else super()._targets(batch, classes)

    def scores(self, params: Params, batch: Arrays) -> dict[str, Array]:
        if type(self.objective).scores is Objective.scores:
            return super().scores(params, batch)
        images = to_model_input(batch["image"], batch.get("box"), self.preprocessing)
        labels = batch["label"]
        targets = labels if labels.ndim > 1 else jax.nn.one_hot(labels, len(self.outputs))
        examples = Examples(images, labels, targets)
        scores = self.objective.scores(Forward(self.module, params), examples)
        for name, x in scores.items():
            if jnp.shape(x) != labels.shape[:1] or name in ("examples", "skipped"):
                raise UserError(
                    f"The score {name!r} needs a value for each of {len(labels)} examples, since "
                    f"some are padding, and a name other than examples and skipped. It has the "
                    f"shape {jnp.shape(x)}."
                )
        return {name: jnp.asarray(x, jnp.float32) for name, x in scores.items()}
