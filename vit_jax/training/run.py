"""The one place where a run is assembled. Each part is handed only the keys that it reads."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from vit_jax.code_digest import code_of
from vit_jax.config import unused_keys
from vit_jax.config.schema import as_dict, flatten
from vit_jax.config.settings import Settings
from vit_jax.data.augment import custom
from vit_jax.data.pixel_range_survey import with_tones
from vit_jax.devices import hosts, parallel
from vit_jax.errors import UserError
from vit_jax.identity import text_of
from vit_jax.metrics import custom as custom_metrics
from vit_jax.models import advice
from vit_jax.models.backbone import body_of
from vit_jax.models.fields import with_execution
from vit_jax.models.summary import summary
from vit_jax.names import quoted
from vit_jax.ops import hardware
from vit_jax.ops.attention import fused_attention
from vit_jax.optim import optimizer
from vit_jax.optim.schedule import drop_steps, warmup_steps
from vit_jax.tasks import start
from vit_jax.tasks.base import Context, Task
from vit_jax.tasks.job import Choice, Job
from vit_jax.tasks.table import chosen_task
from vit_jax.training import run_splits
from vit_jax.training.best import require_score
from vit_jax.training.evaluation import describe
from vit_jax.training.logging import data_summary
from vit_jax.training.loop import Trainer
from vit_jax.training.reuse import NOTHING, Own, Reuse
from vit_jax.training.workdir import Workdir
from vit_jax.weights.description import described, own_code
from vit_jax.weights.weights import Params, Weights, body_digest

_LOG = logging.getLogger(__name__)

# Makes a `Job.probe` for a model. It may list the splits that it has `scored`.
MakeProbe = Callable[[Weights], Callable[[Params], dict[str, float]]]


def train(
    settings: Settings, folder: str | Path, make_probe: MakeProbe | None = None, own: Own = NOTHING
) -> dict[str, Any]:
    """Runs or resumes training in a folder, and returns the contents of its results.json.

    The quick checks come first, then the data, and only then any download or compilation.
    """
    if not settings.is_one_run or (settings.fewshot.datasets and not make_probe):
        raise UserError("sweep, seeds, tasks and fewshot.datasets need vit_jax.transfer.run.train.")
    workdir = open_workdir(folder, settings, own)
    check_settings(settings)
    log = workdir.logging() if hosts.is_first() else contextlib.nullcontext()
    with log, fused_attention(settings.fused_attention):
        assemble(settings, workdir, Reuse(own), make_probe=make_probe).run()
        results = hosts.on_first(workdir.results)
        _LOG.info("The run has ended, with %s.", describe(results))
        _LOG.info("Use it with --model=%s", quoted(workdir.path))
    return results


def assemble(
    settings: Settings,
    workdir: Workdir,
    reuse: Reuse,
    data: start.Data | None = None,
    make_probe: MakeProbe | None = None,
    *,
    saves_last: bool = True,
) -> Trainer:
    """Any run, ready for its next step. Only the devices then keep its weights."""
    job, weights = make_job(settings, workdir, data, reuse, getattr(make_probe, "scored", ()))
    job = dataclasses.replace(job, probe=make_probe and make_probe(weights), saves_last=saves_last)
    programs = reuse.programs(job.task, settings)
    settings = dataclasses.replace(settings, backbone_lr_scale=_backbone_scale(settings, weights))
    return Trainer(settings, job, weights, workdir, programs)


def open_workdir(folder: str | Path, settings: Settings, own: Own = NOTHING) -> Workdir:
    """Refuses a folder whose run had other settings, or another meaning for a name in them."""
    variant, given = start.variant_of(settings), own.weights
    module, task = body_of(given.module) if given else variant, task_of(settings, own)
    own_task = task if own.task or settings.task else None
    rule = optimizer.REGISTERED.get(settings.optimizer)
    augmentations = {
        f"augmentation {name}": x for name, x in custom.named(settings.aug.custom).items()
    }
    definitions = {
        "model": None if module is None else described(module),
        "start": given and f"weights {body_digest(given.params, with_head=True)[:16]}",
        "task": own_task and text_of(own_task),
        "optimizer": rule and text_of(rule),
        "code": code_of(
            model=module and own_code(module), task=own_task, optimizer=rule, **augmentations
        ),
        **{name: text_of(augmentation) for name, augmentation in augmentations.items()},
        **task.definitions(settings),
    }
    return Workdir(folder, settings, definitions)


def check_settings(settings: Settings) -> None:
    """The checks that need neither the data nor the weights."""
    hosts.require_same(flatten(as_dict(settings)), "give each the same command")
    hardware_facts = {
        "the number of devices": jax.local_device_count(),
        "the precision": hardware.resolve_precision(settings.precision),
    }
    hosts.require_same(hardware_facts, "use machines of one kind")
    parallel.check_batch(settings.batch, settings.accum_steps, in_pairs=settings.aug.mixes)
    optimizer.require_known(settings.optimizer)
    custom_metrics.named(settings.metrics)
    start.check_model(settings)


def make_job(
    settings: Settings,
    workdir: Workdir | None,
    data: start.Data | None = None,
    reuse: Reuse | None = None,
    probed: Sequence[Any] = (),
) -> tuple[Job, Weights]:
    """The job, and the weights to go on from: the workdir's newest, if it has any.

    `data` takes the place of the set and the splits that the settings name. The `probed`
    splits are scored too.
    """
    name, reuse = settings.dataset, reuse or Reuse()
    task = task_of(settings, reuse.own)
    labelled = open_data(settings, reuse, workdir, data)
    data_summary.log_data(name, labelled, every_class=reuse.is_dry)
    data = task.training_data(settings, labelled)
    data = data.replace(owner=labelled.owner)  # A task may have built its `Data` anew.
    classes, train_split, test_split = data.classes, data.train, data.test
    total_steps = settings.total_steps or math.ceil(
        (settings.epochs or 0) * train_split.size / settings.batch
    )
    _log_schedule(settings, total_steps)

    if workdir:
        workdir.saved.skip_damaged()
    steps = workdir.saved.steps() if workdir else []
    seen = {
        "the data": [classes, train_split.fingerprint, test_split.fingerprint],
        "the checkpoints": steps,
    }
    hosts.require_same(seen, "each needs the same data, and the workdir on shared storage")
    record, scored = run_splits.record_seen(data, labelled, workdir)
    if settings.leaks != "allow":
        run_splits.require_probes_unseen(record, probed)
    if workdir and steps:
        run_splits.require_same_data(name, data, workdir)
        weights = workdir.saved.weights_in_training()
        if not task.has_classes(weights, data):
            raise run_splits.changed_data_error(name, workdir, "the training images or classes")
        _LOG.info("Resuming after step %d of %d.", steps[-1], total_steps)
    else:
        weights = task.first_weights(settings, data, reuse.weights)
        preprocessing = with_tones(weights.preprocessing, settings.pp, (train_split, test_split))
        weights = dataclasses.replace(weights, preprocessing=preprocessing)
    _report_idle_fields(settings, weights.module)
    switches = {"remat": settings.remat, "scan_layers": settings.scan_layers}
    module = with_execution(weights.module, settings.precision, **switches)
    weights = dataclasses.replace(weights, module=module)
    described(module)  # What can't be saved is refused now.
    _LOG.info("%s", summary(module, train=True, params=weights.params))
    folder = workdir.path if workdir else None
    context = Context(total_steps, folder, reuse.feature_cache, reuse.is_dry)
    if not (steps or context.is_dry):
        weights = task.fitted_weights(settings, data, weights, context)
    job = task.job(settings, data, weights, context)
    left_out = {"train_copies_left_out": data.owner.left_out} if data.owner.left_out else {}
    job = dataclasses.replace(job, notes=scored.marks() | left_out)
    if settings.keep_best:
        names = [*job.score_names, *custom_metrics.named(settings.metrics)]
        require_score(settings.keep_best, names if job.score_names else [settings.keep_best])
        scoring = task.scoring(settings, data, data.validation, weights, context)
        job = dataclasses.replace(
            job, choice=Choice(settings.keep_best, *scoring, settings.patience)
        )
    return job, weights


def open_data(
    settings: Settings,
    reuse: Reuse | None = None,
    workdir: Workdir | None = None,
    data: start.Data | None = None,
) -> start.Data:
    """Returns a run's splits, kept apart by content, with a validation split if it needs one.

    `data` takes the place of the data set and the splits that the settings name.
    """
    reuse = reuse or Reuse()
    data = data or named_data(settings, reuse.own)
    has_begun = bool(workdir and workdir.saved.steps())
    if data.owner is None:
        owner = run_splits.make_owner([settings], data, reuse, workdir, has_begun)
        data = run_splits.separated(data, owner)
    calibrates = settings.calibrate and task_of(settings, reuse.own).can_calibrate()
    return run_splits.with_validation(settings, data, calibrates=calibrates)


def named_data(settings: Settings, own: Own = NOTHING) -> start.Data:
    """Returns the splits as the data set names them, before their contents are looked at."""
    task = task_of(settings, own)
    return task.data(settings, own.data)


def _backbone_scale(settings: Settings, weights: Weights) -> float:
    """Left unset, it holds the body to the rate that trained weights of their kind bear."""
    if settings.backbone_lr_scale is not None:
        return settings.backbone_lr_scale
    is_tuned = settings.method == "full" and (settings.pretrained or settings.pretrained_dir)
    most = advice.max_fine_tuning_lr(weights.module) if is_tuned else None
    if most is None or settings.base_lr <= most:
        return 1.0
    _LOG.info("Below the head, the rate is held to %g; backbone_lr_scale changes that.", most)
    return float(most / settings.base_lr)


def task_of(settings: Settings, own: Own = NOTHING) -> Task:
    """The one that is given or named, or else the usual one."""
    return chosen_task(settings, own.task)


def _report_idle_fields(settings: Settings, module: Any) -> None:
    idle, given = advice.unused_fields(module), settings.model.overrides()
    for name in (name for name in idle if given.get(name)):
        unused_keys.report_unused(settings, f"model.{name}", idle[name])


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
