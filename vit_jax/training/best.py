"""Implements `keep_best` and `patience`, which choose a step by its validation score."""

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

    Attributes:
      period: the steps between two scores. It is `eval_every`, or else an epoch.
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
        if self.period >= job.total_steps:
            _LOG.warning("keep_best has only the last step to choose; set a lower eval_every.")

        if stored_config(workdir.path / BEST):
            raise UserError(f"{workdir.path / BEST} holds another run; choose another --workdir.")
        self._saved, restored = SavedRun(workdir.path / BEST, kept=1), None
        if workdir.saved.steps():
            restored = restore_newest(self._saved, layout.restore_sharding, ["params"])
        self._step, earlier = (restored.step, restored.record) if restored else (0, {})
        self._score: float = earlier.get("score", -self._sign * math.inf)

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
        for step in set(self._saved.steps()) - {self._step}:
            self._saved.delete(step)

    def observe(self, step: int, params: Params, record: Mapping[str, Any]) -> dict[str, float]:
        """Scores a step, and saves it with the `record` if it is the best. The first wins a tie."""
        metric, feed, scorer, _ = self._choice
        scores = self._evaluator.score(step, params, self._job.scaling, feed, scorer())
        require_score(metric, scores)
        is_best = self._sign * scores[metric] > self._sign * self._score and step > self._step
        verdict = "; the best" if is_best else ""
        _LOG.info("Step %d, in validation: %s%s", step, format_metrics(scores), verdict)
        if is_best:
            self._step, self._score = step, scores[metric]
            scaling = self._evaluator.calibrate(step, params)
            run = {**record, **self._images, "score": self._score}
            self._saver.save(self._saved, step, self._evaluator.weights(params), None, run, scaling)
        return {f"validation_{metric}": scores[metric]}

    def is_out_of_patience(self, step: int) -> bool:
        """Returns whether the run should end at a step that has just been observed."""
        patience = self._choice.patience
        return bool(patience and (step - self._step) // self.period >= patience)

    def results(self, last_step: int, last: Mapping[str, float]) -> dict[str, float]:
        """Returns the best step, its validation score, and under `best/` its test scores."""
        if self._step != last_step:
            params = self._layout.place(self._saved.weights({}).params)
            feed, scorer = self._job.test, self._job.scorer()
            last = self._evaluator.score(self._step, params, None, feed, scorer)
        _LOG.info("The best is step %d, with %s.", self._step, format_metrics(dict(last)))
        scores = {f"best/{name}": score for name, score in last.items() if name not in _COUNTS}
        return {
            "best_step": self._step,
            f"best_validation_{self._choice.metric}": self._score,
        } | scores
