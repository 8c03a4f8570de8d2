"""Sets a run up and starts it. Read `train`, then `set_up_run`, and then `loop.Trainer`."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from vit_jax.code_digest import code_of
from vit_jax.config import unused_keys
from vit_jax.config.schema import as_dict, flatten
from vit_jax.config.settings import Settings
from vit_jax.data.augment import custom
from vit_jax.data.pixel_range_survey import with_pixel_range
from vit_jax.devices import determinism, hosts, parallel
from vit_jax.devices.sharding import LAYOUTS
from vit_jax.errors import UserError
from vit_jax.identity import text_of
from vit_jax.io.storage import as_path
from vit_jax.metrics import custom as custom_metrics
from vit_jax.models import advice
from vit_jax.models.backbone import backbone_of
from vit_jax.models.families import family_of
from vit_jax.models.fields import with_execution
from vit_jax.models.summary import summary
from vit_jax.names import quoted
from vit_jax.ops import hardware
from vit_jax.ops.attention import fused_attention
from vit_jax.optim import optimizer
from vit_jax.optim.schedule import drop_steps, warmup_steps
from vit_jax.tasks import start
from vit_jax.tasks.base import Context, Task
from vit_jax.tasks.job import BestStepRule, Job
from vit_jax.tasks.start import Data
from vit_jax.tasks.table import chosen_task
from vit_jax.training import memory, record, run_splits
from vit_jax.training.best import require_score
from vit_jax.training.evaluation import format_metrics
from vit_jax.training.logging import data_summary
from vit_jax.training.loop import RunSetup, Trainer
from vit_jax.training.resume import Restored, restore_newest
from vit_jax.training.run_cache import NO_OBJECTS, RunCache, UserObjects
from vit_jax.training.workdir import Workdir
from vit_jax.weights.description import module_to_json, user_code
from vit_jax.weights.weights import Params, Weights, backbone_digest

_LOG = logging.getLogger(__name__)

# A probe follows a run by fitting a few-shot linear classifier to its features on other data sets.
Probe = Callable[[Params], dict[str, float]]
# Makes a probe for a model. Its attribute `scored`, if any, lists the splits that it scores.
MakeProbe = Callable[[Weights], Probe]


class RunInputs(NamedTuple):
    """What a run has read, before it makes its training step. `read_inputs` explains each."""

    task: Task
    data: Data
    weights: Weights
    restored: Restored | None
    context: Context
    leak_counts: dict[str, int]
    probe: Probe | None


def train(
    settings: Settings,
    folder: str | Path,
    make_probe: MakeProbe | None = None,
    cache: RunCache | None = None,
    data: Data | None = None,
) -> dict[str, Any]:
    """Runs or resumes training in a folder, and returns the contents of its results.json.

    The quick checks come first, then the data, and only then any download or compilation. The
    other arguments are those of `set_up_run`.
    """
    # A sweep, several seeds and VTAB's `tasks` each need several runs.
    if not settings.is_one_run or (settings.fewshot.datasets and not make_probe):
        raise UserError("sweep, seeds, tasks and fewshot.datasets need vit_jax.transfer.run.train.")
    cache = cache or RunCache()
    workdir = open_workdir(folder, settings, cache.own)
    check_settings(settings)
    log = workdir.logging() if hosts.is_first() else contextlib.nullcontext()
    with log, fused_attention(settings.fused_attention):
        # The set-up is not kept in a variable, so that the host's copy of the weights is freed.
        trainer = Trainer(set_up_run(settings, workdir, data, cache, make_probe), workdir)
        cache.forget_weights()
        trainer.run()
        results = hosts.on_first(workdir.results)
        _LOG.info("The run has ended, with %s.", format_metrics(results))
        _LOG.info("Use it with --model=%s", quoted(workdir.path))
    return results


def set_up_run(
    settings: Settings,
    workdir: Workdir | None,
    data: Data | None = None,
    cache: RunCache | None = None,
    make_probe: MakeProbe | None = None,
) -> RunSetup:
    """Sets a run up, to start or to resume. It writes nothing.

    Args:
      settings: the run's settings.
      workdir: the folder to resume from, if it has a checkpoint.
      data: splits to use in place of those that the settings name.
      cache: the caller's own objects, and what earlier runs have read and compiled.
      make_probe: makes the few-shot probe that follows the run, if there is one.
    """
    cache = cache or RunCache()
    inputs = read_inputs(settings, workdir, data, cache, make_probe)
    # If the step needs more memory than a device has, this turns on `remat` or `accum_steps`.
    setup = memory.fit_or_refuse(functools.partial(add_step, inputs, cache), settings)
    if workdir:  # The trainer will write the config, and a resume must find those two keys there.
        workdir.amend(remat=setup.settings.remat, accum_steps=setup.settings.accum_steps)
        steps = setup.job.total_steps
        workdir.describe(**record.describe_run(setup.settings, inputs.data, setup.weights, steps))
    return setup


def read_inputs(
    settings: Settings,
    workdir: Workdir | None,
    data: Data | None,
    cache: RunCache,
    make_probe: MakeProbe | None = None,
) -> RunInputs:
    """Reads a run's data and its weights. The arguments are those of `set_up_run`."""
    # A task is a kind of training, such as classification or distillation.
    task = task_of(settings, cache.own)

    # The data. Opening it drops or refuses any image that is in two splits, by its `owner`'s rules.
    original = open_data(settings, cache, workdir, data)
    data_summary.log_data(settings.dataset, original, every_class=cache.is_dry_run)
    # A task may change what is trained on. Distillation, for one, adds unlabelled images.
    data = task.training_data(settings, original).replace(owner=original.owner)
    total_steps = _count_steps(settings, data)
    _require_same_data_on_hosts(data)
    # Hashes of the images that the model will have seen, and counts of leaks for the results.
    seen, leak_counts = run_splits.seen_images(data, original, workdir)
    # From here on, an image that was readable and no longer is stops the run.
    data = run_splits.watch_for_storage_outages(data, original)
    if settings.leaks != "allow":
        run_splits.require_probes_unseen(seen, getattr(make_probe, "scored", ()))

    # The weights: those of the newest checkpoint, or else fresh or published ones.
    restored = _restore(settings, workdir) if workdir else None
    if workdir and restored:
        weights = _resumed_weights(settings, task, data, workdir, restored)
        _LOG.info("Resuming after step %d of %d.", restored.step, total_steps)
    else:
        weights = _first_weights(settings, task, data, cache)
    weights = _configure_module(settings, weights)
    folder = workdir.path if workdir else None
    context = Context(total_steps, folder, cache.feature_cache, cache.is_dry_run)
    if not (restored or cache.is_dry_run):
        # A task may fit its head to the data before the first step, as the key `head_shots` asks.
        weights = task.fitted_weights(settings, data, weights, context)

    probe = make_probe(weights) if make_probe else None
    return RunInputs(task, data, weights, restored, context, leak_counts, probe)


