"""A resolution schedule: training starts on smaller images, which are cheaper to read and use."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vit_jax.config.settings import AugmentSettings, ImageSettings
from vit_jax.data.pipeline.batching import Batches
from vit_jax.data.pipeline.loader import Loader


class Stage(NamedTuple):
    """Until step `end`, a `loader` whose images have `scale` times the run's sides."""

    end: int
    scale: float
    loader: Loader


class Growing:
    """A `Feed` that gives each step the images that `last` would, at its stage's size."""

    def __init__(self, stages: Sequence[Stage], last: Loader) -> None:
        self._stages, self._last, self.split = stages, last, last.split

    def training(
        self, size: int, pp: ImageSettings, seed: int, steps: range, aug: AugmentSettings
    ) -> Batches:
        """As `Loader.training`."""
        start = steps.start
        for end, scale, loader in (*self._stages, Stage(steps.stop, 1.0, self._last)):
            if own := range(start, min(end, steps.stop)):
                scaled = dataclasses.replace(pp, resize=pp.resize and round(pp.resize * scale))
                with contextlib.closing(loader.training(size, scaled, seed, own, aug)) as batches:
                    yield from batches
                start = own.stop

    def drawn(self, size: int, seed: int, steps: range, aug: AugmentSettings) -> Iterable[int]:
        """As `Loader.drawn`."""
        return self._last.drawn(size, seed, steps, aug)

    def evaluation(self, size: int) -> Batches:
        """At the full size."""
        return self._last.evaluation(size)

    def largest_batch(self, size: int, pp: ImageSettings) -> Loader:
        """The last stage's."""
        return self._last
