"""Turns `--minutes` into a number of steps, by timing the run's own compiled steps.

The steps that are timed change nothing, and the run reuses their programs and any cached maps.
"""

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax

from vit_jax.data.dense import canvas
from vit_jax.data.pipeline.batch import Batch
from vit_jax.data.pipeline.batching import Batches
from vit_jax.devices import parallel
from vit_jax.finetuning.choices import FEWEST_STEPS
from vit_jax.models.params.tree import parameter_count, shapes_of
from vit_jax.tasks.dense.frozen import MapFeed
from vit_jax.training.learner import Learner
from vit_jax.training.loop import RunSetup

_SAVED_PER_SECOND = 25e6  # Parameters, for a checkpoint that is hashed, written and read.
_SECONDS_TO_END = 3.0  # For the second set-up, the intervals and the curves.


class _Pass(NamedTuple):
    """The time of some batches. The first of each shape is counted as compiling."""

    seconds_each: float
    seconds_compiling: float
    shapes: int
    batches: int
    map_bytes: int  # Of one image's cached maps.


@dataclasses.dataclass(frozen=True)
class Speed:
    """The seconds that the parts of a run take.

    Attributes:
      step: one training step, if a frozen backbone's maps are in the cache.
      scoring: scoring one image, with that proviso.
      maps: computing one image's maps.
      compiling: all the compiling that is still to do.
      saving: writing one checkpoint.
      cached_images: is no time, but the number of images whose maps fit in the cache.
      computed_images: the number whose maps the timing has left there.
    """

    step: float
    scoring: float
    maps: float
    compiling: float
    saving: float
    cached_images: float
    computed_images: int


def measure(setup: RunSetup, seconds: float) -> Speed:
    """Times a run's training and evaluation. `seconds` is the length of the whole run."""
    job, weights, settings, programs, _ = setup
    learner = Learner(settings, programs, weights.params, 1, None, job.constants)
    params = programs.layout.place(weights.params)
    scored = job.best_step_rule.feed if job.best_step_rule else job.test
    size = parallel.evaluation_batch(settings.batch_eval or settings.batch, scored.split.size)

    def train(count: int, limit: float) -> _Pass:
        arguments = settings.batch, settings.pp, settings.seed, range(count), settings.aug
        return _time(job.train.training(*arguments), lambda x: learner.update(0, x.arrays), limit)

    def score(batch: Batch) -> object:
        arrays = programs.layout.fed(batch.arrays)
        return programs.scores(params, arrays)

    caches = isinstance(job.train, MapFeed)
    cold = train(100_000, min(seconds / 40, 20) * (3 if caches else 1))
    warm = train(cold.batches, math.inf) if caches else cold
    _time(scored.evaluation(size), score, 0, fewest=0)
    scoring = _time(scored.evaluation(size), score, 0, fewest=0)

    # Tiny sets repeat their images, so only the first epoch of the cold pass computed maps.
    computed = min(cold.batches * settings.batch, job.train.split.size * (1 + settings.pp.flip))
    extra = max(cold.seconds_each - warm.seconds_each, 0) * cold.batches
    scenes = getattr(job.train.split, "scenes", ())
    canvases = len(canvas.group_by_canvas((x.size for x in scenes), weights.preprocessing.limits))
    # Each other canvas compiles a training step, and an evaluation step that takes half as long.
    programs_left = max(canvases - cold.shapes, 0) + max(canvases - 1, 1) / 2
    return Speed(
        step=warm.seconds_each,
        scoring=scoring.seconds_compiling / size,  # It was compiled by the pass before.
        maps=extra / computed,
        compiling=programs_left * cold.seconds_compiling / cold.shapes,
        saving=parameter_count(shapes_of(weights.params)) / _SAVED_PER_SECOND,
        cached_images=settings.cache_mb * 1e6 / cold.map_bytes if caches else math.inf,
        computed_images=computed if caches else 0,
    )


def seconds_for(steps: int, setup: RunSetup, speed: Speed, validations: int, runs: int) -> float:
    """Returns how long `runs` trainings of so many steps take, with their evaluations."""
    job, settings = setup.job, setup.settings
    held = job.best_step_rule.feed.split.size if job.best_step_rule else 0
    # The start is scored too. Each best step is saved, and calibrated in another pass.
    scored = job.test.split.size + held * (validations + 1) * (1 + settings.calibrate)
    each = steps * speed.step + scored * speed.scoring + (2 * validations + 2) * speed.saving

    views, draws = job.train.split.size * (1 + settings.pp.flip), runs * steps * settings.batch
    missing = max(1 - max(speed.cached_images - 2 * held, 0) / views, 0)
    computed = min(draws, views) + max(draws - views, 0) * missing - speed.computed_images
    maps = (max(computed, 0) + held + job.test.split.size) * speed.maps
    return runs * (each + _SECONDS_TO_END) + maps + speed.compiling


def steps_within(seconds: float, duration: Callable[[int], float]) -> int:
    """Returns the most steps whose `duration` fits in some seconds, or else `FEWEST_STEPS`."""
    low, high = FEWEST_STEPS, 10**7
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if duration(middle) <= seconds else (low, middle - 1)
    return low


def _time(batches: Batches, run: Callable[[Batch], object], limit: float, fewest: int = 3) -> _Pass:
    """Runs batches until at least `fewest` have been timed, and have taken `limit` seconds."""
    timed, compiling, shapes, map_bytes = list[float](), 0.0, set(), 0
    with contextlib.closing(batches):
        started = time.perf_counter()
        for batch in parallel.on_devices(batches, prefetch=0):
            jax.block_until_ready(run(batch))
            taken, started = time.perf_counter() - started, time.perf_counter()
            if (shape := tuple(x.shape for x in batch.arrays.values())) in shapes:
                timed.append(taken)
            else:
                compiling += taken
                shapes.add(shape)
            maps = [x for name, x in batch.arrays.items() if name.startswith("map")]
            map_bytes = max(map_bytes, sum(x.nbytes for x in maps) // batch.arrays["mask"].size)
            if len(timed) >= fewest and sum(timed) >= limit:
                break
    each = statistics.fmean(timed[len(timed) > 2 :]) if timed else compiling  # The first is slow.
    return _Pass(each, compiling, len(shapes), len(timed) + len(shapes), map_bytes)
