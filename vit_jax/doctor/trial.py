"""The doctor's checks on a few moments of a real run: its step, its loader, and a save."""

import contextlib
import dataclasses
import functools
import math
import time
import uuid
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from vit_jax.checkpoints.saved import SavedRun
from vit_jax.config.settings import Settings
from vit_jax.data.pipeline.batch import Batch
from vit_jax.devices import hosts, parallel
from vit_jax.doctor.check import FailedError, on_all, seconds_for
from vit_jax.io import storage
from vit_jax.io.storage import Location
from vit_jax.models.backbone import is_dense, precision_of
from vit_jax.models.cost import multiply_accumulates
from vit_jax.models.summary import architecture
from vit_jax.ops import hardware
from vit_jax.ops.matmul import matmul
from vit_jax.training.learner import Learner
from vit_jax.training.loop import RunSetup
from vit_jax.training.run import named_data, set_up_run
from vit_jax.training.run_cache import RunCache
from vit_jax.training.saver import Saver

_ENOUGH_STEPS = range(5000)  # More than `seconds_for` takes.


class Trial:
    """Tries a recipe on this machine for `vit-jax doctor`.

    Each public method runs one check and returns its report. The first call sets the run up.
    """

    def __init__(self, settings: Settings, workdir: Location) -> None:
        self._settings, self._workdir = settings, workdir

    def step(self) -> str:
        """Measures the speed of training on one batch that is already on the devices."""
        speed, weights = self._settings.batch / self._step_seconds, self._run.weights
        peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
        return (
            f"{speed:,.1f} images/s at batch {self._settings.batch}"
            + (f", in {peak / 1e9:.1f} GB of a device" if peak else "")
            + f"; {architecture(weights.module, weights.params, weights.preprocessing.size)}"
        )

    def loader(self) -> str:
        """Measures how fast batches reach the devices, and compares that with the step's."""
        with self._batches() as batches:
            seconds = seconds_for(lambda: next(batches).arrays)
        ratio = self._step_seconds / seconds
        found = f"{self._settings.batch / seconds:,.0f} images/s, {ratio:.2f} times the step's"
        return f"{found}, so the devices will wait for data" if ratio < 1 else found

    def peak(self) -> str:
        """Measures the step's FLOP/s as a share of those of one large matmul."""
        weights = self._run.weights
        precision = precision_of(weights.module)
        side = 1024 if hardware.platform() == "cpu" else 8192
        matrix = jax.random.normal(jax.random.key(0), (side, side), precision)
        options: Any = hardware.compiler_options(precision)
        product = jax.jit(lambda a, b: matmul(a, b, precision), compiler_options=options)
        best = 2 * side**3 / seconds_for(lambda: product(matrix, matrix))
        found = f"a {precision} matmul does {best / 1e12:.3g} TFLOP/s on one device"
        # Other methods need part of a gradient, MAE part of the patches, and a student a teacher.
        if self._settings.method != "full" or self._settings.task_name in ("mae", "distil"):
            return found
        size = weights.preprocessing.size
        if is_dense(weights.module):
            size = self._batch.arrays["image"].shape[2:4]
        # A gradient counts as two more passes, and a multiply-accumulate as two operations.
        operations = 6 * multiply_accumulates(weights.module, weights.params, size)
        rate = operations * self._settings.batch / self._step_seconds / jax.device_count()
        return f"{found}, and the step {rate / best:.0%} of that"

    def checkpoint(self) -> str:
        """Saves in a new folder of the workdir, reads every value back, and removes the folder."""
        weights, layout = self._run.weights, self._run.programs.layout
        scratch = self._workdir / hosts.on_first(lambda: f".doctor-{uuid.uuid4().hex}")
        params, optimizer = self._learner.to_save()
        try:
            hosts.on_first(lambda: scratch.mkdir(parents=True))
            with Saver(layout) as saver:
                saved, started = SavedRun(scratch), time.perf_counter()
                model = dataclasses.replace(weights, params=params)
                saver.save(saved, 1, model, optimizer, {}, None)
                saver.wait()
            saving = time.perf_counter() - started
            state, started = layout.fetch((params, optimizer)), time.perf_counter()
            restored = saved.weights({}).params, saved.optimizer(state[1])
            restoring = time.perf_counter() - started
        finally:
            hosts.gather(None)  # Another host may still be reading.
            hosts.on_first(lambda: storage.remove(scratch))
        pairs = zip(*map(jax.tree.leaves, (state, restored)), strict=True)
        if changed := sum(not np.array_equal(*pair) for pair in pairs):
            raise FailedError(f"{changed} array(s) came back changed from {self._workdir}.")
        size = sum(x.nbytes for x in jax.tree.leaves(state))
        return (
            f"{size / 1e6:,.1f} MB saved in {saving:.1f} s and restored in {restoring:.1f} s, "
            f"in {self._workdir}"
        )

    @functools.cached_property
    def _run(self) -> RunSetup:
        settings = self._settings
        parallel.check_batch(settings.batch, settings.accum_steps, in_pairs=settings.aug.mixes)
        data = on_all(functools.partial(named_data, settings))
        return set_up_run(settings, None, data, RunCache(is_dry_run=True))

    @functools.cached_property
    def _learner(self) -> Learner:
        job, weights, settings, programs, _ = self._run
        return Learner(settings, programs, weights.params, job.total_steps, None, job.constants)

    @contextlib.contextmanager
    def _batches(self) -> Iterator[Iterator[Batch]]:
        keys, feed = self._settings, self._run.job.train
        batches = feed.training(keys.batch, keys.pp, keys.seed, _ENOUGH_STEPS, keys.aug)
        with contextlib.closing(batches):
            yield parallel.on_devices(batches, prefetch=0)

    @functools.cached_property
    def _batch(self) -> Batch:
        with self._batches() as batches:
            return on_all(batches.__next__)

    @functools.cached_property
    def _step_seconds(self) -> float:
        update = functools.partial(self._learner.update, 0, self._batch.arrays)
        seconds = seconds_for(update)
        if not math.isfinite(parallel.unreplicate(update())):
            raise FailedError("The step's loss is not finite.")
        return seconds
