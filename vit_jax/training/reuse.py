"""What the runs of one process need not read, compile or compute again."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from vit_jax import models
from vit_jax.checkpoints.weights import Weights, body_digest
from vit_jax.config.settings import ImageSettings, Settings
from vit_jax.data.source import Split
from vit_jax.tasks.task import Task
from vit_jax.training.features import Extractor, Features
from vit_jax.training.programs import Programs, shaping
from vit_jax.training.start import Origin

_LOG = logging.getLogger(__name__)


class Reuse:
    """Each thing is kept under what it was made from."""

    def __init__(self) -> None:
        self.weights: Callable[[Origin], Weights] = functools.lru_cache(maxsize=1)(Origin.read)
        self._programs: Callable[..., Programs] = functools.lru_cache(maxsize=8)(Programs)
        self._extractors = functools.lru_cache(maxsize=8)(Extractor)
        self._features: dict[Any, Features] = {}

    def programs(self, task: Task, settings: Settings) -> Programs:
        """The same for equal tasks, if only the rates, length, seed or images differ."""
        return self._programs(task, shaping(settings))

    def features(self, weights: Weights, settings: Settings) -> Callable[[Split], Features]:
        """From a split to its features under these weights."""
        module = models.with_fields(weights.module, num_classes=0)
        model = (module, weights.preprocessing, body_digest(weights.params))
        reading = Settings(
            batch=settings.batch_eval or settings.batch,
            sharding=settings.sharding,
            workers=settings.workers,
            pp=ImageSettings(resize_on_host=settings.pp.resize_on_host),
        )

        def features_of(split: Split) -> Features:
            if split.parts:
                return Features.joined([*map(features_of, split.parts)])
            # Two splits of class folders share a fingerprint if their files have the same names.
            key = (*model, reading.pp, split.name, split.fingerprint)
            if key not in self._features:
                _LOG.info("Computing the features of the %d images in %s.", split.size, split.name)
                extract = self._extractors(module, weights.preprocessing, reading)
                body = {name: x for name, x in weights.params.items() if name != "head"}
                self._features[key] = extract(extract.layout.place(body), split)
            return self._features[key]

        return features_of

    def forget_features(self) -> None:
        """Must come between one data set and the next."""
        self._features.clear()
