"""The training loop. It serves any task, on all the devices of all the hosts.

Every host takes the same path through it and saves its own shares. The first writes all the rest.
"""

import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from vit_jax.config.settings import Settings
from vit_jax.data import sample_hashes
from vit_jax.devices import hosts, parallel
from vit_jax.errors import DivergedError, StoppedError
from vit_jax.io.console import progress_bar
from vit_jax.tasks.job import Job
from vit_jax.training import evaluation
from vit_jax.training.best import Best
from vit_jax.training.collapse import CollapseWatch
from vit_jax.training.compiled_steps import Programs
from vit_jax.training.learner import Learner
from vit_jax.training.logging.profiler import Profiler
from vit_jax.training.monitor import Monitor, NotFiniteError, Tally
from vit_jax.training.outcome import Outcome
from vit_jax.training.run_splits import label_fingerprints
from vit_jax.training.saver import Saver
from vit_jax.training.workdir import Workdir
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)


class Trainer:
    """Takes a run from its newest checkpoint, or from the start, to its last step."""

    def __init__(
        self, settings: Settings, job: Job, weights: Weights, workdir: Workdir, programs: Programs
    ) -> None:
        self._settings, self._job, self._workdir = settings, job, workdir
        self._outcome = Outcome(job, weights, programs, settings.batch_eval or settings.batch)
        self._saver = Saver(programs.layout, before=workdir.flush)
        periods = (settings.eval_every, settings.batch)
        self._best = job.choice and Best(
            job, self._outcome, programs.layout, self._saver, workdir, *periods
        )
        every = settings.fewshot.every
        self._probe_every = settings.eval_every if every is None else every

        self._first = max(workdir.saved.steps(), default=0)
        self._record = workdir.saved.run() if self._first else {"tally": {}}
        self._scaling = workdir.saved.scaling() if self._first else job.scaling
        self.total_steps = self._first if self._record.get("is_last") else job.total_steps
        self._splits = {
            "train_split": job.train.split.name,
            "test_split": job.test.split.name,
            "fingerprint": job.train.split.fingerprint,
            "test_fingerprint": job.test.split.fingerprint,
            "label_fingerprints": label_fingerprints(job.train.split, job.test.split),
            "train_size": job.train.split.size,
            "marks": self._record.get("marks") or sample_hashes.marks_of(job.train.split),
        }
        self._learner = Learner(
            settings,
            programs,
            weights.params,
            job.total_steps,
            self._first,
            workdir.saved.optimizer,
            job.constants,
        )
        self._watch = CollapseWatch(**self._record.get("watch", {"chance": job.chance_loss}))
        tally = Tally.restored(self._record["tally"])
        self._monitor = Monitor(tally, self._watch.observe, job.train.split.size)

    def run(self) -> None:
        """Trains, and leaves the results in the workdir. SIGTERM and Ctrl-C save and end it."""
        with contextlib.ExitStack() as stack:
            hosts.on_first(lambda: stack.enter_context(self._workdir.claim(self._first)))
            if 0 < self._first < self.total_steps:
                hosts.on_first(self._workdir.reopen)
            hosts.on_first(self._workdir.saved.tidy)
            if self._best:
                hosts.on_first(self._best.tidy)
            should_stop = stack.enter_context(hosts.catching_sigterm())
            stack.enter_context(self._saver)
            try:
                if self._first and not hosts.on_first(lambda: self._is_reported(self._first)):
                    self._report(self._first, self._record["scalars"])
                self._take_steps(should_stop)
            except NotFiniteError as error:
                with contextlib.suppress(NotFiniteError):
                    self._saver.wait()
                raise DivergedError(hosts.on_first(partial(self._diverged, error.step))) from None

    def _is_reported(self, step: int) -> bool:
        if step == self.total_steps and not self._workdir.has_results():
            return False
        return self._workdir.has_reported(step)

    def _take_steps(self, should_stop: Callable[[int], bool]) -> None:
        settings, total = self._settings, self.total_steps
        batches = self._job.train.training(
            settings.batch, settings.pp, settings.seed, range(self._first, total), settings.aug
        )
        traced = settings.profile_steps if hosts.is_first() else 0
        with (
            contextlib.closing(batches),
            contextlib.closing(Profiler(self._workdir.path, traced)) as profiler,
            progress_bar("Training", total, self._first) as advance,
        ):
            on_devices = self._monitor.timing(parallel.on_devices(batches, settings.prefetch))
            for step, batch in enumerate(on_devices, self._first + 1):
                loss = self._learner.update(step - 1, batch.arrays)
                stops = should_stop(step) and step < total
                saves = stops or self._is_due(step, settings.checkpoint_every)
                chooses = self._best and self._is_due(step, self._best.period)
                periods = (settings.progress_every, settings.eval_every, self._probe_every)
                reports = step == 1 or any(self._is_due(step, n) for n in periods)
                reports = bool(reports or saves or chooses)
                switches = profiler.switches_after(step - self._first)
                self._monitor.record(
                    step, loss, batch, wait=reports or switches, terms=self._learner.terms
                )
                if switches:
                    profiler.switch()
                    self._monitor.restart_clock()
                advance()
                if reports:
                    self._saver.check()
                    scalars = self._monitor.scalars() | {"lr": float(self._learner.lr[step - 1])}
                    scalars |= self._watch.flags() | (self._choose(step) if chooses else {})
                    stops = stops and step < self.total_steps
                    if step == self.total_steps:
                        self._monitor.require_trained(step - self._first)
                        self._scaling = self._outcome.calibrated(step, self._learner.model())
                        saves = self._job.saves_last
                    if saves:
                        self._save(step, scalars)
                    if stops:  # The step is reported on resuming, since an evaluation may be due.
                        self._saver.wait()
                        raise StoppedError(f"Saved step {step}; the same command resumes from it.")
                    self._report(step, scalars)
                    if step == self.total_steps:
                        break
                    self._monitor.restart_clock()

    def _choose(self, step: int) -> dict[str, float]:
        """Scores the validation split, which may make this step the last."""
        assert self._best
        scalars = self._best.observe(step, self._learner.model(), self._splits)
        if step < self.total_steps and self._best.is_out_of_patience(step):
            _LOG.info("The validation score has stopped improving, so the run ends here.")
            self.total_steps = step
        return scalars

    def _is_due(self, step: int, period: int) -> bool:
        return step == self.total_steps or (period > 0 and step % period == 0)

    def _save(self, step: int, scalars: dict[str, float]) -> None:
        tally = self._monitor.tally
        self._monitor.note_unreadable(itertools.chain(*hosts.gather(tally.unreadable)))
        record = self._splits | {
            "is_last": step == self.total_steps,
            "scalars": scalars,
            "tally": dataclasses.asdict(tally),
            "watch": dataclasses.asdict(self._watch),
        }
        params, optimizer = self._learner.to_save()
        weights, keep = self._outcome.weights(params), dataclasses.replace(self._watch).to_keep
        self._saver.save(self._workdir.saved, step, weights, optimizer, record, self._scaling, keep)

    def _report(self, step: int, scalars: dict[str, float]) -> None:
        """Logs a step, and evaluates if that is due. Saving comes first, so a kill loses little."""
        devices, total = jax.device_count(), self.total_steps
        loss = f"loss {scalars['train_loss']:.4f}" if "train_loss" in scalars else "no images"
        line = f"Step {step}/{total}: {loss}, lr {scalars['lr']:.3g}"
        if speed := scalars.get("images_per_second"):
            line += f", {speed:.1f} images/s, {scalars['data_wait_fraction']:.1%} waiting for data"
        _LOG.info("%s", line)
        probed = {}
        if self._job.probe and self._is_due(step, self._probe_every):
            probed = self._job.probe(self._learner.model())
        scalars = scalars | probed
        if not self._is_due(step, self._settings.eval_every):
            hosts.on_first(lambda: self._workdir.report(step, scalars))
            return

        started = time.perf_counter()
        scoring = self._job.test, self._job.scorer
        metrics = self._outcome.scores(step, self._learner.model(), self._scaling, *scoring)
        speed = metrics["examples"] / (time.perf_counter() - started) / devices
        _LOG.info("Step %d/%d: %s", step, total, evaluation.describe(metrics | {**self._job.notes}))
        if step == total:
            self._saver.wait()  # Results say that the run has ended, so its model must be whole.
            hosts.on_first(
                lambda: evaluation.write_classes(self._outcome.table, self._workdir.path)
            )
            results = metrics | probed | (self._best.results(step, metrics) if self._best else {})
            hosts.on_first(lambda: self._workdir.finish(self._results(results)))
        scalars = scalars | self._job.task.scalars(metrics) | {"img_sec_core_test": speed}
        hosts.on_first(lambda: self._workdir.report(step, scalars))
        hosts.on_first(self._workdir.draw)

    def _results(self, metrics: dict[str, float]) -> dict[str, Any]:
        tally, is_early = self._monitor.tally, self.total_steps < self._job.total_steps
        notes = dict(self._job.notes)
        if tally.damaged:
            _LOG.warning("Training skipped %d unreadable image(s).", len(tally.damaged))
        if copied := len(tally.unreadable) - len(tally.damaged):
            _LOG.info("Training left out the copies of %d held-out image(s).", copied)
            notes["train_copies_left_out"] = notes.get("train_copies_left_out", 0) + copied
        return {
            **metrics,
            **notes,
            **self._watch.flags(),
            **({"stopped_at_step": self.total_steps} if is_early else {}),
            "train_images_per_second": tally.images_per_second,
            "train_data_wait_fraction": tally.wait_fraction,
            "train_images_skipped": len(tally.damaged),
        }

    def _diverged(self, bad_step: int) -> str:
        """A checkpoint is saved before its weights' loss is known, so the newest may be bad."""
        saved = self._workdir.saved
        if bad_step in saved.steps():
            saved.delete(bad_step)
        good = saved.steps()
        kept = f"the checkpoint of step {good[-1]} is kept" if good else "no checkpoint was saved"
        return (
            f"The loss is not finite after step {bad_step}, so the run has stopped, and {kept}; "
            "try a lower --config.base_lr in a new workdir."
        )
