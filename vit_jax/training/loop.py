"""The training loop. It serves any task, on all the local devices."""

import contextlib
import dataclasses
import logging
import math
import time
from typing import Any

import jax
import numpy as np

from vit_jax.checkpoints.weights import Weights
from vit_jax.config.settings import Settings
from vit_jax.console import progress_bar
from vit_jax.data.loader import Loader
from vit_jax.errors import UserError
from vit_jax.ops import heap
from vit_jax.tasks.task import Task
from vit_jax.training import evaluation, parallel
from vit_jax.training.monitor import Monitor, NotFiniteError, Tally
from vit_jax.training.optimizer import make_optimizer, make_schedule
from vit_jax.training.profiler import Profiler
from vit_jax.training.step import State, make_update
from vit_jax.training.workdir import Workdir

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Job:
    """What to train on, and for how long."""

    task: Task
    train: Loader
    test: Loader
    total_steps: int


class Trainer:
    """Takes a run from its newest checkpoint, or from the start, to its last step."""

    def __init__(self, settings: Settings, job: Job, weights: Weights, workdir: Workdir) -> None:
        self._settings, self._job, self._workdir = settings, job, workdir
        self._schedule = make_schedule(settings, job.total_steps)
        optimizer = make_optimizer(settings, self._schedule)
        update = make_update(job.task, optimizer, settings.accum_steps, settings.seed)
        self._update = parallel.compiled(update, settings.precision, "training")
        self._evaluate = evaluation.Evaluator(
            job.task,
            job.test,
            settings.batch_eval or settings.batch,
            skip_unreadable=True,
            precision=settings.precision,
        )
        # Only the devices keep the parameters.
        self._model = dataclasses.replace(weights, params={})
        params = parallel.replicate(weights.params)

        self._first = max(workdir.saved.steps(), default=0)
        self._record = workdir.saved.run() if self._first else {"tally": {}}
        if self._first:
            like = jax.eval_shape(optimizer.init, weights.params)
            optimizer_state = parallel.replicate(workdir.saved.optimizer(like))
        else:
            optimizer_state = jax.pmap(optimizer.init, parallel.AXIS)(params)
        self._state = State(parallel.replicate(np.int32(self._first)), params, optimizer_state)
        self._monitor = Monitor(Tally.restored(self._record["tally"]))

    def run(self) -> None:
        """Trains, and leaves the results in the workdir."""
        with self._workdir.claim(self._first):
            try:
                if self._first and not self._is_reported(self._first):
                    self._report(self._first, self._record["scalars"])
                self._take_steps()
            except NotFiniteError as error:
                raise self._diverged(error.step) from None

    def _is_reported(self, step: int) -> bool:
        if step == self._job.total_steps and not self._workdir.has_results():
            return False
        return self._workdir.has_reported(step)

    def _take_steps(self) -> None:
        settings, total = self._settings, self._job.total_steps
        steps = range(self._first, total)
        batches = self._job.train.training(settings.batch, settings.pp, settings.seed, steps)
        with (
            contextlib.closing(batches),
            contextlib.closing(Profiler(self._workdir.path, settings.profile_steps)) as profiler,
            progress_bar("Training", total, self._first) as advance,
        ):
            on_devices = self._monitor.timing(parallel.on_devices(batches, settings.prefetch))
            for step, batch in enumerate(on_devices, self._first + 1):
                self._state, loss = self._update(self._state, batch.arrays)
                saves = self._is_due(step, settings.checkpoint_every)
                periods = (settings.progress_every, settings.eval_every)
                reports = saves or step == 1 or any(self._is_due(step, n) for n in periods)
                switches = profiler.switches_after(step - self._first)
                self._monitor.record(step, loss, batch, wait=reports or switches)
                if switches:
                    profiler.switch()
                    self._monitor.restart_clock()
                advance()
                if reports:
                    scalars = self._monitor.scalars() | {"lr": float(self._schedule(step - 1))}
                    if saves:
                        self._save(step, scalars)
                    self._report(step, scalars)
                    self._monitor.restart_clock()

    def _is_due(self, step: int, period: int) -> bool:
        return step == self._job.total_steps or (period > 0 and step % period == 0)

    def _save(self, step: int, scalars: dict[str, float]) -> None:
        state = parallel.unreplicate(self._state)
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(state)):
            raise NotFiniteError(step)
        record = {
            "train_split": self._job.train.split.name,
            "test_split": self._job.test.split.name,
            "fingerprint": self._job.train.split.fingerprint,
            "scalars": scalars,
            "tally": dataclasses.asdict(self._monitor.tally),
        }
        weights = dataclasses.replace(self._model, params=state.params)
        heap.release_freed_memory()
        self._workdir.saved.save(step, weights, state.optimizer, record)
        heap.release_freed_memory()

    def _report(self, step: int, scalars: dict[str, float]) -> None:
        """Logs a step, and evaluates if that is due. Saving comes first, so a kill loses little."""
        devices, total = jax.local_device_count(), self._job.total_steps
        loss = f"loss {scalars['train_loss']:.4f}" if "train_loss" in scalars else "no images"
        line = f"Step {step}/{total}: {loss}, lr {scalars['lr']:.3g}"
        if speed := scalars.get("images_per_second"):
            line += f", {speed:.1f} images/s, {scalars['data_wait_fraction']:.1%} waiting for data"
        _LOG.info("%s", line)
        if not self._is_due(step, self._settings.eval_every):
            self._workdir.report(step, scalars)
            return

        started = time.perf_counter()
        metrics = self._evaluate(self._state.params)
        if not math.isfinite(metrics["loss"]):
            raise NotFiniteError(step)
        speed = metrics["examples"] / (time.perf_counter() - started) / devices
        _LOG.info("Step %d/%d: %s", step, total, evaluation.describe(metrics))
        if step == total:
            self._workdir.finish(self._results(metrics))
        scalars = scalars | self._job.task.scalars(metrics) | {"img_sec_core_test": speed}
        self._workdir.report(step, scalars)
        self._workdir.draw()

    def _results(self, metrics: dict[str, float]) -> dict[str, Any]:
        tally = self._monitor.tally
        if tally.unreadable:
            _LOG.warning("Training skipped %d unreadable image(s).", len(tally.unreadable))
        return metrics | {
            "train_images_per_second": tally.images_per_second,
            "train_data_wait_fraction": tally.wait_fraction,
            "train_images_skipped": len(tally.unreadable),
        }

    def _diverged(self, bad_step: int) -> UserError:
        """A checkpoint is saved before its weights' loss is known, so the newest may be bad."""
        saved = self._workdir.saved
        if bad_step in saved.steps():
            saved.delete(bad_step)
        good = saved.steps()
        kept = f"the checkpoint of step {good[-1]} is kept" if good else "no checkpoint was saved"
        return UserError(
            f"The loss is not finite after step {bad_step}, so the run has stopped, and {kept}; "
            "try a lower --config.base_lr in a new workdir."
        )
