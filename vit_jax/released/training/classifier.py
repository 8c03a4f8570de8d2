"""Now `vit_jax.tasks.classify.Classify`."""

from pathlib import Path

from vit_jax.checkpoints.weights import Weights
from vit_jax.config.settings import Settings
from vit_jax.tasks.base import Context
from vit_jax.tasks.bound import Job
from vit_jax.tasks.start import Data
from vit_jax.tasks.table import chosen_task
from vit_jax.training.reuse import Reuse


class ClassifierRun:
    """A task's steps, with their arguments kept between them."""

    def __init__(self, settings: Settings, data: Data | None, reuse: Reuse) -> None:
        self._task = chosen_task(None, settings.head.name, settings.method)
        self.classes, self.train, self.test = self._data = data or self._task.data(settings)
        self._settings, self._reuse = settings, reuse

    def first_weights(self) -> Weights:
        """Fresh or published."""
        return self._task.first_weights(self._settings, self._data, self._reuse.weights)

    def job(self, weights: Weights, total_steps: int, folder: Path | None) -> Job:
        """What the loop takes."""
        context = Context(total_steps, folder, self._reuse.feature_cache)
        return self._task.job(self._settings, self._data, weights, context)
