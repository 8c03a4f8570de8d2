"""What a model's head reads, computed once for a whole split, and batches of it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from vit_jax import models
from vit_jax.checkpoints.weights import Params
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings, ImageSettings, Settings
from vit_jax.console import progress_bar
from vit_jax.data.batch import Batch
from vit_jax.data.loader import Batches, Loader
from vit_jax.data.source import Split
from vit_jax.tasks.classification import outputs_for
from vit_jax.tasks.task import Arrays
from vit_jax.training import hosts, parallel
from vit_jax.training.sharding import LAYOUTS


class Features(NamedTuple):
    """A row for each image. `failures` says why an image is unreadable, and is "" if it is not."""

    values: np.ndarray
    labels: np.ndarray
    failures: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The parts, end to end."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Extractor:
    """Runs a model up to its head, on evaluation crops. It compiles once for any parameters."""

    def __init__(
        self, module: models.Classifier, preprocessing: Preprocessing, settings: Settings
    ) -> None:
        headless = models.with_fields(module, num_classes=0)

        def features(params: Params, batch: Arrays) -> Arrays:
            return {"features": outputs_for(headless, preprocessing, params, batch)}

        self.layout = LAYOUTS[settings.sharding]
        self._run = parallel.compiled(self.layout.on_shares(features), module.precision, "feature")
        self._preprocessing, self._settings = preprocessing, settings

    def __call__(self, params: Params, split: Split) -> Features:
        """Every host gets all the rows. `params` are in the layout."""
        settings, parts = self._settings, []
        size = parallel.evaluation_batch(settings.batch_eval or settings.batch, split.size)
        loader = loader_for(split, self._preprocessing, settings)
        with (
            contextlib.closing(loader.evaluation(size)) as batches,
            progress_bar("Features", math.ceil(split.size / size)) as advance,
        ):
            for batch in parallel.on_devices(batches, prefetch=1):
                values = self._run(params, self.layout.fed(batch.arrays))["features"]
                rows = (values, batch.arrays["label"], batch.arrays["mask"])
                values, labels, mask = map(_of_all_hosts, rows)
                messages = [message for host in hosts.gather(batch.unreadable) for message in host]
                failures = np.full(size, "", object)
                failures[np.flatnonzero(~mask)[: len(messages)]] = messages  # Padding comes last.
                parts.append(Features(values, labels, failures))
                advance()
        return Features(*(x[: split.size] for x in Features.joined(parts)))


def loader_for(
    split: Split, preprocessing: Preprocessing, settings: Settings, cache_mb: int = 0
) -> Loader:
    """Reads this host's share of a split's images."""
    return Loader(
        split,
        preprocessing,
        cache_mb,
        host=jax.process_index(),
        hosts=jax.process_count(),
        workers=settings.workers,
        resize_on_host=settings.pp.resize_on_host,
    )


@dataclasses.dataclass(frozen=True)
class FeatureFeed:
    """A `Feed` of features. It asks for them only when the first batch is wanted."""

    split: Split
    features_of: Callable[[Split], Features]

    def training(
        self, size: int, pp: ImageSettings, seed: int, steps: range, aug: AugmentSettings
    ) -> Batches:
        """A batch depends only on the seed and the step."""
        features, count = self.features_of(self.split), self.split.size

        @functools.lru_cache(maxsize=2)
        def order(epoch: int) -> np.ndarray:
            return np.random.default_rng([seed, epoch]).permutation(count)

        for step in steps:
            places = range(step * size, (step + 1) * size)
            yield self._batch(features, np.array([order(i // count)[i % count] for i in places]))

    def evaluation(self, size: int) -> Batches:
        """Every image once, in order. The last batch is padded."""
        features = self.features_of(self.split)
        for first in range(0, self.split.size, size):
            yield self._batch(features, np.arange(first, first + size))

    def _batch(self, features: Features, indices: np.ndarray) -> Batch:
        ours = np.split(indices, jax.process_count())[jax.process_index()]
        real = ours < self.split.size
        values, labels, failures = (x[ours * real] for x in features)
        arrays = {"features": values, "label": labels, "mask": real & (failures == "")}
        return Batch(arrays, [message for message in failures[real] if message])


def _of_all_hosts(x: jax.Array) -> np.ndarray:
    rows = parallel.own_examples(x)
    return rows if jax.process_count() == 1 else multihost_utils.process_allgather(rows, tiled=True)
