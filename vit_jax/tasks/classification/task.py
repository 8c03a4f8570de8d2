"""The task of a classifier, for one label, many labels or regression."""

import dataclasses
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from vit_jax.config import unused_keys
from vit_jax.config.lists import resolutions
from vit_jax.config.settings import Settings
from vit_jax.data.pipeline.loader import Feed, Loader
from vit_jax.data.source import Split, problem_of
from vit_jax.errors import UserError
from vit_jax.metrics.custom import with_metrics
from vit_jax.metrics.outputs import WholeSplitScorer
from vit_jax.metrics.scorer import Scorer
from vit_jax.models.head import Scaling, can_scale_head
from vit_jax.tasks import start
from vit_jax.tasks.base import Context, Evaluation, Task
from vit_jax.tasks.classification import probe_head_init, ridge_head_init, speedups
from vit_jax.tasks.classification.calibration import FEWEST, calibration_split, never_drawn
from vit_jax.tasks.classification.features import loader_for
from vit_jax.tasks.classification.multi_label import MultiLabel
from vit_jax.tasks.classification.problem import Problem
from vit_jax.tasks.classification.regression import Regression
from vit_jax.tasks.classification.single_label import SingleLabel
from vit_jax.tasks.job import Calibration, Job
from vit_jax.weights.labels import match_classes
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

PROBLEMS: dict[str, type[Problem]] = {
    "single_label": SingleLabel,
    "multi_label": MultiLabel,
    "regression": Regression,
}


class Classify(Task):
    """Trains on crops of labelled images."""

    config_keys: ClassVar[frozenset[str]] = start.CROP_KEYS | {
        *("aug.", "loss", "label_smoothing", "class_balance", "calibrate", "metrics"),
        *("reset_head", "head_shots", "probe_images", "merged_share", "resolution_schedule"),
        *("model.patch_drop_rate", "prompt"),
    }

    def data(self, settings: Settings, given: Any = None) -> start.Data:
        """Opens a data set that has a class, several classes or some values for each image."""
        dataset = start.open_data(settings, given)
        return start.Data.of(dataset, dataset.classes, *start.choose_splits(dataset, settings))

    def can_calibrate(self) -> bool:
        """Returns True, since a classifier's outputs can be calibrated."""
        return True

    def compared(self, data: start.Data) -> tuple[str, ...]:
        """Returns the names of the metrics that a sweep compares."""
        return PROBLEMS[problem_of(data.dataset)].score_names

    def first_weights(
        self, settings: Settings, data: start.Data, read: start.ReadWeights
    ) -> Weights:
        """Returns fresh or published weights, with a head for the task's `outputs`."""
        outputs = tuple(self.outputs(data.classes))
        problem = problem_of(data.dataset) if outputs == data.classes else "single_label"
        probed = bool(settings.head_shots) and (problem, outputs) == ("single_label", data.classes)
        probed = probed or bool(settings.probe_images)
        weights = start.first_weights(settings, outputs, read, problem, zero_head=probed)
        return speedups.with_merged_share(weights, settings)

    def fitted_weights(
        self, settings: Settings, data: start.Data, weights: Weights, context: Context
    ) -> Weights:
        """Fits the head to the data, if `probe_images` or `head_shots` is set."""
        if settings.probe_images:
            return self._with_probe(settings, data, weights, context)
        if not settings.head_shots:
            return weights
        obstacle = ridge_head_init.why_unavailable(weights, data.classes)
        if obstacle or weights.has_trained_head:
            unused_keys.report_unused(settings, "head_shots", obstacle or "the head is not zero")
            return weights
        images = data.train.subset("the head's start", _shots(settings, data, context))
        return ridge_head_init.with_probe(
            weights, images, context.features.under(weights, settings)
        )

    def feed(
        self,
        settings: Settings,
        split: Split,
        weights: Weights,
        context: Context,
        *,
        trains: bool = False,
        chances: np.ndarray | None = None,
    ) -> Any:
        """Returns a split's loader. It draws each image by its `chances`, if they are given."""
        cache_mb = settings.cache_mb if trains else 0
        loader = partial(loader_for, split, cache_mb=cache_mb, chances=chances)
        if trains and (schedule := resolutions(settings.resolution_schedule)):
            return speedups.with_resolution_schedule(
                loader, settings, weights, schedule, context.total_steps
            )
        return loader(weights.preprocessing, settings)

    def job(self, settings: Settings, data: start.Data, weights: Weights, context: Context) -> Job:
        """Returns the job, with its class balance and any calibration on unseen images."""
        can_scale = can_scale_head(weights.module, weights.preprocessing.size)
        if weights.problem != settings.problem:  # The data has decided it, so more keys may be off.
            as_read = dataclasses.replace(settings, problem=weights.problem)  # type: ignore[arg-type]
            for key, reason in unused_keys.switched_off([as_read]).items():
                if key in ("loss", "label_smoothing"):
                    unused_keys.report_unused(settings, key, reason)
        task = self._problem(settings, weights).fitted(data.train, can_scale=can_scale)
        task, chances = balanced(task, data.train, settings.class_balance)
        train = self.feed(settings, data.train, weights, context, trains=True, chances=chances)
        test, scorer = self.scoring(settings, data, data.test, weights, context)
        is_balanced = settings.class_balance in ("weights", "sampling")
        chance = task.guessing(data.train, is_balanced=is_balanced)
        job = Job(task, train, test, context.total_steps, chance, scorer=scorer)
        job = dataclasses.replace(job, scaling=task.scaling, score_names=task.score_names)
        if settings.calibrate and not can_scale:
            unused_keys.report_unused(settings, "calibrate", "the model ends in no dense layer")
        if not (settings.calibrate and can_scale):
            return job
        validation = data.validation or _never_drawn(settings, data, context, train)
        if not validation or validation.size < FEWEST:
            _LOG.info("The outputs will not be calibrated, since too few images are unseen.")
            return job

        split = calibration_split(validation)
        _LOG.info("The outputs will be calibrated on %d images of %s.", split.size, validation.name)

        def fit(seen: WholeSplitScorer) -> Scaling:
            doubt = 1 / (split.size + 2)  # Platt's smoothing keeps a perfect fit from being sure.
            return task.calibrated(seen.outputs, seen.labels, doubt)

        calibration = Calibration(
            self.feed(settings, split, weights, context), WholeSplitScorer, fit
        )
        task = dataclasses.replace(task, with_logits=True)
        return dataclasses.replace(job, task=task, calibration=calibration)

    def scoring(
        self,
        settings: Settings,
        data: start.Data,
        split: Split,
        weights: Weights,
        context: Context,
    ) -> tuple[Feed, Callable[[], Scorer]]:
        """Returns a split's evaluation crops, and what makes the scorer of its metrics."""
        problem = self._problem(settings, weights)
        feed = self.feed(settings, split, weights, context)
        return feed, lambda: with_metrics(problem.scorer(data.classes), settings.metrics)

    def evaluation(
        self, weights: Weights, dataset: Any, split: str, out: Path | None
    ) -> Evaluation:
        """Returns an evaluation that matches classes by name. `out` gets the predictions."""
        if problem_of(dataset) != weights.problem:
            raise UserError(
                f"The model is for {weights.problem}, and the data is {problem_of(dataset)}."
            )
        images, count = dataset.split(split), weights.module.num_classes
        outputs = match_classes(dataset.classes, weights.labels, count, ordered=dataset.ordered)
        task = PROBLEMS[weights.problem](weights.module, weights.preprocessing, outputs)
        names, loader = (
            weights.labels or [*map(str, range(count))],
            Loader(images, weights.preprocessing),
        )
        scorer = task.scorer(names)
        if not out:
            return Evaluation(task, loader, 64, scorer)
        return Evaluation(
            task, loader, 64, scorer, partial(scorer.write, loader.split, outputs, names, out)
        )

    def _with_probe(
        self, settings: Settings, data: start.Data, weights: Weights, context: Context
    ) -> Weights:
        is_linear = can_scale_head(weights.module, weights.preprocessing.size)
        if not is_linear or weights.labels != data.classes:
            reason = "the model does not end in a dense layer with the data's classes"
            unused_keys.report_unused(settings, "probe_images", reason)
            return weights
        images = data.train
        if settings.probe_images < images.size:
            images = images.subset("the head's start", _shots(settings, data, context))
        problem = self._problem(settings, weights).fitted(data.train, can_scale=True)
        if settings.class_balance == "logits":
            problem, _ = balanced(problem, data.train, "logits")
        features_of = context.features.under(weights, settings)
        return probe_head_init.with_probe(
            weights, images, features_of, problem, leaves_unsure=settings.method != "linear"
        )

    def _problem(self, settings: Settings, weights: Weights) -> Problem:
        model = weights.module, weights.preprocessing, range(weights.module.num_classes)
        return PROBLEMS[weights.problem](
            *model,
            settings.loss,
            settings.label_smoothing,
            settings.aug,
            with_logits=bool(settings.metrics),
        )


