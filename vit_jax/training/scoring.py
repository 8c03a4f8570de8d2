"""Evaluating a saved or published model, apart from any run."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vit_jax.checkpoints.saved import workdir_of
from vit_jax.data.source import Address
from vit_jax.devices.sharding import LAYOUTS
from vit_jax.errors import NOT_IMPORTED, UserError
from vit_jax.identity import text_of
from vit_jax.io.outputs import writing_folder
from vit_jax.io.storage import as_path, locate
from vit_jax.metrics.custom import with_metrics
from vit_jax.model import in_precision
from vit_jax.models.backbone import predicts
from vit_jax.models.summary import summary
from vit_jax.recipes.stored import stored_config
from vit_jax.splits.scoring import Scored, WithSplit, choose_scored
from vit_jax.tasks.base import Evaluation, Task
from vit_jax.tasks.mae import Sketches
from vit_jax.tasks.start import TABLE_KEYS, require_heeded
from vit_jax.tasks.table import TASKS, USUAL
from vit_jax.training.evaluation import Evaluator, write_classes
from vit_jax.weights.adapt import with_merging
from vit_jax.weights.sources import place_of
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

_DENSE_FILES = {
    "pixels": ("confusion.csv", "confusion.png"),
    "objects": ("coco_boxes.json", "coco_masks.json"),
}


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
    overwrite: bool = False,
    keys: Mapping[str, str | None] | None = None,
    merge_tokens: int | None = None,
    metrics: str | None = None,
) -> dict[str, float]:
    """Returns the metrics of the weights at `source`, on a split of the set called `data`.

    `out` gets a detector's results, a confusion matrix, and a classifier's worst mistakes. Only
    with `overwrite` do they replace files that an earlier `eval` did not write.
    `ignore_label` takes the place of a segmenter's. `keys` are other fields of an `Address`.
    `metrics` names registered metrics to add.
    """
    own_task = _task_of(source)
    weights = in_precision((own_task or USUAL["classes"]).weights_to_score(source), precision)
    weights = with_merging(weights, merge_tokens)
    target = predicts(weights.module)
    if image_folder and target == "pixels":
        raise UserError(f"--image_folder is for detectors and tables, and {source} segments.")
    keys = {name: value for name, value in (keys or {}).items() if value}
    if idle := [x for x in keys if target != ("pixels" if x == "class_table" else "classes")]:
        raise UserError(f"Nothing would read --{idle[0]}, since {source} predicts {target}.")
    if ignore_label is not None and target != "pixels":
        raise UserError(f"--ignore_label is for segmentation, and {source} does not segment.")
    task = own_task or USUAL[target]
    address = Address(data, tfds_data_dir, tfds_manual_dir, image_folder, None, ignore_label)
    dataset = open_data(source, weights, task, address, keys)
    with contextlib.ExitStack() as stack:
        folder = None
        if out:
            inputs = [path for x in (data, image_folder) if x and (path := as_path(x)).is_dir()]
            output = stack.enter_context(
                writing_folder(locate(out), "eval", overwrite=overwrite, inputs=inputs)
            )
            folder = output.scratch
        scored = choose_scored(dataset, split, weights.seen, is_dense=target != "classes")
        job = evaluation_of(weights, task, dataset, scored, folder)
        if metrics:
            job = _with_metrics(job, metrics)
        if out:
            output.claim(_files_of(job, target))
        _LOG.info("%s", summary(weights.module, train=False, params=weights.params))
        _LOG.info("Data: %s, with %d images in %s.", data, job.feed.split.size, job.feed.split.name)
        results = _metrics(source, weights, job, batch, precision, skip_unreadable)
        job.write()
        write_classes(getattr(job.scorer, "table", []), folder)
    return results | scored.marks()


def _with_metrics(job: Evaluation, names: str) -> Evaluation:
    task: Any = job.task
    if not hasattr(task, "with_logits"):
        raise UserError("--metrics only applies to classifiers; leave it out.")
    task = dataclasses.replace(task, with_logits=True)
    return job._replace(task=task, scorer=with_metrics(job.scorer, names))


def _files_of(job: Evaluation, target: str) -> Sequence[str]:
    """Returns the names of the files that may be written. Any others are checked afterwards."""
    if isinstance(job.scorer, Sketches):
        return ("reconstructions.png",)
    return getattr(job.scorer, "files", _DENSE_FILES.get(target, ()))


def _metrics(
    source: str,
    weights: Weights,
    job: Evaluation,
    batch: int | None,
    precision: str,
    skip_unreadable: bool,
) -> dict[str, float]:
    layout = LAYOUTS[_config_of(source).get("sharding", "pmap")]  # The model may need it, to fit.
    evaluate = Evaluator(
        job.task,
        job.feed,
        batch or job.batch,
        skip_unreadable=skip_unreadable,
        precision=precision,
        layout=layout,
        scorer=lambda: job.scorer,
    )
    metrics = evaluate(layout.place(weights.params))
    if not all(map(math.isfinite, metrics.values())):
        raise UserError(f"The outputs of {source} are not finite, so it has no score.")
    return metrics


def open_data(
    source: str, weights: Weights, task: Task, address: Address, keys: Mapping[str, str | None]
) -> Any:
    """The set at an address, read as the run of `source` read it, unless `keys` say otherwise."""
    target = predicts(weights.module)
    said: dict[str, Any] = {"problem": weights.problem, "model_classes": weights.labels, **keys}
    if task is not USUAL[target] and weights.problem == "single_label":
        said["problem"] = _config_of(source).get("problem")  # Its outputs may not be the data's.
    said |= {"image_folder": address.image_folder} if address.image_folder else {}
    dataset = task.open_for(
        weights, address._replace(**_as_in_training(source, address.name) | said)
    )
    if target == "classes":
        require_heeded(address._replace(**said), dataset)
    return dataset


def evaluation_of(
    weights: Weights, task: Task, dataset: Any, scored: Scored, folder: Any = None
) -> Evaluation:
    """Returns the task's evaluation of some weights on the images that `choose_scored` chose."""
    return task.evaluation(weights, WithSplit(dataset, scored.split), scored.split.name, folder)


def _config_of(source: str) -> dict[str, Any]:
    return stored_config(workdir_of(place_of(source))) or {}


def _as_in_training(source: str, data: str) -> dict[str, Any]:
    """The keys that said how to read the data, if it has the name of the run's own."""
    config = _config_of(source)
    before, now = Path(config.get("dataset") or ""), Path(data).expanduser().resolve()
    keys = [x for x in (*TABLE_KEYS, "class_table") if before == now or x.endswith("_column")]
    return {key: config[key] for key in keys if before.name == now.name and config.get(key)}


def _task_of(source: str) -> Task | None:
    """The one that a workdir was trained for, if it has a name."""
    if trained_for := _config_of(source).get("definitions", {}).get("task"):
        if found := [task for task in TASKS.values() if text_of(task) == trained_for]:
            return found[0]
        _LOG.warning(
            "The model was trained for %s, which is not registered, so these are the usual "
            "scores. %s",
            *(trained_for, NOT_IMPORTED),
        )
    return None
