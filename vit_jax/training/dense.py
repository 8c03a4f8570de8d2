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
from vit_jax.checkpoints.labels import match_classes, require_same_order
from vit_jax.checkpoints.sources import read_weights
from vit_jax.checkpoints.weights import Weights, fresh_weights
from vit_jax.config.settings import Settings
from vit_jax.data.dense import masks, objects
from vit_jax.data.dense.datasets import checked_split, open_objects
from vit_jax.data.dense.examples import Crops, Examples
from vit_jax.data.dense.label_maps import LabelMaps
from vit_jax.data.dense.loader import DenseLoader
from vit_jax.data.dense.source import DenseDataset, Scenes, evaluation_split
from vit_jax.errors import UserError
from vit_jax.tasks.average_precision import MOST_SCORED, AveragePrecision
from vit_jax.tasks.dense import DensePrediction
from vit_jax.tasks.miou import Confusion
from vit_jax.tasks.task import Scorer
from vit_jax.training import hosts, start
from vit_jax.training.loop import Job

_LOG = logging.getLogger(__name__)


class DenseRun:
    """Opens the data that the settings name. `run.make_job` takes the other steps in turn."""

    def __init__(self, settings: Settings) -> None:
        head, pp, name = settings.head, settings.pp, settings.dataset or ""
        self._settings, self._head = settings, head.name or ""
        self._detects = issubclass(models.HEADS[self._head], models.Detector)
        self._fields: dict[str, Any] = head.overrides()
        dataset: DenseDataset
        if self._detects:
            places = (settings.image_folder, settings.tfds_data_dir, settings.tfds_manual_dir)
            dataset = open_objects(name, *places)
        else:
            dataset = LabelMaps(Path(name).expanduser(), head.num_classes, head.ignore_label)
            self._fields["ignore_label"] = dataset.ignore_label
        if not (test := pp.test or evaluation_split(dataset)):
            raise UserError(
                "The data has no validation or test split; set --config.pp.test, or name slices "
                "such as pp.train=train[:90%] and pp.test=train[90%:]."
            )
        self.train, self.test = (checked_split(dataset, spec) for spec in (pp.train, test))
        self.classes = self.train.classes
        self._fields["num_classes"] = len(self.classes)
        if self._detects:
            self.train = objects.for_training(self.train, keep_empty=pp.keep_empty)
            self._slots = objects.slots_for(self.train, pp.max_objects, "--config.pp.max_objects")
        trained_on = {scene.name for scene in self.train.scenes}
        if shared := sum(scene.name in trained_on for scene in self.test.scenes):
            _LOG.warning("%d of the evaluation images are also training images.", shared)

    def first_weights(self) -> Weights:
        """Fresh, or from a classifier or a dense model."""
        settings, head, fields = self._settings, self._head, dict(self._fields)
        origin = start.Origin.of(settings, len(self.classes))
        if origin.seed is None:
            _LOG.info("Starting from %s.", origin.name)
            weights = read_weights(origin.name, dict(origin.fields))
            body = getattr(weights.module, "backbone", weights.module)
            if isinstance(body, models.ResNet) and settings.model.frozen_statistics is None:
                fields["frozen_statistics"] = self._detects  # As in mmdetection and mmsegmentation.
            keep = weights.labels == self.classes and not settings.reset_head
            weights = with_dense_head(weights, head, fields, seed=settings.seed, keep_classes=keep)
        else:
            _LOG.info("Starting %s on %s from scratch.", head, origin.name)
            fields |= settings.model.overrides()
            weights = fresh_weights(origin.name, settings.seed, head=head, **fields)
        weights = with_limits(weights, settings.pp.crop, settings.pp.max_aspect)
        return dataclasses.replace(weights, labels=self.classes)

    def job(self, weights: Weights, total_steps: int, folder: Path | None) -> Job:
        """A detector's results are written into `folder` at each evaluation."""
        settings, workers = self._settings, self._settings.workers
        feed = loader_for(self.train, weights, workers, self._examples(weights))
        is_whole_epoch = total_steps * settings.batch >= self.train.size
        if is_whole_epoch and (unseen := feed.never_reached(settings.pp, total_steps)):
            _LOG.warning(
                "The run ends before the turn of %d image(s) with a rare shape; a lower "
                "pp.max_aspect puts them on a common canvas.",
                unseen,
            )
        return Job(
            DensePrediction(weights.module, weights.preprocessing),
            feed,
            loader_for(self.test, weights, workers),
            total_steps,
            scorer=scorer_for(self.test, weights, folder),
        )

    def _examples(self, weights: Weights) -> Examples:
        module, limits = weights.module, weights.preprocessing.size
        if not self._detects:
            return Crops(limits)
        if self._slots > module.most_objects:
            objects.slots_for(self.train, module.most_objects, "--config.head.num_queries")
        if module.predicts_masks:
            masks.require_masks(self.train)
        return objects.Objects(limits, self.train.category_ids, self._slots, module.predicts_masks)


def loader_for(
    split: Scenes, weights: Weights, workers: int | None = None, examples: Examples | None = None
) -> DenseLoader:
    """This host's."""
    return DenseLoader(
        split,
        weights.preprocessing.size,
        stretch=not isinstance(weights.module, models.Detector),
        examples=examples,
        devices=jax.device_count(),
        host=jax.process_index(),
        hosts=jax.process_count(),
        workers=workers,
    )


def scorer_for(split: Scenes, weights: Weights, folder: Path | None) -> Callable[[], Scorer]:
    """Makes the scorer of each evaluation. Objects' classes are matched to the model's by name."""
    module = weights.module
    if not isinstance(module, models.Detector):
        require_same_order(split.classes, weights.labels)
        return functools.partial(Confusion, split)
    counts = [sum(not x["iscrowd"] for x in scene.objects) for scene in split.scenes]
    if not any(counts):
        raise UserError(f"The split {split.name} has no objects to score; choose another.")
    if max(counts) > (limit := min(module.max_detections, module.most_objects, MOST_SCORED)):
        _LOG.warning(
            "%d image(s) of %s have more than %d objects, which lowers the AP: the model returns "
            "up to %d, and COCO's score reads %d of each class.",
            *(sum(count > limit for count in counts), split.name, limit),
            *(min(module.max_detections, module.most_objects), MOST_SCORED),
        )
    if module.predicts_masks:
        masks.require_masks(split)
    outputs = match_classes(split.classes, weights.labels, module.num_classes, ordered=True)
    ids = dict(zip(outputs, split.category_ids, strict=True))
    if len(ids) < len(outputs):
        raise UserError(f"Two categories of {split.name} are the same class of the model.")
    return functools.partial(
        AveragePrecision,
        split,
        [ids.get(output) for output in range(module.num_classes)],
        with_masks=module.predicts_masks,
        folder=folder if hosts.is_first() else None,
    )
