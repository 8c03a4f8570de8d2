"""The data, the first weights and the job of a classification run."""

import logging
from pathlib import Path

from vit_jax.checkpoints.weights import Weights
from vit_jax.config.settings import Settings
from vit_jax.data.loader import Feed
from vit_jax.tasks.classification import Classification, HeadOnly
from vit_jax.training import start
from vit_jax.training.features import FeatureFeed, loader_for
from vit_jax.training.loop import Job
from vit_jax.training.reuse import Reuse

_LOG = logging.getLogger(__name__)


class ClassifierRun:
    """Opens the data, unless it is given. `run.make_job` takes the other steps in turn."""

    def __init__(self, settings: Settings, data: start.Data | None, reuse: Reuse) -> None:
        if data is None:
            dataset = start.open_data(settings)
            data = start.Data(dataset.classes, *start.choose_splits(dataset, settings))
        self.classes, self.train, self.test = data
        self._settings, self._reuse = settings, reuse

    def first_weights(self) -> Weights:
        """Fresh or published."""
        return start.first_weights(self._settings, self.classes, self._reuse.weights)

    def job(self, weights: Weights, total_steps: int, folder: Path | None) -> Job:
        """A classifier's evaluations write nothing into `folder`."""
        settings = self._settings
        task = (HeadOnly if settings.method == "linear" else Classification)(
            weights.module,
            weights.preprocessing,
            range(len(self.classes)),
            settings.loss,
            settings.label_smoothing,
            settings.aug,
        )
        chance = task.chance_loss(self.train.class_sizes)
        return Job(task, *self._feeds(weights), total_steps, chance)

    def _feeds(self, weights: Weights) -> tuple[Feed, Feed]:
        settings = self._settings
        if settings.method != "linear":
            training = loader_for(self.train, weights.preprocessing, settings, settings.cache_mb)
            return training, loader_for(self.test, weights.preprocessing, settings)
        _LOG.info("Only the head trains, on the features of evaluation crops, with no flips.")
        features_of = self._reuse.features(weights, settings)
        return FeatureFeed(self.train, features_of), FeatureFeed(self.test, features_of)