def add_step(inputs: RunInputs, cache: RunCache, settings: Settings) -> RunSetup:
    """Makes a run's job and its training step, with the settings' `remat` and `accum_steps`."""
    task, data, weights, restored, context, leak_counts, probe = inputs
    weights = dataclasses.replace(weights, module=_executed(weights.module, settings))

    # The job is the task, bound to this data and these weights: its batches, loss and scores.
    job = task.job(settings, data, weights, context)
    rule = None
    if settings.keep_best:
        _require_known_score(settings.keep_best, job, settings.metrics)
        batches, scorer = task.scoring(settings, data, data.validation, weights, context)
        rule = BestStepRule(settings.keep_best, batches, scorer, settings.patience)
    extra = {**job.extra_results, **leak_counts}
    job = dataclasses.replace(job, extra_results=extra, best_step_rule=rule, probe=probe)

    # The training step, which compiles when it is first called. It takes the learning rates and
    # their scales as arguments, so it doesn't depend on the scale that is chosen after it.
    programs = cache.programs(job.task, settings)
    settings = dataclasses.replace(settings, backbone_lr_scale=_backbone_scale(settings, weights))
    return RunSetup(job, weights, settings, programs, restored)


def make_trial_trainer(
    settings: Settings, workdir: Workdir, cache: RunCache, data: Data, *, saves_last: bool
) -> Trainer:
    """Returns the trainer for one run of a sweep, which may not want its last weights saved."""
    setup = set_up_run(settings, workdir, data, cache)
    job = dataclasses.replace(setup.job, saves_last=saves_last)
    return Trainer(setup._replace(job=job), workdir)


def open_workdir(folder: str | Path, settings: Settings, own: UserObjects = NO_OBJECTS) -> Workdir:
    """Opens a folder, unless its run had other settings, or a user's part has since changed."""
    variant, task = start.variant_of(settings), task_of(settings, own)
    module = backbone_of(own.weights.module) if own.weights else variant
    own_task = task if own.task or settings.task else None
    own_optimizer = optimizer.REGISTERED.get(settings.optimizer)
    augmentations = {
        f"augmentation {name}": x for name, x in custom.named(settings.aug.custom).items()
    }
    definitions = {
        "model": None if module is None else module_to_json(module),
        "start": own.weights
        and f"weights {backbone_digest(own.weights.params, with_head=True)[:16]}",
        "task": own_task and text_of(own_task),
        "optimizer": own_optimizer and text_of(own_optimizer),
        "code": code_of(
            model=module and user_code(module),
            task=own_task,
            optimizer=own_optimizer,
            **augmentations,
        ),
        **{name: text_of(augmentation) for name, augmentation in augmentations.items()},
        **task.definitions(settings),
    }
    return Workdir(folder, settings, definitions)


def check_settings(settings: Settings) -> None:
    """Makes the checks that need neither the data nor the weights."""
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
    if settings.deterministic and hardware.platform() == "gpu":
        determinism.require_flag()


def task_of(settings: Settings, own: UserObjects = NO_OBJECTS) -> Task:
    """Returns the caller's own task, or else the one that the settings choose."""
    return chosen_task(settings, own.task)


