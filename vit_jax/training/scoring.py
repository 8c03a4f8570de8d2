"""Scores a saved or published model on a data set, as `vit-jax eval` does."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vit_jax.checkpoints.saved import workdir_of
from vit_jax.data.source import Address, problem_of
from vit_jax.devices.sharding import LAYOUTS
from vit_jax.errors import NOT_IMPORTED, UserError
from vit_jax.identity import text_of
from vit_jax.io.outputs import writing_folder
from vit_jax.io.storage import as_path, locate
from vit_jax.metrics.custom import with_metrics
from vit_jax.metrics.intervals import INTERVALS, intervals_of, resampled_scores
from vit_jax.model import in_precision
from vit_jax.models.backbone import predicts
from vit_jax.models.summary import summary
from vit_jax.recipes.stored import stored_config
from vit_jax.splits.scoring import Scored, WithSplit, choose_scored
from vit_jax.tasks.base import Evaluation, Task
from vit_jax.tasks.mae import ReconstructionScorer
from vit_jax.tasks.start import TABLE_KEYS, require_data_keys_used
from vit_jax.tasks.table import TASKS, USUAL
from vit_jax.training.evaluation import Evaluator, write_classes
from vit_jax.weights import zero_shot
from vit_jax.weights.adapt import with_merging
from vit_jax.weights.sources import locate_source
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

# The files that `--out` gets from a segmenter and from a detector.
_DENSE_FILES = {
    "pixels": ("confusion.csv", "confusion.png"),
    "objects": ("coco_boxes.json", "coco_masks.json"),
}


def score(
    source: str,
    data: Address,
    *,
    split: str | None,
    batch: int | None,
    precision: str,
    skip_unreadable: bool,
    out: str | None,
    overwrite: bool,
    merge_tokens: int | None,
    metrics: str | None,
    intervals: bool = False,
    classes: Sequence[str] | None = None,
    prompt: str | None = None,
) -> dict[str, Any]:
    """Returns the metrics of the weights at `source`. The keywords are `vit-jax eval`'s flags."""
    own_task = _find_registered_task(source)
    weights = in_precision((own_task or USUAL["classes"]).weights_to_score(source), precision)
    weights = with_merging(weights, merge_tokens)
    target = predicts(weights.module)
    _refuse_unused_flags(data, source, target)
    task = own_task or USUAL[target]
    if weights.text or classes is not None or prompt is not None:
        weights, dataset = _with_text_head(weights, task, data, classes, prompt)
    else:
        dataset = open_data(source, weights, task, data)

    with contextlib.ExitStack() as stack:
        folder = None
        if out:
            places = [as_path(name) for name in (data.name, data.image_folder) if name]
            inputs = [place for place in places if place.is_dir()]
            output = stack.enter_context(
                writing_folder(locate(out), "eval", overwrite=overwrite, inputs=inputs)
            )
            folder = output.scratch
        scored = choose_scored(dataset, split, weights.seen, is_dense=target != "classes")
        job = build_evaluation(weights, task, dataset, scored, folder)
        if metrics:
            job = _add_metrics(job, metrics)
        if out:
            output.claim(_list_output_files(job, target))
        size = weights.preprocessing.size
        _LOG.info("%s", summary(weights.module, train=False, params=weights.params, size=size))
        images = job.feed.split
        _LOG.info("Data: %s, with %d images in %s.", data.name, images.size, images.name)

        # A model that was trained in shards may not fit on one device.
        layout = LAYOUTS[_read_run_config(source).get("sharding", "pmap")]
        evaluate = Evaluator(
            job.task,
            job.feed,
            batch or job.batch,
            skip_unreadable=skip_unreadable,
            precision=precision,
            layout=layout,
            scorer=lambda: job.scorer,
        )
        results: dict[str, Any] = evaluate(layout.place(weights.params))
        if not all(map(math.isfinite, results.values())):
            raise UserError(f"The outputs of {source} are not finite, so it has no score.")
        if intervals or _read_run_config(source).get("intervals"):
            results[INTERVALS] = intervals_of(resampled_scores(job.scorer), results)
        job.write()
        write_classes(getattr(job.scorer, "table", []), folder)
    return results | scored.marks()


