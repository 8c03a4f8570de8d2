"""A dry run: everything up to the first step, with no state on the devices and no workdir."""

import contextlib
from pathlib import Path
from typing import Any

import jax

from vit_jax.config.settings import Settings
from vit_jax.data.pipeline.batch import Batch
from vit_jax.data.pipeline.loader import Feed, Loader
from vit_jax.data.source import problem_of
from vit_jax.devices import parallel
from vit_jax.errors import UserError
from vit_jax.io.files import cache_folder
from vit_jax.io.outputs import writing_file
from vit_jax.io.storage import Location, as_path
from vit_jax.models.backbone import is_dense
from vit_jax.models.cost import multiply_accumulates
from vit_jax.models.params.tree import parameter_count, shapes_of
from vit_jax.names import safe_message
from vit_jax.ops import hardware
from vit_jax.optim.schedule import warmup_steps
from vit_jax.tasks.classification.features import FeatureFeed
from vit_jax.tasks.job import Job
from vit_jax.tasks.start import Data
from vit_jax.training.compiled_steps import Programs
from vit_jax.training.learner import first_state
from vit_jax.training.reuse import Reuse
from vit_jax.training.run import check_settings, make_job, open_data, open_workdir
from vit_jax.visualize.examples import SHOWN, draw_examples
from vit_jax.weights.weights import Weights


def plan(
    settings: Settings,
    folder: str | Path | None = None,
    sheet: Location | None = None,
    *,
    overwrite: bool = False,
) -> str:
    """Checks the config and the data, compiles the step, and describes the run.

    It draws some training images in `sheet`, or else in the cache. Only with `overwrite` does the
    sheet replace a file that is not an earlier sheet.
    """
    workdir = open_workdir(folder, settings) if folder else None
    check_settings(settings)
    places = (as_path(x) for x in (settings.dataset, settings.image_folder) if x and sheet)
    inputs = [place for place in places if place.is_dir()]
    path = sheet or cache_folder() / "examples.png"
    with writing_file(path, "sheet", overwrite=overwrite or not sheet, inputs=inputs) as scratch:
        reuse = Reuse(is_dry=True)
        data = open_data(settings, reuse, workdir)
        job, weights = make_job(settings, workdir, data, reuse)
        lines = _describe(settings, data, job, weights)
        if _draw(settings, job.train, data, weights, scratch):
            lines.append(f"Examples, as the model will see them: {path}")
        elif sheet:
            raise UserError("This task's batches can't be drawn, so leave out --sheet.")
    return safe_message("\n".join(lines))


def _describe(settings: Settings, data: Data, job: Job, weights: Weights) -> list[str]:
    steps, (update, arguments, batch) = job.total_steps, first_step(settings, job, weights)
    program = update.lower(*arguments).compile(hardware.compiler_options(settings.precision))
    memory = program.memory_analysis()

    share = sum(x.nbytes for x in batch.arrays.values()) // jax.device_count()
    parts = {
        "weights and optimizer state": memory.argument_size_in_bytes - share,
        "activations, gradients and other temporaries": memory.temp_size_in_bytes,
        "batches": share * (1 + settings.prefetch),
    }
    parameters = parameter_count(shapes_of(weights.params))
    canvas = (
        batch.arrays["image"].shape[2:4] if is_dense(weights.module) else weights.preprocessing.size
    )
    arithmetic = multiply_accumulates(weights.module, weights.params, canvas)
    epochs = steps * settings.batch / job.train.split.size
    return [
        f"Parameters: {parameters:,}",
        f"Multiply-accumulates for an image: {arithmetic:,}",
        f"Steps: {steps:,} of {settings.batch:,} images ({epochs:.1f} epochs), "
        f"with {warmup_steps(settings, steps):,} of warm-up",
        f"Memory for each of {jax.device_count()} device(s): {_megabytes(sum(parts.values()))}",
        *(f"  {name}: {_megabytes(size)}" for name, size in parts.items()),
        f"Unreadable images in the first batch: {len(batch.unreadable)}",
        *(f"  {message}" for message in batch.unreadable[:5]),
        f"Training images left out as copies of scored ones: {data.owner.left_out}",
    ]


def first_step(settings: Settings, job: Job, weights: Weights) -> tuple[Any, Any, Batch]:
    """The update, arguments to lower it with, and the batch among them, which is the largest."""
    feed = job.train.largest_batch(settings.batch, settings.pp)
    programs = Programs(job.task, settings)
    batches = feed.training(settings.batch, settings.pp, settings.seed, range(1), settings.aug)
    with contextlib.closing(batches):
        (batch,) = parallel.on_devices(batches, prefetch=0)
    state, given = first_state(settings, programs, weights.params)
    given = given._replace(frozen=given.frozen | job.constants)
    state, given = programs.layout.abstract((state, given))
    return programs.traceable_update, (state, programs.layout.fed(batch.arrays), given), batch


def _draw(settings: Settings, feed: Feed, data: Data, weights: Weights, path: Path) -> bool:
    """False for a task whose batches are of its own kind."""
    if isinstance(feed, FeatureFeed):
        batches = Loader(feed.split, weights.preprocessing).evaluation(min(SHOWN, feed.split.size))
    else:
        batches = feed.training(SHOWN, settings.pp, settings.seed, range(1), settings.aug)
    with contextlib.closing(batches):
        batch = next(batches).arrays
    if "image" not in batch or not batch.keys() & {"label", "labels"}:
        return False
    meaning = data.classes, problem_of(data.dataset), settings.aug, weights.preprocessing
    draw_examples(batch, *meaning).save(path, "PNG")
    return True


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