def named_data(settings: Settings, own: UserObjects = NO_OBJECTS) -> Data:
    """Returns the splits as the data set names them, before their contents are looked at."""
    read = functools.partial(task_of(settings, own).data, settings, own.data)
    # A name that is no path may be a TFDS set to download, which one host does for all that share
    # its storage. The others then find it ready.
    if jax.process_count() > 1 and any(hosts.gather(not as_path(settings.dataset or ".").exists())):
        hosts.on_first(lambda: bool(read()))
    return read()


def open_data(
    settings: Settings, cache: RunCache, workdir: Workdir | None, data: Data | None = None
) -> Data:
    """Returns a run's splits, kept apart by content, with a validation split if it needs one."""
    data = data or named_data(settings, cache.own)
    if data.owner is None:
        has_begun = bool(workdir and workdir.saved.steps())
        owner = run_splits.make_owner([settings], data, cache, workdir, has_begun)
        data = run_splits.separate_splits(data, owner)
    calibrates = settings.calibrate and task_of(settings, cache.own).can_calibrate()
    return run_splits.with_validation(settings, data, calibrates=calibrates)


def _count_steps(settings: Settings, data: Data) -> int:
    """Returns the length of the run, and warns of a schedule that doesn't fit into it."""
    total = settings.total_steps or math.ceil(
        (settings.epochs or 0) * data.train.size / settings.batch
    )
    if (settings.warmup_steps or 0) > total:
        _LOG.warning("warmup_steps exceeds the run's %d, so base_lr is never reached.", total)
    if settings.decay_type == "steps":
        drops = drop_steps(settings, total)
        steps = " and ".join(map(str, drops))
        message = f"The learning rate falls tenfold at step {steps} of {total}."
        if drops[0] < max(total // 2, warmup_steps(settings, total)):
            _LOG.warning("%s That is early; see decay_epochs and warmup_steps.", message)
        else:
            _LOG.info("%s", message)
    return total


def _require_same_data_on_hosts(data: Data) -> None:
    facts = {"the data": [data.classes, data.train.fingerprint, data.test.fingerprint]}
    hosts.require_same(facts, "each needs the same data")


def _restore(settings: Settings, workdir: Workdir) -> Restored | None:
    """Reads the newest sound checkpoint, straight into the run's sharding."""
    # A linear probe hashes its frozen backbone to cache its features, so it needs the whole
    # arrays that `pmap` replicates.
    layout = LAYOUTS["pmap" if settings.method == "linear" else settings.sharding]
    return restore_newest(workdir.saved, layout.restore_sharding)


def _resumed_weights(
    settings: Settings, task: Task, data: Data, workdir: Workdir, restored: Restored
) -> Weights:
    """Returns a checkpoint's weights, unless the data has changed since it was saved."""
    name = settings.dataset
    run_splits.require_same_data(name, data, workdir, restored.record)
    weights = restored.checkpoint.weights(restored.arrays["params"])
    if not task.has_classes(weights, data):
        raise run_splits.changed_data_error(name, workdir, "the training images or classes")
    return weights


def _first_weights(settings: Settings, task: Task, data: Data, cache: RunCache) -> Weights:
    """Returns the weights that a new run starts from, with the data's pixel range."""
    weights = task.first_weights(settings, data, cache.weights)
    preprocessing = with_pixel_range(weights.preprocessing, settings.pp, (data.train, data.test))
    return dataclasses.replace(weights, preprocessing=preprocessing)


def _configure_module(settings: Settings, weights: Weights) -> Weights:
    """Gives the module the run's precision, `remat` and `scan_layers`, and checks its fields."""
    given = settings.model.overrides()
    for name, reason in advice.unused_fields(weights.module).items():
        if given.get(name):
            unused_keys.report_unused(settings, f"model.{name}", reason)
    module = _executed(weights.module, settings)
    module_to_json(module)  # A module that can't be saved is refused now.
    size = weights.preprocessing.size
    _LOG.info("%s", summary(module, train=True, params=weights.params, size=size))
    return dataclasses.replace(weights, module=module)


def _executed(module: Any, settings: Settings) -> Any:
    """Returns the module with the run's precision, `remat` and `scan_layers`."""
    return with_execution(
        module, settings.precision, remat=settings.remat, scan_layers=settings.scan_layers
    )


def _require_known_score(metric: str, job: Job, own_metrics: str | None) -> None:
    """Refuses an unknown `keep_best` before training, if the task can name its scores by then."""
    own_names = custom_metrics.named(own_metrics)
    if job.score_names:
        require_score(metric, [*job.score_names, *own_names])


def _backbone_scale(settings: Settings, weights: Weights) -> float:
    """Returns `backbone_lr_scale`. If it is unset, caps a pretrained backbone's learning rate."""
    if settings.backbone_lr_scale is not None:
        return settings.backbone_lr_scale
    is_tuned = settings.method == "full" and (settings.pretrained or settings.pretrained_dir)
    limit = family_of(weights.module).lr_limit if is_tuned else None
    if limit is None or settings.base_lr <= limit:
        return 1.0
    _LOG.info("The backbone's learning rate is held to %g; backbone_lr_scale changes that.", limit)
    return float(limit / settings.base_lr)
