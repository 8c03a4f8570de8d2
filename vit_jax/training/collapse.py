"""Notices a collapse, in which a run that had learned goes back to chance loss and stays there."""

import dataclasses
import logging
from collections.abc import Sequence

_LOG = logging.getLogger(__name__)

_LASTING_STEPS = 50
_SMOOTHING = 0.1
_LEARNED = 0.9  # A run has learned once its smoothed loss is this part of chance.
_NEAR = 0.2  # A loss is at chance if it has no more than this part of the best gain left.


@dataclasses.dataclass
class CollapseWatch:
    """Watches the training loss for a collapse. A checkpoint carries its fields over a restart.

    Attributes:
      chance: the loss of a model that ignores the image. None turns the watch off.
      smoothed: the moving average of the loss.
      best: the lowest that the average has been.
      since: the step from which the loss has been at chance, if it is there now.
      collapsed_at: the first such step from which that lasted.
    """

    chance: float | None
    smoothed: float | None = None
    best: float | None = None
    since: int | None = None
    collapsed_at: int | None = None

    def observe(self, step: int, loss: float) -> None:
        """Takes each step's loss, in order."""
        if self.chance is None:
            return
        before = loss if self.smoothed is None else self.smoothed
        self.smoothed = before + _SMOOTHING * (loss - before)
        self.best = self.smoothed if self.best is None else min(self.best, self.smoothed)
        level = self.chance - _NEAR * (self.chance - self.best)
        # One bad batch starts a spell, and one lucky batch does not end it.
        if self.best > _LEARNED * self.chance or max(loss, self.smoothed) < level:
            self.since = None
            return
        self.since = self.since or step
        if step - self.since + 1 == _LASTING_STEPS:
            self.collapsed_at = self.collapsed_at or self.since
            _LOG.warning(
                "The loss had fallen to %.3f, but since step %d it is back at chance (%.3f) or "
                "worse. The newest checkpoint from before that is kept; see docs/training.md.",
                *(self.best, self.since, self.chance),
            )

    def flags(self) -> dict[str, float]:
        """Returns `collapsed_at_step` for the metrics and the results, if the run has collapsed."""
        return {"collapsed_at_step": self.collapsed_at} if self.collapsed_at else {}

    def steps_to_keep(self, saved_steps: Sequence[int]) -> set[int]:
        """Returns the last checkpoints from before a collapse, or what may become one."""
        starts = filter(None, (self.collapsed_at, self.since))
        # A step's loss is that of the weights from the step before.
        return {max((n for n in saved_steps if n < start - 1), default=0) for start in starts}
