"""A dry run: everything up to the first step, with no state on the devices and nothing written."""

import contextlib
import dataclasses
from pathlib import Path

import jax

from vit_jax.checkpoints.weights import parameter_count, shapes_of
from vit_jax.config.settings import Settings
from vit_jax.data.dense.loader import DenseLoader
from vit_jax.models.cost import multiply_accumulates
from vit_jax.ops import hardware
from vit_jax.training import parallel
from vit_jax.training.features import FeatureFeed
from vit_jax.training.learner import first_state
from vit_jax.training.programs import Programs
from vit_jax.training.run import check_settings, make_job
from vit_jax.training.schedule import warmup_steps
from vit_jax.training.workdir import Workdir


def plan(settings: Settings, folder: str | Path | None = None) -> str:
    """Checks the config and the data, compiles the step, and describes the run."""
    workdir = Workdir(folder, settings) if folder else None
    check_settings(settings)
    job, weights = make_job(settings, workdir)
    steps, feed, programs = job.total_steps, job.train, Programs(job.task, settings)
    if isinstance(feed, FeatureFeed):  # It would compute those of the whole split.
        first = feed.split.subset("a batch", range(min(settings.batch, feed.split.size)))
        feed = dataclasses.replace(feed, split=first)

    if isinstance(feed, DenseLoader):
        feed = feed.on_largest_canvas(settings.pp)

    batches = feed.training(settings.batch, settings.pp, settings.seed, range(1), settings.aug)
    with contextlib.closing(batches):
        (batch,) = parallel.on_devices(batches, prefetch=0)
    state, given = programs.layout.abstract(first_state(settings, programs, weights.params))
    lowered = programs.traceable_update.lower(state, programs.layout.fed(batch.arrays), given)
    memory = lowered.compile(hardware.compiler_options(settings.precision)).memory_analysis()

    share = sum(x.nbytes for x in batch.arrays.values()) // jax.device_count()
    parts = {
        "weights and optimizer state": memory.argument_size_in_bytes - share,
        "activations, gradients and other temporaries": memory.temp_size_in_bytes,
        "batches": share * (1 + settings.prefetch),
    }
    parameters = parameter_count(shapes_of(weights.params))
    canvas = batch.arrays["image"].shape[2:4] if settings.head.name else None
    arithmetic = multiply_accumulates(weights.module, weights.params, canvas)
    epochs = steps * settings.batch / job.train.split.size
    lines = [
        f"Parameters: {parameters:,}",
        f"Multiply-accumulates for an image: {arithmetic:,}",
        f"Steps: {steps:,} of {settings.batch:,} images ({epochs:.1f} epochs), "
        f"with {warmup_steps(settings, steps):,} of warm-up",
        f"Memory for each of {jax.device_count()} device(s): {_megabytes(sum(parts.values()))}",
        *(f"  {name}: {_megabytes(size)}" for name, size in parts.items()),
        f"Unreadable images in the first batch: {len(batch.unreadable)}",
        *(f"  {message}" for message in batch.unreadable[:5]),
    ]
    return "\n".join(lines)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
