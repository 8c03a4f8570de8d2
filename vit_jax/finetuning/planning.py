"""Makes the plan of `vit-jax finetune`: the config keys of an ordinary run, and some sentences."""

import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from vit_jax import models
from vit_jax.config.schema import as_dict, typed_values, with_values
from vit_jax.config.settings import Settings
from vit_jax.errors import UserError
from vit_jax.finetuning import (
    budget,
    classifier_plan,
    cropping,
    dense_plan,
    kinds,
    mirroring,
    timing,
)
from vit_jax.finetuning.choices import Keys, Plan, Situation, Verdict
from vit_jax.finetuning.describing import describe
from vit_jax.models.variants import require_head
from vit_jax.recipes.changes import settings_for
from vit_jax.tasks import start
from vit_jax.tasks.keys import require_keys_read
from vit_jax.training import run as one_run
from vit_jax.training.loop import RunSetup
from vit_jax.training.run_cache import RunCache
from vit_jax.transfer.sweep import Sweep

RECIPE = "vit-jax finetune"  # What the workdir's config names as its recipe.

# Both have the Apache 2.0 licence.
_CPU_WEIGHTS, _ACCELERATOR_WEIGHTS = "hf://facebook/dinov2-small", "hf://facebook/dinov2-base"
_OTHER_SECONDS = 15
# The values of `pp.flip` and `total_steps` only stand in until the plan has chosen them.
_FOR_EVERY_PLAN: Keys = {"pp.flip": False, "eval_every": 0, "intervals": True, "total_steps": 1}


class Request(NamedTuple):
    """What the user asked for. `given` has the config keys, with `dataset` and any `pretrained`."""

    given: Mapping[str, Any]
    kind: str | None
    minutes: float | None
    started: float  # When the command began, by `time.monotonic`.


class Planned(NamedTuple):
    """A finished plan. `data` has the splits that its settings name, already kept apart."""

    settings: Settings
    data: start.Data
    kind: str
    lines: list[str]


def make_plan(request: Request, cache: RunCache) -> Planned:
    """Looks at the data, the weights and the machine, and chooses all that the user has not."""
    given, keys = request.given, dict(_FOR_EVERY_PLAN)
    keys["pretrained"] = _CPU_WEIGHTS if budget.is_cpu() else _ACCELERATOR_WEIGHTS
    unchecked = typed_values(with_values(as_dict(Settings()), keys | dict(given)))
    if not (unchecked.pretrained and unchecked.dataset):
        raise UserError("Fine-tuning needs data and pretrained weights, and one of them is empty.")
    weights = cache.weights(start.Origin.of(unchecked, 0))
    kind = _choose_kind(request, unchecked, weights.module, cache)
    if kind != "classification":
        is_its_own = kinds.kind_of_model(weights.module) == kind
        keys["head.name"] = models.head_name(weights.module) if is_its_own else kinds.HEADS[kind]
    else:
        weights.require_classifier()
    keys |= _split_keys(kind, given, _settings(keys, given), cache)
    named = _settings(keys, given)
    data = one_run.open_data(
        dataclasses.replace(named, keep_best=None, calibrate=False), cache, None
    )

    # What to train, and at what size.
    planner = classifier_plan if kind == "classification" else dense_plan
    work = budget.usual_work(planner.USUAL_MINUTES)
    if request.minutes:
        # Loading, compiling and saving are not arithmetic, and matter in a run of a minute or two.
        left = request.minutes - (time.monotonic() - request.started + _OTHER_SECONDS) / 60
        minutes = max(left, request.minutes / 2)
        work = budget.measured_work(minutes, named.precision) / budget.count_runs(named)
    situation = Situation(given, named, data, weights, work)
    verdict = Verdict(given["pp.flip"], "pp.flip says so") if "pp.flip" in given else None
    if kind == "classification":
        plan = classifier_plan.plan(situation)
    else:
        verdict = verdict or mirroring.check_scenes(data.train)
        plan = dense_plan.plan(situation, verdict.is_on)
    keys |= plan.keys

    # Setting the run up checks all the keys. Its head is left unfitted, which saves time here.
    settings = _settings(keys, given)
    require_keys_read(settings)
    with _quietly():
        trial = _first_run(settings)
        one_run.check_settings(trial)
        with_validation = one_run.open_data(trial, cache, None, data)
        setup = one_run.set_up_run(trial, None, with_validation, cache)
        verdicts = _check_augmentations(plan, verdict, settings, with_validation, setup, cache)
    keys["pp.flip"] = verdicts["Mirroring"].is_on
    if plan.checks_crops and verdicts["Cropping"].is_on:
        keys["pp.min_area"] = cropping.MIN_AREA
    setup = setup._replace(settings=_first_run(_settings(keys, given)))

    length, seconds = _length_keys(request, plan, settings, setup)
    settings = _settings(keys | length, given)
    lines = describe(kind, settings, setup, verdicts, seconds, request.minutes)
    return Planned(settings, with_validation, kind, lines)


def _settings(keys: Keys, given: Mapping[str, Any]) -> Settings:
    """Returns checked settings, in which the user's keys replace the chosen ones."""
    length = {"total_steps": None} if "epochs" in given else {}
    return settings_for(with_values(as_dict(Settings()), keys | length), given, RECIPE)