def _never_drawn(settings: Settings, data: start.Data, context: Context, feed: Any) -> Split | None:
    """Returns unseen images for a run that has set none aside, if it is shorter than an epoch."""
    steps = range(context.total_steps)
    if len(steps) * settings.batch >= data.train.size or data.owner is None:
        return None
    has_shots = settings.probe_images or problem_of(data.dataset) == "single_label"
    shots = _shots(settings, data, context) if has_shots else []
    drawn = [*shots, *feed.drawn(settings.batch, settings.seed, steps, settings.aug)]
    spare = never_drawn(data.train, drawn)
    seen = data.train.subset(data.train.name, sorted({*drawn}))
    return spare and data.owner.unseen_part(spare, seen, data.test)


def _shots(settings: Settings, data: start.Data, context: Context) -> list[int]:
    """Returns the indices of the training images on which the head is first fitted."""
    if settings.probe_images:
        return probe_head_init.choose_examples(data.train, settings.probe_images, settings.seed)
    shots, draws = settings.head_shots, context.total_steps * settings.batch
    if not shots:
        return []
    return ridge_head_init.choose_examples(
        data.train, len(data.classes), shots, draws, settings.seed
    )


def balanced(task: Problem, train: Split, how: str) -> tuple[Problem, np.ndarray | None]:
    """Applies `class_balance`. Returns the task, and any chances of drawing each image."""
    if how == "none":
        return task, None
    labels = np.array(train.labels())
    weights, chances = task.balancing(labels)
    if how == "logits":
        return dataclasses.replace(
            task, logit_offsets=tuple(task.log_priors(labels).tolist())
        ), None
    if how == "weights":
        return dataclasses.replace(task, class_weights=tuple(weights.tolist())), None
    return task, chances / chances.sum()
