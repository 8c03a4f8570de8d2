"""Implements `--dry_run`, which sets a run up and compiles its step, but does not train."""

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
from vit_jax.tasks.start import Data
from vit_jax.training.learner import first_state
from vit_jax.training.loop import RunSetup
from vit_jax.training.run import check_settings, open_data, open_workdir, set_up_run
from vit_jax.training.run_cache import RunCache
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
        cache = RunCache(is_dry_run=True)
        data = open_data(settings, cache, workdir)
        setup = set_up_run(settings, workdir, data, cache)
        lines = _describe(setup, data)
        if _draw(settings, setup.job.train, data, setup.weights, scratch):
            lines.append(f"Examples, as the model will see them: {path}")
        elif sheet:
            raise UserError("This task's batches can't be drawn, so leave out --sheet.")
    return safe_message("\n".join(lines))


def _describe(setup: RunSetup, data: Data) -> list[str]:
    job, weights, settings, steps = setup.job, setup.weights, setup.settings, setup.job.total_steps
    update, arguments, batch = first_step(setup)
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


def first_step(setup: RunSetup) -> tuple[Any, Any, Batch]:
    """Returns the training step, the arguments to lower it with, and the run's largest batch."""
    job, weights, settings, programs, _ = setup
    feed = job.train.largest_batch(settings.batch, settings.pp)
    batches = feed.training(settings.batch, settings.pp, settings.seed, range(1), settings.aug)
    with contextlib.closing(batches):
        (batch,) = parallel.on_devices(batches, prefetch=0)
    state, constants = first_state(settings, programs, weights.params)
    constants = constants._replace(frozen=constants.frozen | job.constants)
    state, constants = programs.layout.abstract((state, constants))
    return programs.traceable_update, (state, programs.layout.fed(batch.arrays), constants), batch


def _draw(settings: Settings, feed: Feed, data: Data, weights: Weights, path: Path) -> bool:
    """Draws some training images, or returns False if the task's batches are of its own kind."""
    if isinstance(feed, FeatureFeed):
        batches = Loader(feed.split, weights.preprocessing).evaluation(min(SHOWN, feed.split.size))
    else:
        batches = feed.training(SHOWN, settings.pp, settings.seed, range(1), settings.aug)
    with contextlib.closing(batches):
        batch = next(batches).arrays
    if "image" not in batch or not batch.keys() & {"label", "labels"}:
        return False
    problem = problem_of(data.dataset)
    sheet = draw_examples(batch, data.classes, problem, settings.aug, weights.preprocessing)
    sheet.save(path, "PNG")
    return True


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