def _first_run(settings: Settings) -> Settings:
    """Returns the settings of a sweep's first run, or of the only one, without a head's fitting."""
    if not settings.is_one_run:
        sweep = Sweep(settings)
        settings = sweep.settings_of(sweep.points[0])
    return dataclasses.replace(settings, probe_images=0, head_shots=0)


def _choose_kind(request: Request, settings: Settings, module: Any, cache: RunCache) -> str:
    if head := settings.head.name:
        require_head(head)
        kind = kinds.kind_of_model(models.HEADS[head])
        if request.kind not in (None, kind):
            raise UserError(f"head.name={head} is for {kind}, and --kind is {request.kind}.")
        return kind
    return request.kind or kinds.recognise(start.address_of(settings), cache.own.data, module)


def _split_keys(kind: str, given: Mapping[str, Any], settings: Settings, cache: RunCache) -> Keys:
    """Returns the keys that choose on dense data's validation split, if it has a test split too."""
    if kind == "classification":
        return {}
    keys: Keys = {"pp.max_objects": 10_000} if kind != "segmentation" else {}
    if given.keys() & {"pp.test", "pp.validation", "pp.train"}:
        return keys
    pp = dataclasses.replace(settings.pp, max_objects=10_000)
    with _quietly():
        dataset = one_run.named_data(dataclasses.replace(settings, pp=pp), cache.own).dataset
    names = {x: [y for y in dataset.split_names if y.startswith(x)] for x in ("val", "test")}
    if [*map(len, names.values())] == [1, 1] and _is_labelled(dataset, names["test"][0]):
        keys |= {"pp.test": names["test"][0], "pp.validation": names["val"][0]}
    return keys


def _is_labelled(dataset: Any, name: str) -> bool:
    """Returns whether a split has annotations. A competition's test split often has none."""
    try:
        return any(scene.objects or scene.read_labels for scene in dataset.split(name).scenes)
    except UserError:
        return False


def _check_augmentations(
    plan: Plan,
    mirroring_verdict: Verdict | None,
    settings: Settings,
    data: start.Data,
    setup: RunSetup,
    cache: RunCache,
) -> dict[str, Verdict]:
    """Checks a classifier's mirroring, unless that is settled already, and its cropping."""
    checks = {"Mirroring": mirroring.check_classes} if plan.checks_mirror else {}
    checks |= {"Cropping": cropping.check_classes} if plan.checks_crops else {}
    reason = "the check would take too long" if plan.takes_steps else "features are computed once"
    verdicts = {"Mirroring": mirroring_verdict or Verdict(False, reason)}
    if mirroring_verdict:
        checks.pop("Mirroring", None)
    if not checks:
        return verdicts
    features_of = cache.features(setup.weights, settings)
    if settings.probe_images >= data.train.size:
        features_of(data.train)  # The probe needs them all, and each check then takes its part.
    return verdicts | {
        x: check(data.train, setup.weights, features_of) for x, check in checks.items()
    }


def _length_keys(
    request: Request, plan: Plan, settings: Settings, setup: RunSetup
) -> tuple[Keys, float | None]:
    """Returns the keys that follow from the run's length, and its seconds if it was timed."""
    job, seconds = setup.job, None
    held = job.best_step_rule.feed.split.size if job.best_step_rule else 0
    is_given = request.given.keys() & {"total_steps", "epochs"}
    steps = job.total_steps if is_given else plan.steps
    # Choosing among many steps on a few images mostly chooses noise, and many images take long.
    enough = 50 if settings.head.name else 200  # A dense image has many objects or regions.
    validations = 4 if enough <= held <= steps * settings.batch / 10 else 2
    if held < enough and not settings.head.name:  # One lucky image would beat the finished model.
        validations = 1

    if request.minutes and plan.takes_steps:
        with _quietly():
            speed = timing.measure(setup, 60 * request.minutes)
        runs, spent = budget.count_runs(settings), time.monotonic() - request.started
        # The checks of augmentations have usually computed the probe's features already.
        has_features = plan.checks_crops or (plan.checks_mirror and "pp.flip" not in request.given)
        has_features = has_features and settings.probe_images >= job.train.split.size
        spent += (
            0 if has_features else min(settings.probe_images, job.train.split.size) * speed.scoring
        )
        duration = functools.partial(
            timing.seconds_for, setup=setup, speed=speed, validations=validations, runs=runs
        )
        steps = timing.steps_within(60 * request.minutes - spent, duration)
        seconds = spent + duration(steps)

    period = math.ceil(steps / validations)
    keys = {
        "total_steps": steps,
        "checkpoint_every": min(period, math.ceil(steps / 2)),
        "progress_every": math.ceil(steps / 20),
    }
    if "warmup_epochs" not in request.given:
        keys["warmup_steps"] = min(steps // 10, 500)
    if settings.keep_best and not request.given.get("eval_every"):
        keys["validate_every"] = period
    return keys, seconds


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides the lines of a trial set-up, which the run's own set-up logs again."""
    loggers = [logging.getLogger(f"vit_jax.{x}") for x in ("tasks", "training", "weights", "data")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
