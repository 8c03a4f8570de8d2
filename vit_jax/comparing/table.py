"""Sums up each setting's runs in a row: its keys, its scores, its difference and its cost."""

import dataclasses
import logging
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from vit_jax.comparing.paired import Difference, Scores, paired_difference
from vit_jax.comparing.runs import Run, by_setting, differing_keys, require_same_images, settings_of
from vit_jax.config.settings import MODEL_ALIASES
from vit_jax.errors import UserError
from vit_jax.metrics.intervals import INTERVALS, RESAMPLES
from vit_jax.models.backbone import is_dense
from vit_jax.models.cost import multiply_accumulates
from vit_jax.models.params.tree import abstract_params, param_shapes, parameter_count
from vit_jax.splits.scoring import SEEN_IN_TRAINING
from vit_jax.weights.description import module_from_json

_LOG = logging.getLogger(__name__)

_MAIN_SCORES = ("top1", "mean_ap", "r2", "miou", "mask_ap", "box_ap", "loss")
# The entries of results.json that are counts or notes.
_NOT_SCORES = ("train_", "best", "start_", "stopped_", "examples", "skipped", "collapse", INTERVALS)
_FIELD_OF = {key: field for field, key in MODEL_ALIASES.items()}
_MARKS = {SEEN_IN_TRAINING: "trained on scored images", "labels_from_teacher": "teacher's labels"}


@dataclasses.dataclass(frozen=True)
class Row:
    """One setting.

    Attributes:
      name: its first run's folder.
      keys: its values of the keys in which the settings differ.
      scores: each score's mean and sample deviation over the seeds. It is empty if any diverged,
        since the mean of the others would flatter the setting.
      difference: that of the main score from the first row's.
      costs: `parameters`, `multiply_accumulates` for an image, and `images_per_second` in training.
    """

    name: str
    keys: dict[str, Any]
    seeds: int
    scores: dict[str, tuple[float, float | None]]
    difference: Difference | None
    costs: dict[str, float | None]
    notes: list[str]


def compare(runs: Sequence[Run], score: str | None = None) -> tuple[str, list[Row]]:
    """Returns the main score's name, and a row for each setting."""
    require_same_images(runs)
    names = _shared_scores([run for run in runs if run.results])
    main = score or next((name for name in _MAIN_SCORES if name in names), None)
    if main is None or main not in names:
        raise UserError(f"--score must be one that all the runs have: {', '.join(names)}.")

    at = {run.folder: run for run in runs}
    groups = [[at[folder] for folder in group] for group in by_setting([*at])]
    settings = [*settings_of([group[0].folder for group in groups]).values()]
    differing = differing_keys(settings)
    first, rows = _scores_of(groups[0], main), list[Row]()
    for group, setting in zip(groups, settings, strict=True):
        own, diverged = _scores_of(group, main), sum(not run.results for run in group)
        notes = [f"{diverged} diverged"] * bool(diverged)
        notes += [note for key, note in _MARKS.items() if any(x.results.get(key) for x in group)]
        scores = {} if diverged else {x: _summary([y.results[x] for y in group]) for x in names}
        difference = paired_difference(first, own) if rows and first and own else None
        keys = {key: _value(key, setting, group[0]) for key in differing}
        name = "/".join(group[0].folder.parts[-2:])
        rows.append(Row(name, keys, len(group), scores, difference, _costs(group), notes))
    return main, rows


def _shared_scores(runs: Sequence[Run]) -> list[str]:
    names = [x for x in runs[0].results if not x.startswith(_NOT_SCORES) and x not in _MARKS]
    return [x for x in names if all(type(run.results.get(x)) in (int, float) for run in runs)]


def _value(key: str, setting: dict[str, Any], run: Run) -> Any:
    """Returns a key's value. For a field of the model that was left unset, it is the model's."""
    section, _, field = key.partition(".")
    if setting.get(key) is not None or section not in ("model", "head"):
        return setting.get(key)
    fields = run.record.get("model", {}).get("module", {})
    if section == "model" and "backbone" in fields:
        fields = fields["backbone"]["module"]
    return fields.get(_FIELD_OF.get(field, field))


def _scores_of(group: Sequence[Run], name: str) -> Scores | None:
    if not all(run.results for run in group):
        return None
    resampled = [run.resamples.get(name, ()) for run in group]
    is_whole = all(len(values) == RESAMPLES for values in resampled)
    by_seed = np.array([run.results[name] for run in group], float)
    return Scores(by_seed, np.array(resampled) if is_whole else None)


def _summary(values: list[float]) -> tuple[float, float | None]:
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


def _costs(group: Sequence[Run]) -> dict[str, float | None]:
    record = group[0].record
    speeds = [x for run in group if (x := run.results.get("train_images_per_second"))]
    parameters, multiplies = record.get("parameters"), None
    try:
        if "model" in record:
            module, (height, width) = (
                module_from_json(record["model"]),
                record["preprocessing"]["size"],
            )
            size = (height, height if is_dense(module) else width)
            parameters = parameters or parameter_count(param_shapes(module, size))
            multiplies = multiply_accumulates(module, abstract_params(module, size), size)
    except UserError as error:
        _LOG.info("The arithmetic of %s is not counted, because %s", group[0].folder, error)
    return {
        "parameters": parameters,
        "multiply_accumulates": multiplies,
        "images_per_second": statistics.fmean(speeds) if speeds else None,
    }
