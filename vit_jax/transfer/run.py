"""Starts whatever the settings ask for: one run, folds, a sweep, an ablation, or VTAB."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vit_jax.checkpoints.saved import SavedRun
from vit_jax.config.settings import Settings
from vit_jax.config.sweep import ablation as ablation_points
from vit_jax.config.sweep import describe_point
from vit_jax.devices import hosts
from vit_jax.devices.target import Target
from vit_jax.errors import UserError
from vit_jax.io.console import columns
from vit_jax.io.heartbeat import breaking_silences
from vit_jax.io.storage import Location
from vit_jax.names import quoted
from vit_jax.ops.attention import fused_attention
from vit_jax.splits.scoring import SEEN_IN_TRAINING
from vit_jax.tasks import start
from vit_jax.tasks.keys import require_keys_read
from vit_jax.training import dry_run as one_plan
from vit_jax.training import run as one_run
from vit_jax.training import run_splits
from vit_jax.training.dry_run import Report
from vit_jax.training.evaluation import format_score
from vit_jax.training.run_cache import NO_OBJECTS, RunCache, UserObjects
from vit_jax.training.workdir import Workdir
from vit_jax.transfer import ablation, vtab
from vit_jax.transfer.fewshot import probes_for_training
from vit_jax.transfer.folds import train_with_folds
from vit_jax.transfer.sweep import Splits, Sweep, main_score, open_sweep_workdir, sweep_splits

_LOG = logging.getLogger(__name__)


def train(
    settings: Settings,
    folder: str | Path,
    own: UserObjects = NO_OBJECTS,
    cache: RunCache | None = None,
    data: start.Data | None = None,
) -> dict[str, Any]:
    """Runs or resumes the work in a folder, and returns the contents of its results.json.

    `own` has the caller's own objects. A caller that has already read or compiled something for
    them passes its `cache`, and any `data` that it has opened for a single run.
    """
    cache = cache or RunCache(own)
    require_keys_read(settings, cache.own.task)
    with fused_attention(settings.fused_attention), breaking_silences(), hosts.ending_together():
        if settings.tasks:
            return vtab.run_vtab(settings, folder, cache.own)
        if settings.ablate:
            return ablation.run_ablation(settings, folder, cache, _run_sweep)
        if settings.folds:
            return train_with_folds(settings, folder, cache)
        if settings.is_one_run:
            return one_run.train(settings, folder, probes_for_training(settings), cache, data)
        return _run_sweep(settings, folder, cache)


def _run_sweep(settings: Settings, folder: str | Path, cache: RunCache) -> dict[str, Any]:
    workdir, sweep = one_run.open_workdir(folder, settings, cache.own), Sweep(settings, cache)
    with workdir.logging():
        data, splits = _open(settings, cache.own, sweep, workdir)
        run_splits.store_record(workdir, data.owner.record(splits.whole, splits.test), data.owner)
        with open_sweep_workdir(workdir, sweep) as heading:
            workdir.finish(sweep.run(data, splits, workdir.path) | heading)
            results = workdir.results()
            model = workdir.path / f"seed{results['tests'][0]['seed']}"
            if SavedRun(model).steps():
                _LOG.info("Use it with --model=%s", quoted(model))
    return results


def _open(
    settings: Settings, own: UserObjects, sweep: Sweep, workdir: Workdir | None = None
) -> tuple[start.Data, Splits]:
    """Returns a sweep's data and splits.

    If the task names no data set, a classifier's is opened.
    """
    data = one_run.named_data(settings, own)
    if data.dataset is None:
        dataset = start.open_data(settings, own.data)
        data = start.Data.of(dataset, dataset.classes, *start.choose_splits(dataset, settings))
    data = run_splits.separate_splits(data, sweep.make_owner(data, workdir))
    return data, sweep_splits(data, settings)


def table(results: dict[str, Any]) -> str:
    """Formats a sweep's results as text."""
    name = main_score(results)
    title = "top-1" if name == "top1" else name
    rows = [("Setting", f"Validation {title}", "")]
    for trial in results["trials"]:
        score = "diverged" if trial["diverged"] else f"{trial[f'validation_{name}']:.4f}"
        mark = "selected" if trial["setting"] == results["selected"] else ""
        rows.append((describe_point(trial["setting"]), score, mark))
    by_seed = ", ".join(f"{format_score(x, name)} with seed {x['seed']}" for x in results["tests"])
    test = f"Test {title} {results[name]:.4f} on {results['examples']} images: {by_seed}."
    if seen := results.get(SEEN_IN_TRAINING):
        test += f" The models were trained on {seen} of those images."
    return f"{columns(rows)}\n{test}" if results["trials"] else test


def plan(
    settings: Settings,
    folder: str | Path | None = None,
    sheet: Location | None = None,
    *,
    overwrite: bool = False,
    target: Target | None = None,
) -> Report:
    """Describes a run without training it. For a sweep, it lists the trials and sizes the first."""
    require_keys_read(settings)
    size = functools.partial(one_plan.plan, sheet=sheet, overwrite=overwrite, target=target)
    with fused_attention(settings.fused_attention and not target):
        if settings.ablate:
            return _plan_ablation(settings, folder, sheet, size)
        if not settings.is_one_run:
            return _plan_sweep(settings, folder, sheet, size)
        probes_for_training(settings)
        return size(settings, folder)


def _plan_ablation(
    settings: Settings,
    folder: str | Path | None,
    sheet: Location | None,
    size: Callable[..., Report],
) -> Report:
    if folder:
        one_run.open_workdir(folder, dataclasses.replace(settings, ablate_share=None))
    points = (describe_point(point) or "baseline" for point in ablation_points(settings))
    first = _plan_sweep(ablation.settings_of(settings)[0], None, sheet, size)
    return Report([*(f"Ablated: {point}" for point in points), *first.lines], first.figures)


def _plan_sweep(
    settings: Settings,
    folder: str | Path | None,
    sheet: Location | None,
    size: Callable[..., Report],
) -> Report:
    if folder:
        one_run.open_workdir(folder, settings)
    sweep = Sweep(settings)
    lines = [f"Setting {n}: {describe_point(x)}" for n, x in enumerate(sweep.points, 1) if x]
    lines.append(f"Seeds: {', '.join(map(str, sweep.seeds))}")
    if settings.tasks:
        if sheet:
            raise UserError("--sheet draws one data set, and VTAB has many; leave it out.")
        sources, failed = vtab.find_ready_tasks(dataclasses.replace(settings, download=False))
        sweep.heading()
        lines.append(f"Tasks: {len(sources)} ready, and {len(failed)} not")
        return Report(lines, {"tasks_ready": len(sources), "tasks_not_ready": len(failed)})
    _open(settings, NO_OBJECTS, sweep)
    first = size(sweep.settings_of(sweep.points[0]))
    return Report(lines + first.lines, first.figures)
