"""The task of semantic segmentation, which predicts a class for each pixel."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.config.settings import Settings
from vit_jax.data.dense.examples import Crops, Examples, WholeImages
from vit_jax.data.dense.source import Scenes
from vit_jax.data.source import Address
from vit_jax.metrics.miou import MeanIouScorer
from vit_jax.metrics.scorer import Scorer
from vit_jax.tasks.base import Evaluation
from vit_jax.tasks.dense.task import DenseTask
from vit_jax.tasks.start import Data
from vit_jax.visualize.mistakes import write_confusion
from vit_jax.weights.labels import require_same_order
from vit_jax.weights.weights import Weights


class Segment(DenseTask):
    """Trains on random crops of label maps, and scores by mean IoU."""

    target = "pixels"
    config_keys = DenseTask.config_keys | {
        *("head.num_classes", "head.ignore_label", "class_table", "pp.crop_width")
    }

    def compared(self, data: Data) -> tuple[str, ...]:
        """Returns the names of the metrics that a sweep reports."""
        return ("miou", "pixel_accuracy")

    def fields(self, split: Scenes) -> dict[str, Any]:
        """Returns the data's ignored label, which is saved with the weights."""
        return {"ignore_label": split.ignore_label}

    def examples(self, settings: Settings, split: Scenes, weights: Weights) -> Examples:
        """Returns what makes random crops, or whole images if their maps are to be cached."""
        if settings.method == "linear" and settings.pp.has_few_views:
            return WholeImages(weights.preprocessing)
        return Crops(weights.preprocessing.limits)

    def score_names(self, weights: Weights) -> tuple[str, ...]:
        """Returns the names of the two overall metrics, and of each class's IoU."""
        return ("miou", "pixel_accuracy", *(f"iou/{name}" for name in weights.labels or ()))

    def scorer(self, split: Scenes, weights: Weights, folder: Path | None) -> Callable[[], Scorer]:
        """Returns what makes an IoU scorer. The classes must be in the model's order."""
        require_same_order(split.classes, weights.labels)
        return functools.partial(MeanIouScorer, split)

    def open_for(self, weights: Weights, address: Address) -> Any:
        """Opens label maps with the model's classes and, by default, its ignored label."""
        module, ignored = weights.module, address.ignore_label
        ignored = module.ignore_label if ignored is None else ignored
        address = address._replace(num_classes=module.num_classes, ignore_label=ignored)
        numbers = tuple(map(str, range(module.num_classes)))
        return super().open_for(weights, address._replace(model_classes=weights.labels or numbers))

    def evaluation(
        self, weights: Weights, dataset: Any, split: str, out: Path | None
    ) -> Evaluation:
        """Returns an evaluation that writes the confusion matrix into `out`."""
        evaluation = super().evaluation(weights, dataset, split, out)
        scenes: Any = evaluation.feed.split

        def write() -> None:
            if out:
                write_confusion(np.array(evaluation.scorer.totals()), scenes.classes, out)

        return evaluation._replace(write=write)
