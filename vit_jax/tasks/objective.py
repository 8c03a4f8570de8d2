"""The short way to a new task: another loss on labelled images."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from vit_jax.config import unused_keys
from vit_jax.config.settings import Settings
from vit_jax.data.augment import batch_augment
from vit_jax.data.augment.on_device import to_model_input
from vit_jax.data.pipeline.loader import Feed, Loader
from vit_jax.data.source import Split, problem_of
from vit_jax.errors import UserError
from vit_jax.metrics.custom import with_metrics
from vit_jax.metrics.scorer import CombinedScorer, MeanScorer, Rows, Scorer
from vit_jax.models.params.tree import Params
from vit_jax.tasks.base import Context, Evaluation
from vit_jax.tasks.classification.losses import Classification
from vit_jax.tasks.classification.problem import Problem
from vit_jax.tasks.classification.task import PROBLEMS, Classify, balanced
from vit_jax.tasks.forward import Forward
from vit_jax.tasks.job import Arrays, Job, Losses
from vit_jax.tasks.start import Data
from vit_jax.weights.weights import Weights

_OWN = "own/"  # This prefix keeps an objective's scores apart from the usual ones.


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
    """A loss of your own, with a classifier's data, augmentation and starting weights.

    Subclass it with `losses`. If it doesn't predict the data's classes, override `outputs` and
    `scores` too.

    Example:
      class Focal(vit_jax.Objective):
          def losses(self, model, batch, key):
              entropy = optax.softmax_cross_entropy(model(batch.images), batch.targets)
              return {"focal": entropy * (1 - jnp.exp(-entropy)) ** 2}

      vit_jax.register("focal", Focal())  # --config.task=focal
    """

    config_keys = Classify.config_keys - {"loss", "calibrate"}

    def losses(self, model: Forward, batch: Examples, key: Array) -> Mapping[str, Array]:
        """Returns the named terms whose sum is the training loss.

        Args:
          model: runs the module in training mode, as `model(images)`.
          batch: has the `images`, their `labels`, and their smoothed and mixed `targets`.
          key: a random key, which is new at each step.

        Returns:
          Under each name, a value for each example or one for them all.
        """
        raise UserError(f"{type(self).__name__} needs a method losses(model, batch, key).")

    def scores(self, model: Forward, batch: Examples) -> Mapping[str, Array]:
        """Returns a value for each example under each name, whose mean is added to the results."""
        return {}

    def can_calibrate(self) -> bool:
        """Returns False, because calibration assumes the usual loss."""
        return False

    def job(self, settings: Settings, data: Data, weights: Weights, context: Context) -> Job:
        """Returns a job on a classifier's batches. Its chance loss is unknown, so it has none."""
        if settings.class_balance in ("weights", "logits"):
            raise UserError(
                f"class_balance={settings.class_balance} would have no effect, because "
                f"{type(self).__name__} has its own loss; use sampling."
            )
        is_smoothing_chosen = "label_smoothing" not in settings.inherited_keys
        task = dataclasses.replace(
            self._bind(weights, data.classes, data.dataset),
            label_smoothing=settings.label_smoothing,
            aug=settings.aug,
            with_logits=bool(settings.metrics),
            must_read_targets=bool(settings.label_smoothing) and is_smoothing_chosen,
        )
        problem = PROBLEMS[problem_of(data.dataset)](task.module, task.preprocessing, task.outputs)
        _, chances = balanced(problem, data.train, settings.class_balance)
        train = self.feed(settings, data.train, weights, context, trains=True, chances=chances)
        test, scorer = self.scoring(settings, data, data.test, weights, context)
        return Job(task, train, test, context.total_steps, scorer=scorer)

    def scoring(
        self, settings: Settings, data: Data, split: Split, weights: Weights, context: Context
    ) -> tuple[Feed, Callable[[], Scorer]]:
        """Returns a split's batches, and what makes the scorer of the usual and its own scores."""
        task = self._bind(weights, data.classes, data.dataset)
        feed = self.feed(settings, split, weights, context)
        return feed, lambda: with_metrics(task.scorer(data.classes), settings.metrics)

    def evaluation(
        self, weights: Weights, dataset: Any, split: str, out: Path | None
    ) -> Evaluation:
        """Returns a classifier's evaluation, with any scores of its own added."""
        if type(self).scores is Objective.scores:
            return super().evaluation(weights, dataset, split, out)
        if self.outputs(dataset.classes) != weights.labels:
            raise UserError(f"{type(self).__name__} was trained on other classes than the data's.")
        task = self._bind(weights, dataset.classes, dataset)
        loader = Loader(dataset.split(split), weights.preprocessing)
        scorer = task.scorer(dataset.classes)
        if not out:
            return Evaluation(task, loader, 64, scorer)
        if not task.usual:
            raise UserError(f"{type(self).__name__} predicts no classes, so --out has no use.")
        write = partial(scorer.write, loader.split, task.outputs, dataset.classes, out)
        return Evaluation(task, loader, 64, scorer, write)

    def _bind(self, weights: Weights, classes: tuple[str, ...], dataset: Any) -> "_BoundObjective":
        model = weights.module, weights.preprocessing, range(len(classes))
        predicts_classes = self.outputs(classes) == classes
        if not predicts_classes and type(self).scores is Objective.scores:
            raise UserError(
                f"{type(self).__name__}'s outputs are not the data's classes, so it needs a "
                "method scores(model, batch)."
            )
        usual = PROBLEMS[problem_of(dataset)](*model) if predicts_classes else None
        return _BoundObjective(*model, objective=self, usual=usual)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _BoundObjective(Classification):
    """An objective for one module, in the form that the training loop compiles.

    Attributes:
      usual: gives the usual scores, if the objective predicts the data's classes.
      with_logits: whether `scores` must return the `logits`.
      must_read_targets: whether the user has set `label_smoothing`, which only the targets have.
    """

    objective: Objective = dataclasses.field(hash=False)
    usual: Problem | None
    with_logits: bool = False
    must_read_targets: bool = False

    def losses(self, params: Params, batch: Arrays, key: Array) -> Losses:
        is_row = batch["label"].ndim > 1
        targets = batch["label"] if is_row else self._targets(batch, len(self.outputs))
        images, targets = batch_augment.apply(batch, targets, self.aug, self.preprocessing)
        examples = Examples(images, None if self.aug.mixes else batch["label"], targets)
        model_key, objective_key = jax.random.split(key)
        model = Forward(self.module, params, model_key)
        terms = self.objective.losses(model, examples, objective_key)
        if self.must_read_targets and "targets" not in examples.read:
            name = type(self.objective).__name__
            raise unused_keys.unused_key_error("label_smoothing", f"{name} reads no batch.targets")
        return model.with_sown(terms, len(images))

    def scores(self, params: Params, batch: Arrays) -> dict[str, Array]:
        scores = {_OWN + name: values for name, values in self._own_scores(params, batch).items()}
        if self.usual:
            usual = dataclasses.replace(self.usual, with_logits=self.with_logits)
            return scores | usual.scores(params, batch)
        return scores | ({"logits": self._logits(params, batch)} if self.with_logits else {})

    def scorer(self, classes: Sequence[str]) -> Any:
        return (
            CombinedScorer(self.usual.scorer(classes), _OwnMeans()) if self.usual else _OwnMeans()
        )

    def _own_scores(self, params: Params, batch: Arrays) -> dict[str, Array]:
        images = to_model_input(batch["image"], batch.get("box"), self.preprocessing)
        labels = batch["label"]
        targets = labels if labels.ndim > 1 else jax.nn.one_hot(labels, len(self.outputs))
        examples = Examples(images, labels, targets)
        scores = self.objective.scores(Forward(self.module, params), examples)
        for name, values in scores.items():
            if jnp.shape(values) != labels.shape[:1] or name in ("examples", "skipped"):
                raise UserError(
                    f"The score {name!r} needs a value for each of {len(labels)} examples, since "
                    f"some are padding, and a name other than examples and skipped. It has the "
                    f"shape {jnp.shape(values)}."
                )
        return {name: jnp.asarray(values, jnp.float32) for name, values in scores.items()}


class _OwnMeans(MeanScorer):
    """Averages the objective's own scores, and leaves out the usual ones."""

    def add(self, batch: Rows, scores: Rows, rows: Sequence[int]) -> None:
        own = {name.removeprefix(_OWN): scores[name] for name in scores if name.startswith(_OWN)}
        super().add(batch, own, rows)
