"""Implements `keep_best`, `restore_best` and `patience`, which go by a validation score."""

import logging
import math
import re
from collections.abc import Mapping
from typing import Any

from vit_jax.checkpoints.saved import BEST, SavedRun
from vit_jax.config.settings import Settings
from vit_jax.data import sample_hashes
from vit_jax.devices.sharding import Layout
from vit_jax.errors import UserError, abridged
from vit_jax.metrics import custom
from vit_jax.metrics.intervals import resampled_scores
from vit_jax.models.params.tree import Params
from vit_jax.recipes.stored import stored_config
from vit_jax.tasks.job import BestStepRule, Job
from vit_jax.training.evaluation import format_metrics
from vit_jax.training.evaluator import RunEvaluator
from vit_jax.training.resume import restore_newest
from vit_jax.training.saver import Saver
from vit_jax.training.workdir import Workdir

_LOG = logging.getLogger(__name__)

_COUNTS = ("examples", "skipped")  # These come with the scores, and are none.
_LOWER_IS_BETTER = re.compile(r"(.*_)?(loss|error|mae|r?mse)(_.*)?")


def is_better_lower(metric: str) -> bool:
    """Returns whether a metric is better when it is lower, as a loss or an error is."""
    own = custom.REGISTERED.get(metric)
    return bool((own and own.lower_is_better) or _LOWER_IS_BETTER.fullmatch(metric))


def require_score(metric: str, names: Any) -> None:
    """Refuses a `keep_best` that is not among the names of the scores."""
    scores = [name for name in names if name not in _COUNTS]
    if metric not in scores:
        raise UserError(f"keep_best must be one of {abridged(scores, 12)}, not {metric!r}.")


class BestStep:
    """Keeps the step with the best validation score, as the only checkpoint in WORKDIR/best.

    That checkpoint is all its state. After a kill, the steps that run again score no better.
    With `restore_best`, the starting weights compete too, as step 0.

    Attributes:
      period: the steps between two scores. It is `validate_every`, `eval_every` or an epoch.
      step: the best step so far, or -1 before the first score.
    """

    def __init__(
        self,
        settings: Settings,
        job: Job,
        evaluator: RunEvaluator,
        layout: Layout,
        saver: Saver,
        workdir: Workdir,
    ) -> None:
        assert job.best_step_rule
        self._job, self._evaluator, self._layout, self._saver = job, evaluator, layout, saver
        self._choice: BestStepRule = job.best_step_rule
        self._sign = -1 if is_better_lower(self._choice.metric) else 1
        epoch = math.ceil(job.train.split.size / settings.batch)
        self.period = settings.eval_every if 0 < settings.eval_every < job.total_steps else epoch
        self.period = settings.validate_every or self.period
        self._restores, self._confidence = settings.restore_best, settings.best_confidence
        if self.period >= job.total_steps and not self._restores:
            _LOG.warning("keep_best has only the last step to choose; set a lower eval_every.")

        if stored_config(workdir.path / BEST):
            raise UserError(f"{workdir.path / BEST} holds another run; choose another --workdir.")
        self._saved, restored = SavedRun(workdir.path / BEST, kept=1), None
        if workdir.saved.steps():
            restored = restore_newest(self._saved, layout.restore_sharding, ["params"])
        self.step, earlier = (restored.step, restored.record) if restored else (-1, {})
        self._score: float = earlier.get("score", -self._sign * math.inf)
        # The `score` of step 0 and, for `best_confidence`, its `resamples`.
        self._start: dict[str, Any] = earlier.get("start", {})

        split = self._choice.feed.split
        self._images: dict[str, Any] = {
            "chosen_with": [job.train.split.fingerprint, split.fingerprint],
            "validation_labels": getattr(split, "label_fingerprint", None),
            "validation_marks": earlier.get("validation_marks") or sample_hashes.hash_sample(split),
        }
        if earlier and (
            earlier["chosen_with"] != self._images["chosen_with"]
            or earlier.get("validation_labels") not in (None, self._images["validation_labels"])
            or sample_hashes.has_changed(split, self._images["validation_marks"])
        ):
            raise UserError(
                f"{workdir.path} holds a different run: the validation images or labels have "
                "changed since it began; restore them, or choose another --workdir."
            )

    def tidy(self) -> None:
        """Deletes all but the best checkpoint so far. A run that starts again has none yet."""
        self._saved.tidy()
        for step in set(self._saved.steps()) - {self.step}:
            self._saved.delete(step)

    def validate_and_keep(
        self, step: int, params: Params, record: Mapping[str, Any]
    ) -> dict[str, float]:
        """Scores a step, and saves it with the `record` if it is the best.

        The first wins a tie. With `restore_best` the last does, since it has been trained more.
        """
        metric, feed, scorer = self._choice.metric, self._choice.feed, self._choice.scorer()
        scores = self._evaluator.score(step, params, self._job.scaling, feed, scorer)
        require_score(metric, scores)
        resamples = resampled_scores(scorer).get(metric, []) if self._confidence else []
        if step == 0:
            self._start = {"score": scores[metric], "resamples": resamples}
        gain = self._sign * (scores[metric] - self._score)
        is_best = step > self.step and (gain >= 0 if self._restores else gain > 0)
        is_best = is_best and (step == 0 or self._surely_beats_start(resamples))
        verdict = "; the best" if is_best else ""
        _LOG.info("Step %d, in validation: %s%s", step, format_metrics(scores), verdict)
        if is_best:
            self.step, self._score = step, scores[metric]
            scaling = self._evaluator.calibrate(step, params)
            run = {**record, **self._images, "score": self._score, "start": self._start}
            self._saver.save(self._saved, step, self._evaluator.weights(params), None, run, scaling)
        return {f"validation_{metric}": scores[metric]}

    def params(self) -> Params:
        """Returns the best step's parameters on the devices, with its head already scaled."""
        self._saver.wait()
        return self._layout.place(self._saved.weights({}).params)

    def is_out_of_patience(self, step: int) -> bool:
        """Returns whether the run should end at a step that has just been validated."""
        patience = self._choice.patience
        return bool(patience and (step - self.step) // self.period >= patience)

    def results(self, last_step: int, last: Mapping[str, float]) -> dict[str, Any]:
        """Returns the best step, its validation score, and under `best/` its test scores.

        With `restore_best` those are the run's own scores, and step 0's validation score is added.
        """
        metric = self._choice.metric
        chosen = {"best_step": self.step, f"best_validation_{metric}": self._score}
        if self._restores:
            _LOG.info("The model is that of step %d, the best in validation.", self.step)
            return chosen | {f"start_validation_{metric}": self._start.get("score")}
        if self.step != last_step:
            feed, scorer = self._job.test, self._job.scorer()
            last = self._evaluator.score(self.step, self.params(), None, feed, scorer)
        _LOG.info("The best is step %d, with %s.", self.step, format_metrics(dict(last)))
        scores = {f"best/{name}": score for name, score in last.items() if name not in _COUNTS}
        return chosen | scores

    def _surely_beats_start(self, resamples: list[float]) -> bool:
        """Returns whether a step beats step 0 in at least `best_confidence` of the resamples."""
        pairs = list(zip(resamples, self._start.get("resamples", ()), strict=False))
        wins = sum(self._sign * (score - first) > 0 for score, first in pairs)
        return wins >= self._confidence * len(pairs)
