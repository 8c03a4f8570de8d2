"""The data, the first weights and the job of a segmentation or detection run."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from vit_jax import models
from vit_jax.checkpoints.dense_start import with_dense_head, with_limits
from vit_jax.checkpoints.sources import read_weights
from vit_jax.checkpoints.weights import Weights, fresh_weights
from vit_jax.config.settings import Settings
from vit_jax.data.decode import UnreadableImageError
from vit_jax.data.dense.examples import Crops
from vit_jax.data.dense.label_maps import LabelMaps
from vit_jax.data.dense.loader import DenseLoader
from vit_jax.data.dense.source import DenseDataset, Scenes, evaluation_split
from vit_jax.errors import UserError
from vit_jax.tasks.dense import DensePrediction
from vit_jax.tasks.miou import Confusion
from vit_jax.tasks.task import Scorer
from vit_jax.training import start
from vit_jax.training.loop import Job

_LOG = logging.getLogger(__name__)

_CHECKED_FIRST = 8


class DenseRun:
    """Opens the data that the settings name. `run.make_job` takes the other steps in turn."""

    def __init__(self, settings: Settings) -> None:
        self._settings, head, pp = settings, settings.head, settings.pp
        self._fields: dict[str, Any] = head.overrides()
        dataset = LabelMaps(
            Path(settings.dataset or "").expanduser(), head.num_classes, head.ignore_label
        )
        self._fields["ignore_label"] = dataset.ignore_label
        if not (test := pp.test or evaluation_split(dataset)):
            raise UserError(
                "The data has no validation or test split; name slices, such as "
                "--config.pp.train=train[:90%] and --config.pp.test=train[90%:]."
            )
        self.train, self.test = (checked_split(dataset, spec) for spec in (pp.train, test))
        self.classes = self.train.classes
        self._fields["num_classes"] = len(self.classes)
        trained_on = {scene.name for scene in self.train.scenes}
        if shared := sum(scene.name in trained_on for scene in self.test.scenes):
            _LOG.warning("%d of the evaluation images are also training images.", shared)

    def first_weights(self) -> Weights:
        """Fresh, or from a classifier or a dense model."""
        settings, head = self._settings, self._settings.head.name or ""
        origin = start.Origin.of(settings, len(self.classes))
        if origin.seed is None:
            _LOG.info("Starting from %s.", origin.name)
            weights, fields = read_weights(origin.name, dict(origin.fields)), dict(self._fields)
            is_resnet = isinstance(
                getattr(weights.module, "backbone", weights.module), models.ResNet
            )
            if is_resnet and settings.model.frozen_statistics is None:
                fields["frozen_statistics"] = issubclass(models.HEADS[head], models.Detector)
            keep = weights.labels == self.classes and not settings.reset_head
            weights = with_dense_head(weights, head, fields, seed=settings.seed, keep_classes=keep)
        else:
            _LOG.info("Starting %s on %s from scratch.", head, origin.name)
            fields = settings.model.overrides() | self._fields
            weights = fresh_weights(origin.name, settings.seed, head=head, **fields)
        weights = with_limits(weights, settings.pp.crop, settings.pp.max_aspect)
        return dataclasses.replace(weights, labels=self.classes)

    def job(self, weights: Weights, total_steps: int, folder: Path | None) -> Job:
        """A detector's results are written into `folder` at each evaluation."""
        settings, limits = self._settings, weights.preprocessing.size
        examples = Crops(limits)
        train, test = (loader_for(x, weights, settings.workers) for x in (self.train, self.test))
        return Job(
            DensePrediction(weights.module, weights.preprocessing),
            dataclasses.replace(train, examples=examples),
            test,
            total_steps,
            scorer=scorer_for(self.test, weights, folder),
        )


def checked_split(dataset: DenseDataset, spec: str) -> Scenes:
    """A split, whose first few images are read so that a wrong setting shows at once."""
    split, failures = dataset.split(spec), []
    for scene in (first := split.scenes[:_CHECKED_FIRST]):
        if scene.read_labels:
            scene.read_labels()
        try:
            scene.pixels()
        except UnreadableImageError as error:
            failures.append(error)
    if len(failures) == len(first):
        raise UserError(f"None of the first {len(first)} images in {spec} is usable. {failures[0]}")
    return split


def loader_for(split: Scenes, weights: Weights, workers: int | None = None) -> DenseLoader:
    """This host's."""
    return DenseLoader(
        split,
        weights.preprocessing.size,
        stretch=not isinstance(weights.module, models.Detector),
        devices=jax.device_count(),
        host=jax.process_index(),
        hosts=jax.process_count(),
        workers=workers,
    )


def scorer_for(split: Scenes, weights: Weights, folder: Path | None) -> Callable[[], Scorer]:
    """Makes the scorer of each evaluation."""
    return functools.partial(Confusion, split)
