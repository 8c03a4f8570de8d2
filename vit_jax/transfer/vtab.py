"""VTAB-1k: one sweep for each task, and a report of them all."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

from vit_jax.config.settings import ImageSettings, Settings
from vit_jax.errors import StoppedError, UserError
from vit_jax.io.files import read_json, write_json
from vit_jax.recipes.stored import stored_config
from vit_jax.tasks.start import Data
from vit_jax.training import run_splits
from vit_jax.training.run import open_workdir
from vit_jax.training.run_cache import NO_OBJECTS, RunCache, UserObjects
from vit_jax.transfer import vtab_report
from vit_jax.transfer.sweep import SPLITS_RECORD, Splits, Sweep, open_sweep_workdir
from vit_jax.transfer.vtab_sources import MissingTaskError, Source, check_root, open_task
from vit_jax.transfer.vtab_survey import survey
from vit_jax.transfer.vtab_tasks import TASKS, VtabTask, chosen_tasks

_LOG = logging.getLogger(__name__)

_RESULTS = "results.json"


def run_vtab(
    settings: Settings, folder: str | Path, own: UserObjects = NO_OBJECTS
) -> dict[str, Any]:
    """Runs or resumes the tasks that are ready, and returns the contents of results.json.

    Its `failed` has the reason for each task that was asked for and has no score.
    """
    workdir, sweep = open_workdir(folder, settings, own), Sweep(settings, RunCache(own))
    with workdir.logging():
        sources, failed = find_ready_tasks(settings)
        with open_sweep_workdir(workdir, sweep) as heading:
            report = functools.partial(_report, workdir.path, heading, failed)
            for name, source in sources.items():
                _LOG.info("Task %s.", name)
                try:
                    _run_task(TASKS[name], source, sweep, workdir.path / name)
                except StoppedError:
                    raise
                except Exception as error:  # Such as a device that runs out of memory.
                    known = isinstance(error, UserError | OSError)
                    failed[name] = str(error) if known else f"{type(error).__name__}: {error}"
                    _LOG.warning("%s failed. %s", name, failed[name], exc_info=not known)
                results = report()
    return results


def find_ready_tasks(settings: Settings) -> tuple[dict[str, Source], dict[str, str]]:
    """Logs each task's state. Returns the tasks that are ready, and what the others need."""
    tasks = chosen_tasks(settings.tasks or "")
    check_root(settings)
    if settings.pp.train != ImageSettings.train or settings.pp.test or settings.pp.validation:
        raise UserError(
            "VTAB fixes the splits, so leave pp.train, pp.validation and pp.test unset."
        )
    sources, failed, width = {}, {}, max(len(task.name) for task in tasks)
    for task in tasks:
        try:
            source = sources[task.name] = open_task(task, settings)
        except MissingTaskError as error:
            state = failed[task.name] = f"missing: {error}"
        except (UserError, OSError) as error:
            state = failed[task.name] = f"faulty: {error}"
        else:
            state = f"ready, from {source.name}"
        _LOG.info("%s  %s", task.name.ljust(width), state)
    for name, source in sources.items():
        for caveat in (*source.departures, *source.doubts):
            _LOG.warning("%s: %s.", name, caveat)
    if not sources:
        name = tasks[0].name
        raise UserError(f"No task is ready. {name} is {failed[name]}")
    return sources, failed


def _run_task(task: VtabTask, source: Source, sweep: Sweep, folder: Path) -> None:
    if not _is_ours(folder) and any(folder.glob("[!.]*")):
        raise UserError(f"{folder} holds other work; move it, or choose another --workdir.")
    splits, source = survey(task, source, decode=not (folder / _RESULTS).exists())
    data = Data(source.classes, splits.whole, splits.test)
    data = run_splits.separate_splits(data, owner := sweep.make_owner(data))
    splits, doubts = _kept_apart(splits, data), [*source.doubts]
    if owner.left_out:  # An official set may repeat an image.
        doubts.append(f"{owner.left_out} training image(s) are left out, as copies of test images")
    results = sweep.run(data, splits, folder, functools.partial(_within_limits, task))
    caveats = {"departures": source.departures, "doubts": doubts}
    write_json(folder / _RESULTS, results | {"group": task.group, "source": source.name} | caveats)


def _kept_apart(splits: Splits, data: Data) -> Splits:
    """Returns a task's splits with no image of one in another. The test split stays as it is."""
    train = data.owner.without(splits.train, splits.test)
    if not (validation := data.owner.unseen_part(splits.validation, train, splits.test)):
        raise UserError(f"Every image of {splits.validation.name} is also trained on or scored.")
    return Splits(train, validation, data.train, splits.test)


def _is_ours(folder: Path) -> bool:
    """Returns whether VTAB made a task's folder. Another run's workdir would have a config."""
    return (folder / SPLITS_RECORD).exists() and stored_config(folder) is None


def _within_limits(task: VtabTask, settings: Settings) -> Settings:
    """Leaves out the augmentation that would change this task's labels."""
    pp = dataclasses.replace(settings.pp, flip=settings.pp.flip and task.flip)
    if not task.crop:
        pp = dataclasses.replace(pp, augment="none", resize=None if pp.squash_eval else pp.resize)
    return dataclasses.replace(settings, pp=pp)


def _report(folder: Path, heading: dict[str, Any], failed: dict[str, str]) -> dict[str, Any]:
    """Writes the report of every finished task, including those of earlier commands."""
    ours = [name for name in TASKS if _is_ours(folder / name)]
    ended = {name: path for name in ours if (path := folder / name / _RESULTS).exists()}
    failed = {x: why for x, why in failed.items() if not (x in ended and why.startswith("missing"))}
    tasks = {name: read_json(path) for name, path in ended.items() if name not in failed}
    return vtab_report.write(folder, heading, tasks, failed)
