"""The split that `eval` scores when none is named. It keeps clear of what the model trained on."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from vit_jax.checkpoints.saved import SavedRun, locate, workdir_of
from vit_jax.checkpoints.sources import place_of
from vit_jax.data import contents
from vit_jax.data.dense.source import DenseDataset, evaluation_split
from vit_jax.data.holdout import SHARES, set_aside
from vit_jax.data.source import COPY_PREFIX, Dataset, name_of_copies
from vit_jax.errors import UserError
from vit_jax.training import provenance
from vit_jax.training.workdir import stored_config

_LOG = logging.getLogger(__name__)

_MOST_SHARED = 0.05  # Sets that are made apart still have a few images in common.


def for_dense_model(source: str, data: str, dataset: DenseDataset) -> str:
    """One file of annotations is scored whole, unless the model was trained on it."""
    if spec := evaluation_split(dataset):
        return spec
    config, run = _records(source)
    spec = getattr(dataset, "only_file", None)
    is_in_place = config and config["dataset"] == str(Path(data).expanduser().resolve())
    if config and (is_in_place or (spec and _is_the_runs(dataset, run))):
        _LOG.info("The model was trained on this data, so the run's own pp.test is scored.")
        spec = config["pp"]["test"]
    if not spec:
        raise UserError("The data has no validation or test split; name one with --split.")
    split = dataset.split(spec)
    if split.fingerprint != run.get("test_fingerprint") and _shared(split, run) > _MOST_SHARED:
        raise UserError(
            f"{spec} of {data} has images that the model was trained on; to score them anyway, "
            f"pass --split='{spec}'."
        )
    return str(spec)


def for_classifier(source: str, data: str, dataset: Dataset) -> str:
    """Data with no splits is scored whole, unless the model was trained on it."""
    config, run = _records(source)
    if not getattr(dataset, "holds_out", False):
        return dataset.evaluation_split()
    if not run:
        return "all"
    # A run with no labels may have left some images out, and has a record of all the others.
    is_recorded = len(provenance.seen_by(source)) and run["test_split"] == "test"
    if _is_the_runs(dataset, run) or (
        is_recorded and dataset.split("test").fingerprint == run["test_fingerprint"]
    ):
        _LOG.info("The model was trained on this folder, so only its hold-out is scored.")
        return str(run["test_split"])
    shared = _shared(dataset.split("all"), run)
    is_in_place = config and config["dataset"] == str(Path(data).expanduser().resolve())
    if is_in_place or shared > _MOST_SHARED:
        raise UserError(
            f"{data} has changed since the model was trained on it, so its hold-out may now "
            "include training images; to score it anyway, pass --split=test or --split=all."
        )
    if shared:
        _LOG.warning("Some of the images in %s are ones that the model was trained on.", data)
    elif run["fingerprint"].startswith(COPY_PREFIX):
        _LOG.warning(
            "The model was trained on prepared shards. If they came from %s before it changed, "
            "this score includes training images.",
            data,
        )
    elif "marks" not in run:
        _LOG.warning(
            "The workdir has no record of its images' contents. If %s is its data, moved and "
            "changed, this score includes training images.",
            data,
        )
    return "all"


def _records(source: str) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """A workdir's config, and its trainer's record. Other sources have neither."""
    path = place_of(source)
    saved = SavedRun(*locate(path))
    return stored_config(workdir_of(path)), saved.run() if saved.steps() else {}


def _shared(split: Any, run: dict[str, Any]) -> float:
    return contents.share_among(split, run.get("marks", ()), run.get("train_size", 0))


def _is_the_runs(dataset: Any, run: dict[str, Any]) -> bool:
    """Whether its training split is the run's, or was copied into the run's shards."""
    name, less, _ = run.get("train_split", "").partition(", less its ")
    with contextlib.suppress(UserError):  # Other data may lack that split.
        train = dataset.split(name)
        parts = [set_aside(train, one_in)[0] for one_in in SHARES] if less else [train]
        # Unlabelled images may have come after them.
        if same := [x for x in parts if f"{run['fingerprint']}+".startswith(f"{x.fingerprint}+")]:
            marks = [mark for mark in run.get("marks", ()) if mark[0] < same[0].size]
            return not contents.has_changed(same[0], marks)
        copies = name_of_copies(dataset.classes, map(dataset.split, dataset.split_names))
        return bool(run["fingerprint"].startswith(copies))
    return False
