"""The task of a detector, which predicts boxes and perhaps masks."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vit_jax.config.settings import Settings
from vit_jax.data.dense import masks, objects
from vit_jax.data.dense.examples import Examples
from vit_jax.data.dense.hold_out import WithHoldOut
from vit_jax.data.dense.source import Scenes
from vit_jax.devices import hosts
from vit_jax.errors import UserError
from vit_jax.metrics.average_precision import AveragePrecision, score_names
from vit_jax.metrics.scorer import Scorer
from vit_jax.tasks.dense.task import DenseTask
from vit_jax.tasks.start import Data
from vit_jax.weights.labels import match_classes
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)


class Detect(DenseTask):
    """Trains on whole images, and scores by COCO's AP."""

    target = "objects"
    config_keys = DenseTask.config_keys | {"image_folder", "pp.max_objects", "pp.keep_empty"}
    freezes_statistics = True

    def data(self, settings: Settings, given: Any = None) -> Data:
        """Opens the data. Training leaves out the images with no object, unless `pp.keep_empty`."""
        data = super().data(settings, given)
        train = objects.for_training(data.train, keep_empty=settings.pp.keep_empty)
        objects.slots_for(train, settings.pp.max_objects, "--config.pp.max_objects")
        is_divided = isinstance(data.dataset, WithHoldOut)
        dataset = data.dataset.training_on(train) if is_divided else data.dataset
        return Data.of(dataset, data.classes, train, data.test)

    def compared(self, data: Data) -> tuple[str, ...]:
        """Returns the names of the metrics that a sweep reports, if the model has them."""
        return score_names(with_masks=True)

    def has_classes(self, weights: Weights, data: Data) -> bool:
        """Returns whether the weights have the data's classes, with or without its placeholder."""
        return bool(weights.labels == data.train.known_as(weights.labels).classes)

    def examples(self, settings: Settings, split: Scenes, weights: Weights) -> Examples:
        """Returns what makes training examples, with room for the fullest image's objects."""
        module, limits = weights.module, weights.preprocessing.limits
        split = split.known_as(weights.labels)
        slots = objects.slots_for(
            split, module.most_objects, "--config.head.num_queries, in a fresh head"
        )
        if module.predicts_masks:
            masks.require_masks(split)
        return objects.Objects(limits, split.category_ids, slots, module.predicts_masks)

    def score_names(self, weights: Weights) -> tuple[str, ...]:
        """Returns the names of COCO's metrics."""
        return score_names(with_masks=weights.module.predicts_masks)

    def scorer(self, split: Scenes, weights: Weights, folder: Path | None) -> Callable[[], Scorer]:
        """Returns what makes an AP scorer, which matches classes to the model's by name."""
        module, split = weights.module, split.known_as(weights.labels)
        counts = [sum(not x["iscrowd"] for x in scene.objects) for scene in split.scenes]
        if not any(counts):
            raise UserError(f"The split {split.name} has no objects to score; choose another.")
        if max(counts) > (limit := min(module.max_detections, module.most_objects)):
            _LOG.warning(
                "%d image(s) of %s have more than %d objects, which is the most that the model "
                "returns. The AP counts the rest as missed; head.max_detections and DETR's "
                "head.num_queries set that limit.",
                *(sum(count > limit for count in counts), split.name, limit),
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
