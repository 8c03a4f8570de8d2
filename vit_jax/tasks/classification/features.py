"""Computes the backbone's features once for a whole split, and serves batches of them."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings, ImageSettings, Settings
from vit_jax.data.augment.on_device import to_model_input
from vit_jax.data.pipeline.batch import Batch
from vit_jax.data.pipeline.loader import Batches, Loader
from vit_jax.data.source import Split
from vit_jax.devices import hosts, parallel
from vit_jax.devices.sharding import LAYOUTS
from vit_jax.io.console import progress_bar
from vit_jax.models.backbone import precision_of
from vit_jax.models.fields import with_fields
from vit_jax.models.head import embed, split_head
from vit_jax.models.params.tree import Params
from vit_jax.tasks.job import Arrays
from vit_jax.weights.weights import Weights, backbone_digest

_LOG = logging.getLogger(__name__)


class Features(NamedTuple):
    """A row for each image. `failures` says why an image is unreadable, and is "" if it is not."""

    values: np.ndarray
    labels: np.ndarray
    failures: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Concatenates the features of several splits."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Extractor:
    """Runs a model, by default up to its head, on evaluation crops. It compiles once."""

    def __init__(
        self,
        module: Any,
        preprocessing: Preprocessing,
        settings: Settings,
        run: Callable[[Any, Params, jax.Array], jax.Array] = embed,
    ) -> None:
        def features(params: Params, batch: Arrays) -> Arrays:
            images = to_model_input(batch["image"], batch.get("box"), preprocessing)
            return {"features": run(module, params, images)}

        self.layout = LAYOUTS[settings.sharding]
        on_shares = self.layout.on_shares(features)
        self._run = parallel.compile_on_devices(on_shares, precision_of(module), "feature")
        self._preprocessing, self._settings = preprocessing, settings

    def __call__(self, params: Params, split: Split) -> Features:
        """Returns a split's features to every host. `params` are on the devices, in `layout`."""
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


class FeatureCache:
    """Keeps features under the weights and the images that they were made from."""

    def __init__(self) -> None:
        self._extractors = functools.lru_cache(maxsize=8)(Extractor)
        self._features: dict[Any, Features] = {}
        self._shared: dict[Any, Any] = {}

    def under(self, weights: Weights, settings: Settings) -> Callable[[Split], Features]:
        """Returns a function that gives a split's features under these weights."""
        module, preprocessing = weights.module, weights.preprocessing
        body, _ = split_head(module, weights.params, preprocessing.size)
        module = with_fields(module, num_classes=2)  # The head never runs, so all sets share this.
        model = (module, preprocessing, backbone_digest(body, with_head=True))
        pp = ImageSettings(resize_on_host=settings.pp.resize_on_host)
        batch = settings.batch_eval or settings.batch
        reading = Settings(
            workers=settings.workers,
            loader=settings.loader,
            sharding=settings.sharding,
            batch=batch,
            pp=pp,
        )

        def key_of(split: Split) -> tuple[Any, ...]:
            # Two splits of class folders share a fingerprint if their files have the same names.
            return (*model, pp, split.name, split.fingerprint)

        def is_known(split: Split) -> bool:
            return all(key_of(part) in self._features for part in split.parts or [split])

        def features_of(split: Split) -> Features:
            if split.parts:
                return Features.joined([*map(features_of, split.parts)])
            if split.within and is_known(split.within[0]):
                return Features(*(x[[*split.within[1]]] for x in features_of(split.within[0])))
            key = key_of(split)
            if key not in self._features:
                _LOG.info("Computing the features of the %d images in %s.", split.size, split.name)
                extract = self._extractors(module, preprocessing, reading)
                self._features[key] = extract(extract.layout.place(body), split)
            return self._features[key]

        return features_of

    def shared(self, key: Any, make: Callable[[], Any]) -> Any:
        """Returns another kind of cache, such as a dense task's. Only the last key's is kept."""
        if key not in self._shared:
            self._shared = {key: make()}
        return self._shared[key]

    def forget(self) -> None:
        """Drops the stored features. Call it between one data set and the next."""
        self._features.clear()


def loader_for(
    split: Split,
    preprocessing: Preprocessing,
    settings: Settings,
    cache_mb: int = 0,
    chances: np.ndarray | None = None,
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
        chances=chances,
        loader=settings.loader,
        stream_window=settings.stream_window,
    )


@dataclasses.dataclass(frozen=True)
class FeatureFeed:
    """A `Feed` of features. It asks for them only when the first batch is wanted."""

    split: Split
    features_of: Callable[[Split], Features]
    chances: np.ndarray | None = None

    def training(
        self, size: int, pp: ImageSettings, seed: int, steps: range, aug: AugmentSettings
    ) -> Batches:
        """Yields training batches, each of which depends only on the seed and the step."""
        used, split = np.arange(self.split.size), self.split
        if size * steps.stop < split.size:  # The run is too short to need every image's features.
            used = np.unique([*self._indices(size, seed, range(steps.stop))])
            split = split.subset("the drawn images", used.tolist())
        features = self.features_of(split)
        for indices in self._indices(size, seed, steps):
            yield self._batch(features, np.searchsorted(used, indices))

    def drawn(self, size: int, seed: int, steps: range, aug: AugmentSettings) -> Iterable[int]:
        """Returns the indices of the images in the batches that `training` yields."""
        return itertools.chain.from_iterable(self._indices(size, seed, steps))

    def _indices(self, size: int, seed: int, steps: range) -> Iterator[np.ndarray]:
        count = self.split.size

        @functools.lru_cache(maxsize=2)
        def order(epoch: int) -> np.ndarray:
            rng = np.random.default_rng([seed, epoch])
            if self.chances is None:
                return rng.permutation(count)
            return rng.choice(count, count, p=self.chances)

        for step in steps:
            places = range(step * size, (step + 1) * size)
            yield np.array([order(i // count)[i % count] for i in places])

    def evaluation(self, size: int) -> Batches:
        """Yields every image's features once, in order. The last batch is padded."""
        features = self.features_of(self.split)
        for first in range(0, self.split.size, size):
            yield self._batch(features, np.arange(first, first + size))

    def largest_batch(self, size: int, pp: ImageSettings) -> Self:
        """Returns a feed of one batch, so that a dry run computes no other features."""
        first = self.split.subset("a batch", range(min(size, self.split.size)))
        return dataclasses.replace(self, split=first, chances=None)

    def _batch(self, features: Features, indices: np.ndarray) -> Batch:
        ours = np.split(indices, jax.process_count())[jax.process_index()]
        real = ours < self.split.size
        values, labels, failures = (x[ours * real] for x in features)
        arrays = {"features": values, "label": labels, "mask": real & (failures == "")}
        return Batch(arrays, [message for message in failures[real] if message])


def _of_all_hosts(x: jax.Array) -> np.ndarray:
    rows = parallel.local_examples(x)
    return rows if jax.process_count() == 1 else multihost_utils.process_allgather(rows, tiled=True)
