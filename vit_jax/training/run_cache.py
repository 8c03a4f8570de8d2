"""The objects that a caller brings to a run, and the cache that the runs of a sweep share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from vit_jax.config.settings import Settings
from vit_jax.data.source import Split
from vit_jax.tasks.base import Task
from vit_jax.tasks.classification.features import FeatureCache, Features
from vit_jax.tasks.job import BoundTask
from vit_jax.tasks.start import GIVEN_MODEL, Origin, ReadWeights
from vit_jax.training.compiled_steps import STEP_KEYS, CompiledSteps
from vit_jax.weights.seen import SeenImages
from vit_jax.weights.weights import Weights


class UserObjects(NamedTuple):
    """Objects that take the place of what `pretrained`, `task` and `dataset` would name."""

    weights: Weights | None = None
    task: Task | None = None
    data: Any = None


NO_OBJECTS = UserObjects()


class RunCache:
    """Caches the starting weights, the compiled steps and the features from one run to the next.

    Attributes:
      own: the caller's objects.
      is_dry_run: whether the run is only being planned, so that nothing costly is computed.
      weights: reads the weights of an `Origin`, and keeps the last that it read.
    """

    def __init__(self, own: UserObjects = NO_OBJECTS, *, is_dry_run: bool = False) -> None:
        self.own, self.is_dry_run, self.feature_cache = own, is_dry_run, FeatureCache()
        read = functools.partial(Origin.read, given=own.weights)
        self.weights: ReadWeights = functools.lru_cache(maxsize=1)(read)
        self._programs: Callable[..., CompiledSteps] = functools.lru_cache(maxsize=8)(CompiledSteps)

    def seen_by(self, origin: Origin) -> SeenImages | None:
        """Returns the record of the images that some starting weights were trained on, if any."""
        if origin.name == GIVEN_MODEL and self.own.weights:
            return self.own.weights.seen
        return self.weights(origin._replace(into=None)).seen

    def programs(self, task: BoundTask, settings: Settings) -> CompiledSteps:
        """Returns the compiled steps. Runs that differ only outside `STEP_KEYS` share them."""
        return self._programs(task, Settings(**{key: getattr(settings, key) for key in STEP_KEYS}))

    def features(self, weights: Weights, settings: Settings) -> Callable[[Split], Features]:
        """Returns a function that gives a split's features under these weights."""
        return self.feature_cache.under(weights, settings)

    def forget_weights(self) -> None:
        """Frees the host's copy of the starting weights."""
        self.weights.cache_clear()  # type: ignore[attr-defined]

    def forget_features(self) -> None:
        """Empties the cache of features. Call it between one data set and the next."""
        self.feature_cache.forget()
