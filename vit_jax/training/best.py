"""`keep_best` and `patience`: choosing a step by its score on the validation split."""

import logging
import math
import re
from collections.abc import Mapping
from typing import Any

from vit_jax.checkpoints.saved import BEST, SavedRun
from vit_jax.data import sample_hashes
from vit_jax.devices.sharding import Layout
from vit_jax.errors import UserError, abridged
from vit_jax.metrics import custom
from vit_jax.models.params.tree import Params
from vit_jax.recipes.stored import stored_config
from vit_jax.tasks.job import Choice, Job
from vit_jax.training.evaluation import describe
from vit_jax.training.outcome import Outcome
from vit_jax.training.saver import Saver
from vit_jax.training.workdir import Workdir

_LOG = logging.getLogger(__name__)

_LOWER_IS_BETTER = re.compile(r"(.*_)?(loss|error|mae|r?mse)(_.*)?")


def is_better_lower(metric: str) -> bool:
    """Returns whether a metric is better when it is lower, as a loss or an error is."""
    own = custom.REGISTERED.get(metric)
    return bool((own and own.lower_is_better) or _LOWER_IS_BETTER.fullmatch(metric))


def require_score(metric: str, names: Any) -> None:
    """Refuses a `keep_best` that is not among some names."""
    if metric not in (scores := [x for x in names if x not in ("examples", "skipped")]):
        raise UserError(f"keep_best must be one of {abridged(scores, 12)}, not {metric!r}.")


class Best:
    """WORKDIR/best is all its state. After a kill, the steps that run again score no better.

    Attributes:
      period: the steps between two scores.
    """

    def __init__(
        self,
        job: Job,
        outcome: Outcome,
        layout: Layout,
        saver: Saver,
        workdir: Workdir,
        every: int,
        batch: int,
    ) -> None:
        assert job.choice
        self._job, self._outcome, self._layout, self._saver = job, outcome, layout, saver
        self._choice: Choice = job.choice
        self._saved, self._sign = SavedRun(workdir.path / BEST, kept=1), 1
        if is_better_lower(self._choice.metric):
            self._sign = -1
        is_within = 0 < every < job.total_steps
        self.period = every if is_within else math.ceil(job.train.split.size / batch)
        if self.period >= job.total_steps:
            _LOG.warning("keep_best has only the last step to choose; set a lower eval_every.")
        if stored_config(workdir.path / BEST):
            raise UserError(f"{workdir.path / BEST} holds another run; choose another --workdir.")
        self._step = 0
        if workdir.saved.steps():
            self._saved.skip_damaged()
            self._step = max(self._saved.steps(), default=0)
        kept = self._saved.run() if self._step else {}
        self._score: float = kept.get("score", -self._sign * math.inf)
        split = self._choice.feed.split
        self._images: dict[str, Any] = {
            "chosen_with": [job.train.split.fingerprint, split.fingerprint],
            "validation_labels": getattr(split, "label_fingerprint", None),
            "validation_marks": kept.get("validation_marks") or sample_hashes.marks_of(split),
        }
        if kept and (
            kept["chosen_with"] != self._images["chosen_with"]
            or kept.get("validation_labels") not in (None, self._images["validation_labels"])
            or sample_hashes.has_changed(split, self._images["validation_marks"])
        ):
            raise UserError(
                f"{workdir.path} holds a different run: the validation images or labels have "
                "changed since it began; restore them, or choose another --workdir."
            )

    def tidy(self) -> None:
        """Leaves only the best so far. A run that begins again, say on mended data, has none."""
        self._saved.tidy()
        for step in set(self._saved.steps()) - {self._step}:
            self._saved.delete(step)

    def observe(self, step: int, params: Params, record: Mapping[str, Any]) -> dict[str, float]:
        """Scores a step, and saves it with the `record` if it is the best. The first wins a tie."""
        metric, feed, scorer, _ = self._choice
        scores = self._outcome.scores(step, params, self._job.scaling, feed, scorer)
        require_score(metric, scores)
        is_best = self._sign * scores[metric] > self._sign * self._score and step > self._step
        _LOG.info("Step %d, in validation: %s%s", step, describe(scores), "; the best" * is_best)
        if is_best:
            self._step, self._score = step, scores[metric]
            scaling = self._outcome.calibrated(step, params)
            run = {**record, **self._images, "score": self._score}
            self._saver.save(self._saved, step, self._outcome.weights(params), None, run, scaling)
        return {f"validation_{metric}": scores[metric]}

    def is_out_of_patience(self, step: int) -> bool:
        """Whether the run should end at a step that has just been observed."""
        patience = self._choice.patience
        return bool(patience) and (step - self._step) // self.period >= (patience or 0)

    def results(self, last_step: int, last: Mapping[str, float]) -> dict[str, float]:
        """Its step, its validation score, and under `best/` its scores on the reported split."""
        if self._step != last_step:
            params = self._layout.place(self._saved.weights({}).params)
            last = self._outcome.scores(self._step, params, None, self._job.test, self._job.scorer)
        _LOG.info("The best is step %d, with %s.", self._step, describe(dict(last)))
        scores = {f"best/{x}": last[x] for x in last if x not in ("examples", "skipped")}
        return {
            "best_step": self._step,
            f"best_validation_{self._choice.metric}": self._score,
        } | scores
