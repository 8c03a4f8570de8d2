"""From settings to a finished run."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from vit_jax import models
from vit_jax.checkpoints.weights import Params, Weights
from vit_jax.config.schema import flatten
from vit_jax.config.settings import Settings
from vit_jax.errors import UserError, abridged
from vit_jax.model import in_precision, summary
from vit_jax.ops import hardware
from vit_jax.training import hosts, parallel, start
from vit_jax.training.classifier import ClassifierRun
from vit_jax.training.dense import DenseRun
from vit_jax.training.evaluation import describe
from vit_jax.training.loop import Job, Trainer
from vit_jax.training.reuse import Reuse
from vit_jax.training.schedule import drop_steps, warmup_steps
from vit_jax.training.workdir import Workdir

_LOG = logging.getLogger(__name__)

# Makes a `Job.probe` for a model.
MakeProbe = Callable[[Weights], Callable[[Params], dict[str, float]]]


def train(
    settings: Settings, folder: str | Path, make_probe: MakeProbe | None = None
) -> dict[str, Any]:
    """Runs or resumes training in a folder, and returns the contents of its results.json.

    The quick checks come first, then the data, and only then any download or compilation.
    """
    if not settings.is_one_run or (settings.fewshot.datasets and not make_probe):
        raise UserError("sweep, seeds, tasks and fewshot.datasets need vit_jax.transfer.run.train.")
    workdir = Workdir(folder, settings)
    check_settings(settings)
    with workdir.logging() if hosts.is_first() else contextlib.nullcontext():
        job, weights = make_job(settings, workdir)
        job = dataclasses.replace(job, probe=make_probe and make_probe(weights))
        trainer = Trainer(settings, job, weights, workdir)
        del weights  # Only the devices keep them.
        trainer.run()
        results = hosts.on_first(workdir.results)
        _LOG.info("The run has ended, with %s.", describe(results))
        _LOG.info("Use it with --model=%s", workdir.path)
    return results


def check_settings(settings: Settings) -> None:
    """The checks that need neither the data nor the weights."""
    hosts.require_same(flatten(dataclasses.asdict(settings)), "give each the same command")
    hardware_facts = {
        "the number of devices": jax.local_device_count(),
        "the precision": hardware.resolve_precision(settings.precision),
    }
    hosts.require_same(hardware_facts, "use machines of one kind")
    parallel.check_batch(settings.batch, settings.accum_steps, in_pairs=settings.aug.mixes)
    start.check_model(settings)


def make_job(
    settings: Settings,
    workdir: Workdir | None,
    data: start.Data | None = None,
    reuse: Reuse | None = None,
) -> tuple[Job, Weights]:
    """The job, and the weights to go on from: the workdir's newest, if it has any.

    `data` takes the place of the set and the splits that the settings name.
    """
    name, reuse = settings.dataset, reuse or Reuse()
    run = DenseRun(settings) if settings.head.name else ClassifierRun(settings, data, reuse)
    classes, train_split, test_split = run.classes, run.train, run.test
    _LOG.info(
        "Data: %s, with %d classes (%s); %d images in %s and %d in %s.",
        *(name, len(classes), abridged(classes, 4)),
        *(train_split.size, train_split.name, test_split.size, test_split.name),
    )
    total_steps = settings.total_steps or math.ceil(
        (settings.epochs or 0) * train_split.size / settings.batch
    )
    _log_schedule(settings, total_steps)

    steps = workdir.saved.steps() if workdir else []
    seen = {
        "the data": [classes, train_split.fingerprint, test_split.fingerprint],
        "the checkpoints": steps,
    }
    hosts.require_same(seen, "each needs the same data, and the workdir on shared storage")
    if workdir and steps:
        weights = workdir.saved.weights({})
        same_images = workdir.saved.run()["fingerprint"] == train_split.fingerprint
        if not same_images or weights.labels != classes:
            raise UserError(
                f"{workdir.path} holds a different run: the training images or classes of {name} "
                "have changed since it began; restore them, or choose another --workdir."
            )
        _LOG.info("Resuming after step %d of %d.", steps[-1], total_steps)
    else:
        weights = run.first_weights()
    module = models.with_fields(
        weights.module, remat=settings.remat, scan_layers=settings.scan_layers
    )
    weights = in_precision(dataclasses.replace(weights, module=module), settings.precision)
    _LOG.info("%s", summary(weights.module, train=True, params=weights.params))
    return run.job(weights, total_steps, workdir.path if workdir else None), weights


def _log_schedule(settings: Settings, total_steps: int) -> None:
    if (settings.warmup_steps or 0) > total_steps:
        _LOG.warning("warmup_steps exceeds the run's %d, so base_lr is never reached.", total_steps)
    if settings.decay_type == "steps":
        drops = drop_steps(settings, total_steps)
        is_early = drops[0] < max(total_steps // 2, warmup_steps(settings, total_steps))
        _LOG.log(
            logging.WARNING if is_early else logging.INFO,
            "The rate falls tenfold at step %s of %d.%s",
            *(" and ".join(map(str, drops)), total_steps),
            " That is early; see decay_epochs and warmup_steps." * is_early,
        )
