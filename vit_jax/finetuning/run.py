"""Runs `vit-jax finetune`: plans a new run, or resumes one with the plan that it stored."""

import logging
import math
from typing import Any

import jax

from vit_jax.config.schema import as_dict
from vit_jax.config.settings import Settings
from vit_jax.errors import UserError
from vit_jax.finetuning import kinds
from vit_jax.finetuning.planning import RECIPE, Request, make_plan
from vit_jax.io.files import read_json
from vit_jax.io.heartbeat import breaking_silences
from vit_jax.io.storage import locate
from vit_jax.recipes.changes import settings_for
from vit_jax.recipes.stored import RECORD_FILE, stored_config
from vit_jax.training import provenance
from vit_jax.training.run import open_workdir
from vit_jax.training.run_cache import NO_OBJECTS, RunCache, UserObjects
from vit_jax.training.workdir import Workdir
from vit_jax.transfer import run

_LOG = logging.getLogger(__name__)


def finetune(request: Request, folder: str, own: UserObjects = NO_OBJECTS) -> dict[str, Any]:
    """Runs or resumes the fine-tuning in a folder, and returns the contents of its results.json."""
    _check(request)
    with provenance.started_by(_arguments(request, folder)):
        return _start_or_resume(request, folder, own)


def _start_or_resume(request: Request, folder: str, own: UserObjects) -> dict[str, Any]:
    if stored := stored_config(locate(folder)):
        return run.train(_settings_to_resume(request, folder, stored), folder, own)

    # This refuses a folder of other work, before any time is spent on the plan.
    Workdir(folder, Settings(dataset=request.given["dataset"]))
    cache = RunCache(own)
    with breaking_silences():
        settings, data, kind, lines = make_plan(request, cache)
    workdir = open_workdir(folder, settings, own)
    workdir.describe(kind=kind, minutes=request.minutes, plan=lines)
    with workdir.logging(), workdir.hold():
        _LOG.info("%s", "\n  ".join(["The plan:", *lines]))
    return run.train(settings, folder, own, cache, data)


def dry_run(request: Request) -> list[str]:
    """Returns the lines of the plan, and writes nothing."""
    _check(request)
    with breaking_silences():
        return make_plan(request, RunCache()).lines


def _check(request: Request) -> None:
    given, minutes = request.given, request.minutes
    if request.kind not in (None, *kinds.HEADS):
        raise UserError(
            f"The kind is {' or '.join(kinds.HEADS)}, not {request.kind!r}. For a regression or "
            "several labels to an image, leave it out and set --config.problem."
        )
    if minutes is not None and not (isinstance(minutes, int | float) and 0 < minutes < math.inf):
        raise UserError(f"minutes must be a number above 0, not {minutes!r}.")
    if minutes and (lengths := sorted(given.keys() & {"total_steps", "epochs"})):
        raise UserError(f"--minutes and {lengths[0]} both set the run's length; give one.")
    if given.get("tasks"):
        raise UserError("VTAB has a protocol of its own; run it with --config=vtab.")
    if jax.process_count() > 1:
        raise UserError("finetune runs on one host; for several, use the recipe --config=finetune.")


def _settings_to_resume(request: Request, folder: str, stored: dict[str, Any]) -> Settings:
    """Returns the stored settings with the user's keys. The workdir refuses any that differ."""
    if stored.get("recipe") != RECIPE:
        raise UserError(
            f"{folder} holds a run that finetune did not start; choose another --workdir."
        )
    record = read_json(path) if (path := locate(folder) / RECORD_FILE).exists() else {}
    for name, value in {"kind": request.kind, "minutes": request.minutes}.items():
        if value is not None and record.get(name, value) != value:
            raise UserError(
                f"{folder} holds a different run (--{name} was {record[name]} and is now {value}); "
                "choose another --workdir."
            )
    _LOG.info("%s", "\n  ".join(["The plan, as it was stored:", *record.get("plan", ())]))
    return settings_for(as_dict(Settings()), request.given, RECIPE, folder)


def _arguments(request: Request, folder: str) -> list[str]:
    """Returns the command line that asks for the same, for a request that came from Python."""
    keys = dict(request.given)
    data, model = keys.pop("dataset"), keys.pop("pretrained", None)
    flags = {"workdir": folder, "model": model, "kind": request.kind, "minutes": request.minutes}
    flags |= {f"config.{key}": value for key, value in keys.items()}
    return ["finetune", data, *(f"--{name}={x}" for name, x in flags.items() if x is not None)]
