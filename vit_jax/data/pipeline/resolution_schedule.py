"""Starts training on smaller images, which are cheaper to read and to train on."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vit_jax.config.settings import AugmentSettings, ImageSettings
from vit_jax.data.pipeline.batching import Batches
from vit_jax.data.pipeline.loader import Loader


class Stage(NamedTuple):
    """The steps before `end`, whose `loader` gives images at `scale` times the full size."""

    end: int
    scale: float
    loader: Loader


class ResolutionScheduleFeed:
    """A loader that gives each step the images that `last` would, at its stage's size."""

    def __init__(self, stages: Sequence[Stage], last: Loader) -> None:
        self._stages, self._last, self.split = stages, last, last.split

    def training(
        self, size: int, pp: ImageSettings, seed: int, steps: range, aug: AugmentSettings
    ) -> Batches:
        """Yields a batch of `size` images for each of the `steps`, from its stage's loader."""
        start = steps.start
        for end, scale, loader in (*self._stages, Stage(steps.stop, 1.0, self._last)):
            if part := range(start, min(end, steps.stop)):
                # A loader knows its crop's size. The size that precedes the crop shrinks with it.
                scaled = dataclasses.replace(pp, resize=pp.resize and round(pp.resize * scale))
                with contextlib.closing(loader.training(size, scaled, seed, part, aug)) as batches:
                    yield from batches
                start = part.stop

    def drawn(self, size: int, seed: int, steps: range, aug: AugmentSettings) -> Iterable[int]:
        """Returns the indices of the images in `training`'s batches, without reading them."""
        return self._last.drawn(size, seed, steps, aug)

    def evaluation(self, size: int) -> Batches:
        """Yields batches that hold every image once, at the full size."""
        return self._last.evaluation(size)

    def largest_batch(self, size: int, pp: ImageSettings) -> Loader:
        """Returns the loader of full-size images."""
        return self._last
