"""Runs an ablation: trains and scores every setting of `ablate` for every seed.

Each run is in `settingN/seedS`. With `sweep`, each `settingN` is a whole sweep, which tunes that
setting alone. Only those folders are locked while they train, so that the jobs of an array can
share one workdir.
"""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from vit_jax.config import lists, sweep
from vit_jax.config.settings import Settings
from vit_jax.errors import DivergedError, UserError
from vit_jax.io.files import read_json, write_json
from vit_jax.io.storage import Location
from vit_jax.names import quoted
from vit_jax.training import run as one_run
from vit_jax.training import run_splits
from vit_jax.training.run_cache import RunCache
from vit_jax.training.workdir import DIVERGED, RESULTS
from vit_jax.transfer.sweep import finish_run

_LOG = logging.getLogger(__name__)


def settings_of(settings: Settings) -> list[Settings]:
    """Returns the checked settings at each point of the ablation, with their sweep and seeds."""
    # With `intervals`, each run stores what `vit-jax compare` pairs the settings by.
    base = dataclasses.replace(settings, ablate=None, ablate_share=None, intervals=True)
    return [sweep.with_point(base, point) for point in sweep.ablation(settings)]


def run_ablation(
    settings: Settings,
    folder: str | Path,
    cache: RunCache,
    run_sweep: Callable[[Settings, Location, RunCache], object],
) -> dict[str, Any]:
    """Runs this job's share of what the folder lacks, and returns the results so far."""
    if jax.process_count() > 1:
        raise UserError("An ablation's job runs on one host; ablate_share spreads it over several.")
    at_points = settings_of(settings)
    every = [_single(x, 0) for each in at_points for x in sweep.every_run(each)]
    for run in every:
        one_run.check_settings(run)
    shared = dataclasses.replace(settings, ablate_share=None)  # The jobs differ in that key alone.
    workdir = one_run.open_workdir(folder, shared, cache.own)
    points, seeds = sweep.ablation(settings), lists.seeds(settings)
    places = [workdir.path / f"setting{number}" for number in range(1, len(points) + 1)]
    # The first seed of every setting comes first, so that a faulty setting shows early. A sweep
    # runs its own seeds, so then a job is a whole setting.
    jobs = [
        (n, seed) for seed in (seeds[:1] if settings.sweep else seeds) for n in range(len(points))
    ]

    for index, seed in jobs[lists.share(settings.ablate_share)]:
        own = at_points[index]
        title = sweep.describe_point(points[index]) or "baseline"
        _LOG.info("Setting %d of %d (%s), from seed %d.", index + 1, len(points), title, seed)
        place = places[index] if settings.sweep else places[index] / f"seed{seed}"
        if (place / DIVERGED).exists():
            continue
        data = one_run.named_data(own, cache.own)
        workdir.begin_unlocked()
        try:
            if settings.sweep:
                run_sweep(own, place, cache)
            else:
                # Whatever any setting's weights have seen is kept from all, so the scores compare.
                owner = run_splits.make_owner(every, data, cache, None, has_begun=False)
                data = run_splits.separate_splits(data, owner)
                finish_run(_single(own, seed), data, place, cache, keeps_model=own.keep_models)
        except DivergedError as error:
            _LOG.warning("%s The ablation goes on without that run.", error)
            write_json(place / DIVERGED, {"error": str(error)})

    rows: list[dict[str, Any]] = [
        {"setting": point, "folder": place.name, "tests": _tests(place, seeds)}
        for point, place in zip(points, places, strict=True)
    ]
    results: dict[str, Any] = {
        "settings": rows,
        "has_ended": all(len(row["tests"]) == len(seeds) for row in rows),
    }
    if results["has_ended"]:
        counts = (test["examples"] for row in rows for test in row["tests"] if "examples" in test)
        results["examples"] = next(counts, None)
        workdir.finish(results)
    state = "has ended" if results["has_ended"] else "has other jobs' runs still to come"
    _LOG.info("The ablation %s. For its table: vit-jax compare %s", state, quoted(workdir.path))
    return results


def _single(settings: Settings, seed: int) -> Settings:
    return dataclasses.replace(settings, sweep=None, seeds=None, seed=seed)


def _tests(folder: Location, seeds: list[int]) -> list[dict[str, Any]]:
    """Returns the results of each of a setting's runs that has ended."""
    tests: list[dict[str, Any]] = []
    for seed in seeds:
        run = folder / f"seed{seed}"
        if (run / RESULTS).exists():
            tests.append({"seed": seed, **read_json(run / RESULTS)})
        elif (run / DIVERGED).exists() or (folder / DIVERGED).exists():
            tests.append({"seed": seed, "diverged": True})
    return tests