def open_data(source: str, weights: Weights, task: Task, data: Address) -> Any:
    """Opens a data set as the run at `source` read it, except where `data` says otherwise."""
    target, config, problem = predicts(weights.module), _read_run_config(source), weights.problem
    address = data._replace(problem=problem, model_classes=weights.labels)
    if task is not USUAL[target] and problem == "single_label":
        # A user's task may have outputs of another kind than the data's labels.
        address = address._replace(problem=config.get("problem"))
    dataset = task.open_for(weights, _inherit_data_keys(address, config))
    if target == "classes":
        require_data_keys_used(address, dataset)
    return dataset


def _with_text_head(
    weights: Weights, task: Task, data: Address, classes: Sequence[str] | None, prompt: str | None
) -> tuple[Weights, Any]:
    """Returns a zero-shot classifier of `classes`, or else of the data's own, and the data set."""
    zero_shot.require_text(weights.text)
    dataset = task.open_for(weights, data._replace(model_classes=tuple(classes or ()) or None))
    require_data_keys_used(data, dataset)
    if classes is None:
        return zero_shot.for_data(weights, dataset.classes, problem_of(dataset), prompt), dataset
    weights = zero_shot.with_text_head(weights, classes, prompt)
    return zero_shot.for_problem(weights, problem_of(dataset)), dataset


def build_evaluation(
    weights: Weights, task: Task, dataset: Any, scored: Scored, folder: Any = None
) -> Evaluation:
    """Returns the task's evaluation of some weights on the images that `choose_scored` chose."""
    return task.evaluation(weights, WithSplit(dataset, scored.split), scored.split.name, folder)


def _inherit_data_keys(data: Address, config: dict[str, Any]) -> Address:
    """Fills in the fields of `data` that are unset, from the config of the model's run."""
    run_data, path = Path(config.get("dataset") or ""), data.path.resolve()
    for key in TABLE_KEYS:
        # A table that has moved keeps its columns, but perhaps not its folder of images.
        applies = run_data.name == path.name if key.endswith("_column") else run_data == path
        if applies and config.get(key) and not getattr(data, key):
            data = data._replace(**{key: config[key]})
    if config.get("class_table") and not data.class_table:
        table = Path(config["class_table"])
        if table.is_relative_to(run_data) and (path / table.relative_to(run_data)).is_file():
            table = path / table.relative_to(run_data)  # It was moved or copied with the data.
        if not table.is_file():
            raise UserError(f"The run's class_table, {table}, is gone. Name it with --class_table.")
        _LOG.info("Reading the label maps with the run's class_table, %s.", table)
        data = data._replace(class_table=str(table))
    return data


def _refuse_unused_flags(data: Address, source: str, target: str) -> None:
    """Raises an error for a flag about the data that this kind of model would not read."""
    if data.image_folder and target == "pixels":
        raise UserError(f"--image_folder is for detectors and tables, and {source} segments.")
    if data.ignore_label is not None and target != "pixels":
        raise UserError(f"--ignore_label is for segmentation, and {source} does not segment.")
    needs = {key: "classes" for key in TABLE_KEYS if key.endswith("_column")}
    for key, needed in (needs | {"class_table": "pixels"}).items():
        if getattr(data, key) and target != needed:
            raise UserError(f"--{key} has no effect, since {source} predicts {target}. Omit it.")


def _add_metrics(job: Evaluation, names: str) -> Evaluation:
    task: Any = job.task
    if not hasattr(task, "with_logits"):
        raise UserError("--metrics only applies to classifiers; leave it out.")
    task = dataclasses.replace(task, with_logits=True)
    return job._replace(task=task, scorer=with_metrics(job.scorer, names))


def _list_output_files(job: Evaluation, target: str) -> Sequence[str]:
    """Returns the names of the files that may be written. Any others are checked afterwards."""
    if isinstance(job.scorer, ReconstructionScorer):
        return ("reconstructions.png",)
    return getattr(job.scorer, "files", _DENSE_FILES.get(target, ()))


def _read_run_config(source: str) -> dict[str, Any]:
    """Returns the config of the run at `source`, which is empty unless that is a workdir."""
    return stored_config(workdir_of(locate_source(source))) or {}


def _find_registered_task(source: str) -> Task | None:
    """Returns the registered task that a workdir was trained for, if there is one."""
    if trained_for := _read_run_config(source).get("definitions", {}).get("task"):
        for task in TASKS.values():
            if text_of(task) == trained_for:
                return task
        _LOG.warning(
            "The model was trained for %s, which is not registered, so these are the usual "
            "scores. %s",
            *(trained_for, NOT_IMPORTED),
        )
    return None
