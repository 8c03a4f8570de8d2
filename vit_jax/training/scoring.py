"""Evaluating a saved or published model, apart from any run."""

import logging
import math
from pathlib import Path

import jax
import numpy as np

from vit_jax import models
from vit_jax.checkpoints.labels import match_classes
from vit_jax.checkpoints.sources import read_weights
from vit_jax.data.datasets import open_dataset
from vit_jax.data.dense.datasets import checked_split, open_objects
from vit_jax.data.dense.label_maps import LabelMaps
from vit_jax.data.dense.source import DenseDataset
from vit_jax.data.loader import Feed, Loader
from vit_jax.errors import UserError
from vit_jax.model import in_precision, summary
from vit_jax.tasks.classification import Classification
from vit_jax.tasks.dense import DensePrediction
from vit_jax.tasks.miou import Confusion
from vit_jax.tasks.task import Scorer, Task
from vit_jax.training import default_splits, dense, parallel
from vit_jax.training.evaluation import Evaluator, Means
from vit_jax.training.review import Review, Reviewed
from vit_jax.visualize.mistakes import write_confusion

_LOG = logging.getLogger(__name__)


def score(
    source: str,
    data: str,
    *,
    split: str | None,
    batch: int | None,
    precision: str,
    skip_unreadable: bool,
    tfds_data_dir: str | None,
    tfds_manual_dir: str | None,
    image_folder: str | None = None,
    ignore_label: int | None = None,
    out: str | None = None,
) -> dict[str, float]:
    """Returns the metrics of the weights at `source`, on a split of the set called `data`.

    `out` gets a detector's results, a confusion matrix, and a classifier's worst mistakes.
    `ignore_label` takes the place of a segmenter's.
    """
    weights = in_precision(read_weights(source, {}), precision)
    weights.require_trained_head()
    module, tfds_folders = weights.module, (tfds_data_dir, tfds_manual_dir)
    if image_folder and not isinstance(module, models.Detector):
        raise UserError(f"--image_folder is for detectors, and {source} is not one.")
    if ignore_label is not None and not isinstance(module, models.SemanticFPN):
        raise UserError(f"--ignore_label is for segmentation, and {source} does not segment.")

    task: Task
    loader: Feed
    scorer: Scorer
    folder = Path(out).expanduser() if out else None
    if isinstance(module, models.DenseModel):
        if isinstance(module, models.SemanticFPN):
            ignored = module.ignore_label if ignore_label is None else ignore_label
            annotated: DenseDataset = LabelMaps(
                Path(data).expanduser(), module.num_classes, ignored
            )
        else:
            annotated = open_objects(data, image_folder, *tfds_folders)
        scenes = checked_split(
            annotated, split or default_splits.for_dense_model(source, data, annotated)
        )
        task = DensePrediction(module, weights.preprocessing)
        loader = dense.loader_for(scenes, weights)
        scorer = dense.scorer_for(scenes, weights, folder)()
        batch = batch or jax.device_count()
    else:
        dataset = open_dataset(data, *tfds_folders)
        images = dataset.split(split or default_splits.for_classifier(source, data, dataset))
        outputs = match_classes(
            dataset.classes, weights.labels, module.num_classes, ordered=dataset.ordered
        )
        task = (Reviewed if folder else Classification)(module, weights.preprocessing, outputs)
        scorer = Review() if folder else Means()
        loader = Loader(images, weights.preprocessing)
    _LOG.info("%s", summary(module, train=False, params=weights.params))
    _LOG.info("Data: %s, with %d images in %s.", data, loader.split.size, loader.split.name)

    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    evaluate = Evaluator(
        task,
        loader,
        batch or 64,
        skip_unreadable=skip_unreadable,
        precision=precision,
        scorer=lambda: scorer,
    )
    metrics = evaluate(parallel.replicate(weights.params))
    if not all(map(math.isfinite, metrics.values())):
        raise UserError(f"The outputs of {source} are not finite, so it has no score.")
    names = weights.labels or [*map(str, range(module.num_classes))]
    if folder and isinstance(scorer, Review):
        scorer.write(images, outputs, names, folder)
    elif folder and isinstance(scorer, Confusion):
        write_confusion(np.array(scorer.totals()), scenes.classes, folder)
    return metrics
