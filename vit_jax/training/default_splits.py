"""The split that `eval` scores when none is named. It keeps clear of what the model trained on."""

import contextlib
import logging
from pathlib import Path

from vit_jax.checkpoints.saved import SavedRun, locate
from vit_jax.data.dense.source import DenseDataset, evaluation_split
from vit_jax.data.folders import FolderDataset
from vit_jax.data.source import COPY_PREFIX, Dataset, name_of_copies
from vit_jax.errors import UserError
from vit_jax.training.workdir import stored_config

_LOG = logging.getLogger(__name__)


def for_dense_model(source: str, data: str, dataset: DenseDataset) -> str:
    """One file of annotations is scored whole, unless the model was trained on it."""
    if spec := evaluation_split(dataset):
        return spec
    config = stored_config(locate(Path(source).expanduser())[0])
    if config and config["dataset"] == str(Path(data).expanduser().resolve()):
        _LOG.info("The model was trained on this data, so the run's own pp.test is scored.")
        return str(config["pp"]["test"])
    if spec := getattr(dataset, "only_file", None):
        return str(spec)
    raise UserError("The data has no validation or test split; name one with --split.")


def for_classifier(source: str, data: str, dataset: Dataset) -> str:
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
