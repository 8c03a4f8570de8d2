"""Evaluating a saved or published classifier, apart from any run."""

import contextlib
import logging
import math
from pathlib import Path

from vit_jax.checkpoints.labels import match_classes
from vit_jax.checkpoints.saved import SavedRun, locate
from vit_jax.checkpoints.sources import read_weights
from vit_jax.data.datasets import open_dataset
from vit_jax.data.folders import FolderDataset
from vit_jax.data.loader import Loader
from vit_jax.data.source import COPY_PREFIX, Dataset, name_of_copies
from vit_jax.errors import UserError
from vit_jax.model import in_precision, summary
from vit_jax.tasks.classification import Classification
from vit_jax.training import parallel
from vit_jax.training.evaluation import Evaluator
from vit_jax.training.workdir import stored_config

_LOG = logging.getLogger(__name__)


def score(
    source: str,
    data: str,
    *,
    split: str | None,
    batch: int,
    precision: str,
    skip_unreadable: bool,
    tfds_data_dir: str | None,
    tfds_manual_dir: str | None,
) -> dict[str, float]:
    """Returns the metrics of the weights at `source`, on a split of the set called `data`."""
    dataset = open_dataset(data, tfds_data_dir, tfds_manual_dir)
    images = dataset.split(split or _default_split(source, data, dataset))
    weights = in_precision(read_weights(source, {}), precision)
    weights.require_trained_head()
    module = weights.module
    outputs = match_classes(
        dataset.classes, weights.labels, module.num_classes, ordered=dataset.ordered
    )
    _LOG.info("%s", summary(module, train=False, params=weights.params))
    _LOG.info("Data: %s, with %d images in %s.", data, images.size, images.name)

    task = Classification(module, weights.preprocessing, outputs)
    loader = Loader(images, weights.preprocessing)
    evaluate = Evaluator(task, loader, batch, skip_unreadable=skip_unreadable, precision=precision)
    metrics = evaluate(parallel.replicate(weights.params))
    if not math.isfinite(metrics["loss"]):
        raise UserError(f"The outputs of {source} are not finite, so it has no score.")
    return metrics


def _default_split(source: str, data: str, dataset: Dataset) -> str:
    """A folder with no splits is scored whole, unless the model was trained on it."""
    if not (isinstance(dataset, FolderDataset) and dataset.holds_out):
        return dataset.evaluation_split()
    workdir, step = locate(Path(source).expanduser())
    config, saved = stored_config(workdir), SavedRun(workdir, step)
    if not (config and saved.steps()):
        return "all"
    run = saved.run()
    with contextlib.suppress(UserError):  # Another folder may lack the run's training split.
        same = dataset.split(run["train_split"]).fingerprint == run["fingerprint"]
        copies = name_of_copies(dataset.classes, map(dataset.split, dataset.split_names))
        if same or run["fingerprint"].startswith(copies):
            _LOG.info("The model was trained on this folder, so only its hold-out is scored.")
            return str(run["test_split"])
    if config["dataset"] == str(Path(data).expanduser().resolve()):
        raise UserError(
            f"{data} has changed since the model was trained on it, so its hold-out may now "
            "include training images; to score it anyway, pass --split=test or --split=all."
        )
    if run["fingerprint"].startswith(COPY_PREFIX):
        _LOG.warning(
            "The model was trained on prepared shards. If they came from %s before it changed, "
            "this score includes training images.",
            data,
        )
    return "all"
