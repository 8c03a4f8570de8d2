"""Implements `--dry_run`, which sets a run up and compiles its step, but does not train."""

import contextlib
import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax

from vit_jax.config.settings import Settings
from vit_jax.data.pipeline.loader import Feed, Loader
from vit_jax.data.source import problem_of
from vit_jax.devices import program_costs
from vit_jax.devices.target import Target
from vit_jax.errors import UserError
from vit_jax.io.files import cache_folder
from vit_jax.io.outputs import writing_file
from vit_jax.io.storage import Location, as_path
from vit_jax.models.backbone import is_dense
from vit_jax.models.cost import multiply_accumulates
from vit_jax.models.params.tree import parameter_count, shapes_of
from vit_jax.names import safe_message
from vit_jax.optim.schedule import warmup_steps
from vit_jax.tasks.classification.features import FeatureFeed
from vit_jax.tasks.start import Data
from vit_jax.training import memory
from vit_jax.training.loop import RunSetup
from vit_jax.training.memory import SizedStep, megabytes
from vit_jax.training.run import add_step, check_settings, open_data, open_workdir, read_inputs
from vit_jax.training.run_cache import RunCache
from vit_jax.visualize.examples import SHOWN, draw_examples
from vit_jax.weights.weights import Weights


class Report(NamedTuple):
    """What a dry run found: as lines of text, and as the figures that `--json` prints."""

    lines: list[str]
    figures: dict[str, Any]


def plan(
    settings: Settings,
    folder: str | Path | None = None,
    sheet: Location | None = None,
    *,
    overwrite: bool = False,
    target: Target | None = None,
) -> Report:
    """Checks the config and the data, compiles the step, and describes the run.

    It draws some training images in `sheet`, or else in the cache. Only with `overwrite` does the
    sheet replace a file that is not an earlier sheet. A `target` must be standing in already.
    """
    workdir = open_workdir(folder, settings) if folder else None
    check_settings(settings)
    places = (as_path(x) for x in (settings.dataset, settings.image_folder) if x and sheet)
    inputs = [place for place in places if place.is_dir()]
    path = sheet or cache_folder() / "examples.png"
    with writing_file(path, "sheet", overwrite=overwrite or not sheet, inputs=inputs) as scratch:
        cache = RunCache(is_dry_run=True)
        data = open_data(settings, cache, workdir)
        limit = target.usable_bytes if target else memory.device_limit()
        size = functools.partial(memory.size_step, target=target)
        set_up = functools.partial(add_step, read_inputs(settings, workdir, data, cache), cache)
        setup, step, fits = memory.fit_to_memory(set_up, settings, limit or 2**63, size)
        if not step:
            raise UserError(f"{memory.shortfall(step, limit or 0)}, so it can't be compiled.")

        lines, figures = _describe(setup, step, data)
        if limit:
            figures |= {"fits": fits, "usable_bytes_per_device": limit}
            lines.append(
                f"It {'fits' if fits else 'does not fit'} in the {megabytes(limit)} that JAX takes "
                f"of a device, with remat={setup.settings.remat} and "
                f"accum_steps={setup.settings.accum_steps}."
            )
        if target:
            more = _describe_costs(setup, step, target)
            lines, figures = lines + more.lines, figures | more.figures
        if _draw(settings, setup.job.train, data, setup.weights, scratch):
            lines.append(f"Examples, as the model will see them: {path}")
        elif sheet:
            raise UserError("This task's batches can't be drawn, so leave out --sheet.")
    return Report([*map(safe_message, lines)], figures)


def _describe(setup: RunSetup, step: SizedStep, data: Data) -> Report:
    """Describes the model, the run's length and its memory."""
    job, weights, settings, steps = setup.job, setup.weights, setup.settings, setup.job.total_steps
    parameters = parameter_count(shapes_of(weights.params))
    canvas: Any = step.canvas if is_dense(weights.module) else weights.preprocessing.size
    arithmetic = multiply_accumulates(weights.module, weights.params, canvas)
    epochs = steps * settings.batch / job.train.split.size
    lines = [
        f"Parameters: {parameters:,}",
        f"Multiply-accumulates for an image: {arithmetic:,}",
        f"Steps: {steps:,} of {settings.batch:,} images ({epochs:.1f} epochs), "
        f"with {warmup_steps(settings, steps):,} of warm-up",
        f"Memory for each of {jax.device_count()} device(s): {megabytes(step.bytes_per_device)}",
        *(f"  {name}: {megabytes(size)}" for name, size in step.parts.items()),
        f"Unreadable images in the first batch: {len(step.unreadable)}",
        *(f"  {message}" for message in step.unreadable[:5]),
        f"Training images left out as copies of scored ones: {data.owner.left_out}",
    ]
    figures = {
        "parameters": parameters,
        "multiply_accumulates_per_image": arithmetic,
        "steps": steps,
        "batch": settings.batch,
        "devices": jax.device_count(),
        "remat": settings.remat,
        "accum_steps": settings.accum_steps,
        "bytes_per_device": step.bytes_per_device,
        "temporary_bytes_per_device": step.temporary_bytes,
    }
    return Report(lines, figures)


def _describe_costs(setup: RunSetup, step: SizedStep, target: Target) -> Report:
    """Describes the work of one step on one of the target's GPUs."""
    kernels = program_costs.kernels_of(step.program.as_text() or "")
    count = sum(kernel.times for kernel in kernels)
    written = sum(kernel.times * kernel.bytes_written for kernel in kernels)
    update, arguments, _ = memory.first_step(setup)
    operations = 2 * program_costs.multiplies_in(jax.make_jaxpr(update)(*arguments).jaxpr)
    matmul_seconds, traffic_seconds = operations / target.gpu.flops, 2 * written / target.bandwidth
    lines = [
        f"For one step on each {target.gpu.name_in_xla}, with XLA's attention in place of cuDNN's:",
        f"  kernels: {count:,}, which write {megabytes(written)}",
        f"  least time for the matmuls, at the peak for bfloat16: {1e3 * matmul_seconds:.3g} ms",
        f"  least time to write those bytes and read them once: {1e3 * traffic_seconds:.3g} ms",
        "These are the compiler's figures, and not measurements. Nothing ran on a GPU.",
    ]
    figures = {
        "target": target.gpu.name_in_xla,
        "source": "the compiler's figures, and not measurements",
        "kernels": count,
        "bytes_written": written,
        "least_matmul_seconds": matmul_seconds,
        "least_traffic_seconds": traffic_seconds,
    }
    return Report(lines, figures)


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
