"""The training loop. It serves any task, on all the devices of all the hosts.

Every host takes the same path through it, and saves its own shards. The first host writes the rest:
`hosts.on_first` runs a function there alone, and gives every host its result.
"""

import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax

from vit_jax.config.settings import Settings
from vit_jax.devices import hosts, parallel
from vit_jax.errors import DivergedError, StoppedError
from vit_jax.io.console import progress_bar
from vit_jax.metrics.intervals import INTERVALS, intervals_of, resampled_scores
from vit_jax.metrics.scorer import Scorer
from vit_jax.models.params.tree import Params
from vit_jax.tasks.job import Job
from vit_jax.training import evaluation, run_splits
from vit_jax.training.best import BestStep
from vit_jax.training.collapse import CollapseWatch
from vit_jax.training.compiled_steps import CompiledSteps
from vit_jax.training.evaluator import RunEvaluator
from vit_jax.training.learner import Learner
from vit_jax.training.logging.curve_rows import schedule_to_json
from vit_jax.training.logging.metrics_file import RATES_FILE
from vit_jax.training.logging.profiler import Profiler
from vit_jax.training.monitor import Monitor, NotFiniteError, Tally
from vit_jax.training.resume import Restored
from vit_jax.training.saver import Saver
from vit_jax.training.workdir import Workdir
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)


class RunSetup(NamedTuple):
    """All that a run needs for its next step. `restored` is None unless the run resumes.

    `programs` has the compiled steps, and in `layout` how the arrays are sharded over the devices.
    """

    job: Job
    weights: Weights
    settings: Settings
    programs: CompiledSteps
    restored: Restored | None


