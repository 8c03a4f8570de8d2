"""Implements `folds`, which adds a cross-validated score to the results of a run.

The run's own model is trained and scored as usual. Then the same settings train once for each fold
of the training split, so that every training image is scored by a model that has not seen it.
"""

import dataclasses
import logging
import statistics
from pathlib import Path
from typing import Any

from vit_jax.config.settings import Settings
from vit_jax.metrics.intervals import INTERVALS, interval_of_mean
from vit_jax.splits.folds import cross_validation_splits
from vit_jax.training import run as one_run
from vit_jax.training import run_splits
from vit_jax.training.evaluation import format_metrics
from vit_jax.training.run_cache import RunCache
from vit_jax.transfer.sweep import finish_run

_LOG = logging.getLogger(__name__)

CROSS_VALIDATION = "cross_validation"  # The entry in results.json.


def train_with_folds(settings: Settings, folder: str | Path, cache: RunCache) -> dict[str, Any]:
    """Runs or resumes a run and its folds, and returns the contents of its results.json."""
    workdir = one_run.open_workdir(folder, settings, cache.own)
    data = one_run.named_data(settings, cache.own)
    owner = run_splits.make_owner([settings], data, cache, workdir, bool(workdir.saved.steps()))
    data = run_splits.separate_splits(data, owner)
    folds = cross_validation_splits(owner, data.train, settings.folds)
    results = one_run.train(settings, folder, cache=cache, data=data)

    if CROSS_VALIDATION not in results:
        plain = dataclasses.replace(
            settings, folds=0, calibrate=False, intervals=True, eval_every=0
        )
        workdir, each = one_run.open_workdir(folder, settings, cache.own), []
        with workdir.logging(), workdir.hold(max(workdir.saved.steps())):
            for number, (train, scored) in enumerate(folds, 1):
                _LOG.info("Fold %d of %d.", number, len(folds))
                part = data.replace(train=train, test=scored)
                if settings.keep_best:
                    part = run_splits.with_set_aside(plain, part)
                place = workdir.path / "folds" / str(number)
                each.append(finish_run(plain, part, place, cache, keeps_model=False))
            results[CROSS_VALIDATION] = _combined(each)
            workdir.finish(results)
    summary = format_metrics(results[CROSS_VALIDATION])
    _LOG.info("Cross-validation in %d folds gives %s.", len(folds), summary)
    return results


def _combined(folds: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the mean of each score that every fold has, with its interval."""
    names = [x for x in folds[0][INTERVALS] if all(x in fold[INTERVALS] for fold in folds)]
    scores = {name: [fold[name] for fold in folds] for name in names}
    return {
        **{count: sum(fold[count] for fold in folds) for count in ("examples", "skipped")},
        **{name: statistics.fmean(values) for name, values in scores.items()},
        INTERVALS: {
            name: interval_of_mean(values, [fold[INTERVALS][name] for fold in folds])
            for name, values in scores.items()
        },
    }