class Trainer:
    """Takes a run from its newest checkpoint, or from the start, to its last step.

    Steps are counted from 1, so step n is the state after n updates.

    Attributes:
      total_steps: the last step, which `patience` may bring forward.
    """

    def __init__(self, setup: RunSetup, workdir: Workdir) -> None:
        job, weights, settings, programs, restored = setup
        self._settings, self._job, self._workdir = settings, job, workdir
        self._start = restored.step if restored else 0
        # What `_save` stored as JSON beside the arrays.
        self._record = record = restored.record if restored else {}
        # The calibration or the regression's units that are applied to the head's outputs.
        self._head_scaling = restored.checkpoint.head_scaling() if restored else job.scaling
        self.total_steps = self._start if record.get("is_last") else job.total_steps
        every = settings.fewshot.every
        self._probe_every = settings.eval_every if every is None else every
        # The fingerprints of the splits, which a resume compares.
        self._splits = run_splits.splits_to_json(job.train.split, job.test.split, record)

        self._saver = Saver(programs.layout, before_save=workdir.flush)
        self._evaluator = RunEvaluator(
            job, weights, programs, settings.batch_eval or settings.batch
        )
        self._best = job.best_step_rule and BestStep(
            settings, job, self._evaluator, programs.layout, self._saver, workdir
        )
        # The job's constants are arrays that the step reads and never trains, such as a teacher's.
        self._learner = Learner(
            settings, programs, weights.params, job.total_steps, restored, job.constants
        )
        workdir.attach(RATES_FILE, schedule_to_json(self._learner.lr))
        # It notices if the loss climbs back to that of guessing.
        self._collapse = CollapseWatch(**record.get("watch", {"chance": job.chance_loss}))
        # The time taken and the images skipped so far, which are kept across resumes.
        tally = Tally.restored(record.get("tally", {}))
        self._monitor = Monitor(tally, self._collapse.observe, job.train.split.size)

    def run(self) -> None:
        """Trains, and leaves the results in the workdir. SIGTERM and Ctrl-C save and end it."""
        with contextlib.ExitStack() as stack:
            # This locks the workdir, and drops any metrics that were logged after the checkpoint.
            hosts.on_first(lambda: stack.enter_context(self._workdir.claim(self._start)))
            hosts.on_first(self._tidy_workdir)
            should_stop = stack.enter_context(hosts.catching_sigterm())
            stack.enter_context(self._saver)
            try:
                if hosts.on_first(self._stopped_before_reporting):
                    self._report(self._start, self._record["scalars"])
                if self._best and self._settings.restore_best and not self._start:
                    self._best.validate_and_keep(0, self._learner.starting_params(), self._splits)
                self._take_steps(should_stop)
            except NotFiniteError as error:  # From the monitor, an evaluation or a save.
                self._saver.wait()
                raise DivergedError(hosts.on_first(partial(self._diverged, error.step))) from None

    def _take_steps(self, should_stop: Callable[[int], bool]) -> None:
        settings, steps = self._settings, range(self._start, self.total_steps)
        batches = self._job.train.training(
            settings.batch, settings.pp, settings.seed, steps, settings.aug
        )
        profiled_steps = settings.profile_steps if hosts.is_first() else 0
        with (
            contextlib.closing(batches),
            contextlib.closing(Profiler(self._workdir.path, profiled_steps)) as profiler,
            progress_bar("Training", self.total_steps, self._start) as advance,
        ):
            on_devices = self._monitor.timing(parallel.on_devices(batches, settings.prefetch))
            for step, batch in enumerate(on_devices, self._start + 1):
                loss = self._learner.update(step - 1, batch.arrays)  # Updates count from 0.
                must_stop = should_stop(step)
                self._monitor.record(step, loss, batch, terms=self._learner.loss_terms)
                advance()
                if profiler.switches_after(step - self._start):
                    with self._monitor.paused():
                        profiler.switch()
                if must_stop or self._is_anything_due(step):
                    with self._monitor.paused():
                        self._save_and_report(step, must_stop)
                if step == self.total_steps:
                    break

    def _save_and_report(self, step: int, must_stop: bool) -> None:
        """Does what is due after a step. It saves before it scores the test split."""
        self._saver.check()
        scalars = self._monitor.scalars() | {"lr": float(self._learner.lr[step - 1])}
        scalars |= self._collapse.flags()
        if self._best and self._is_due(step, self._best.period):
            scalars |= self._best.validate_and_keep(
                step, self._learner.evaluation_params(), self._splits
            )
            if step < self.total_steps and self._best.is_out_of_patience(step):
                _LOG.info("The validation score has stopped improving, so the run ends here.")
                self.total_steps = step

        if step == self.total_steps:
            self._monitor.require_any_readable_image(step - self._start)
            self._head_scaling = None  # An earlier best step's weights include their calibration.
            if not self._goes_back_to_best(step):
                self._head_scaling = self._evaluator.calibrate(step, self._model_params(step))
            if self._job.saves_last:
                self._save(step, scalars)
        elif must_stop:  # The resumed run reports this step, since an evaluation may take long.
            self._save(step, scalars)
            self._saver.wait()
            raise StoppedError(f"Saved step {step}; the same command resumes from it.")
        elif self._is_due(step, self._settings.checkpoint_every):
            self._save(step, scalars)
        self._report(step, scalars)

    def _goes_back_to_best(self, step: int) -> bool:
        """Returns whether the run ends at this step with the weights of an earlier, better one."""
        is_last = self._settings.restore_best and step == self.total_steps
        return bool(is_last and self._best and self._best.step != step)

    def _model_params(self, step: int) -> Params:
        """Returns the parameters to score and to save as the model of a step.

        `evaluation_params` are the trained ones, or their moving average, with any LoRA merged in.
        """
        if self._best and self._goes_back_to_best(step):
            return self._best.params()
        return self._learner.evaluation_params()

    def _is_due(self, step: int, period: int) -> bool:
        """Returns whether something that is done every `period` steps, and at the last, is due."""
        return step == self.total_steps or (period > 0 and step % period == 0)

    def _is_anything_due(self, step: int) -> bool:
        settings = self._settings
        periods = [settings.progress_every, settings.checkpoint_every, settings.eval_every]
        periods += [self._probe_every, self._best.period if self._best else 0]
        return step == 1 or any(self._is_due(step, period) for period in periods)

    def _save(self, step: int, scalars: dict[str, float]) -> None:
        tally = self._monitor.tally
        self._monitor.note_unreadable(itertools.chain(*hosts.gather(tally.unreadable)))
        record = self._splits | {
            "is_last": step == self.total_steps,
            "scalars": scalars,
            "tally": dataclasses.asdict(tally),
            "watch": dataclasses.asdict(self._collapse),
        }
        weights = self._evaluator.weights(self._model_params(step))
        optimizer = self._learner.optimizer_to_save()
        # The last checkpoint before a collapse is kept. This is a copy, since the steps go on.
        keep = dataclasses.replace(self._collapse).steps_to_keep
        self._saver.save(
            self._workdir.saved, step, weights, optimizer, record, self._head_scaling, keep
        )

    def _report(self, step: int, scalars: dict[str, float]) -> None:
        """Logs a step's scalars, with those of any few-shot probe or evaluation that is due."""
        loss = f"loss {scalars['train_loss']:.4f}" if "train_loss" in scalars else "no images"
        line = f"Step {step}/{self.total_steps}: {loss}, lr {scalars['lr']:.3g}"
        if speed := scalars.get("images_per_second"):
            line += f", {speed:.1f} images/s, {scalars['data_wait_fraction']:.1%} waiting for data"
        _LOG.info("%s", line)
        probed: dict[str, float] = {}
        evaluated: dict[str, float] = {}
        if self._job.probe and self._is_due(step, self._probe_every):
            probed = self._job.probe(self._learner.evaluation_params())
        if self._is_due(step, self._settings.eval_every):
            scorer = self._job.scorer()
            metrics, evaluated = self._evaluate(step, scorer)
            if step == self.total_steps:
                self._finish(metrics, scorer, probed)
        hosts.on_first(lambda: self._workdir.report(step, scalars | probed | evaluated))
        if evaluated:
            hosts.on_first(self._workdir.draw_curves)

    def _evaluate(self, step: int, scorer: Scorer) -> tuple[dict[str, float], dict[str, float]]:
        """Scores the test split, and returns its metrics and the scalars to plot."""
        job, started = self._job, time.perf_counter()
        params = self._model_params(step)
        metrics = self._evaluator.score(step, params, self._head_scaling, job.test, scorer)
        speed = metrics["examples"] / (time.perf_counter() - started) / jax.device_count()
        text = evaluation.format_metrics({**metrics, **job.extra_results})
        _LOG.info("Step %d/%d: %s", step, self.total_steps, text)
        return metrics, job.task.scalars(metrics) | {"img_sec_core_test": speed}

    def _finish(self, metrics: dict[str, float], scorer: Scorer, probed: dict[str, float]) -> None:
        """Writes the last step's results, which mark the run as ended."""
        self._saver.wait()  # A run that has ended must have a whole model.
        hosts.on_first(lambda: evaluation.write_classes(self._evaluator.table, self._workdir.path))
        best = self._best.results(self.total_steps, metrics) if self._best else {}
        # `vit-jax compare` pairs runs by their resampled scores, which for an accuracy are cheap.
        is_cheap = (
            "top1" in metrics and metrics["examples"] <= 10_000 and not self._settings.metrics
        )
        resamples = resampled_scores(scorer) if self._settings.intervals or is_cheap else {}
        intervals = {INTERVALS: intervals_of(resamples, metrics)}
        scores = metrics | probed | best | (intervals if self._settings.intervals else {})
        stored = {"scores": resamples, **intervals} if resamples else None
        hosts.on_first(lambda: self._workdir.finish(self._results(scores), stored))

    def _results(self, metrics: dict[str, Any]) -> dict[str, Any]:
        tally, notes = self._monitor.tally, dict(self._job.extra_results)
        if tally.damaged:
            _LOG.warning("Training skipped %d unreadable image(s).", len(tally.damaged))
        if copies := tally.copies_left_out:
            _LOG.info("Training left out the copies of %d held-out image(s).", copies)
            notes["train_copies_left_out"] = notes.get("train_copies_left_out", 0) + copies
        results: dict[str, Any] = metrics | notes | self._collapse.flags()
        if self.total_steps < self._job.total_steps:
            results["stopped_at_step"] = self.total_steps
        return results | {
            "train_images_per_second": tally.images_per_second,
            "train_data_wait_fraction": tally.wait_fraction,
            "train_images_skipped": len(tally.damaged),
        }

    def _tidy_workdir(self) -> None:
        """Removes whatever an earlier attempt left that is newer than the step to start from."""
        if 0 < self._start < self.total_steps:
            self._workdir.remove_results()
        self._workdir.saved.tidy()
        if self._best:
            self._best.tidy()

    def _stopped_before_reporting(self) -> bool:
        """Returns whether the run resumes from a step that it had saved but not yet reported."""
        if self._start == self.total_steps and not self._workdir.has_results():
            return self._start > 0
        return self._start > 0 and not self._workdir.has_reported(self._start)

    def _diverged(self, bad_step: int) -> str:
        """Deletes any checkpoint of a step whose loss was not finite, and returns the message."""
        saved = self._workdir.saved
        saved.delete(bad_step)
        good = saved.steps()
        kept = f"the checkpoint of step {good[-1]} is kept" if good else "no checkpoint was saved"
        return (
            f"The loss is not finite after step {bad_step}, so the run has stopped, and {kept}; "
            "try a lower --config.base_lr in a new workdir."
        )
