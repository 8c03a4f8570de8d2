"""Batches of whole images. All those of a batch share a canvas, on every host.

As for classifiers, a training batch depends only on the seed and the step, and an unreadable image
keeps its place and is masked out.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Self

import grain
import numpy as np

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings, ImageSettings
from vit_jax.data.decode import Pixels, UnreadableImageError
from vit_jax.data.dense import canvas
from vit_jax.data.dense.examples import Example, Examples
from vit_jax.data.dense.source import Scene, Scenes, Size
from vit_jax.data.pipeline.batch import Batch
from vit_jax.data.pipeline.batching import Batches, Reading, starts_of

# An example, and why its image is unreadable if it is.
_Row = tuple[Example, str]


@dataclasses.dataclass(frozen=True)
class DenseLoader:
    """Reads one split for one model. It yields only the share of `host` in each batch.

    Attributes:
      limits: the short side and the longest side of the model's images.
      stretch, like: those of `canvas.for_evaluation`.
      examples: needed for training.
      devices: on all the hosts. Evaluation's batches are a multiple of it.
      workers, loader: the config's keys.
    """

    split: Scenes
    limits: Size
    stretch: bool
    examples: Examples | None = None
    devices: int = 1
    host: int = 0
    hosts: int = 1
    workers: int | None = None
    like: Preprocessing | None = None
    loader: str = "auto"

    def training(
        self,
        size: int,
        pp: ImageSettings,
        seed: int,
        steps: range,
        aug: AugmentSettings | None = None,
    ) -> Batches:
        """Each canvas has its own shuffled stream, and a share of the steps to match its images."""
        examples = self.examples
        assert examples
        shapes, groups = zip(*examples.groups(self.split, pp).items(), strict=True)
        streams = [grain.MapDataset.source(group).seed(seed).shuffle().repeat() for group in groups]
        turns = _turns(groups)

        def row(place: int) -> _Row:
            step, position = divmod(place, size)
            cycle, (number, turn) = step // len(turns), turns[step % len(turns)]
            index = streams[number][(cycle * len(groups[number]) + turn) * size + position]
            scene, rng = self.split.scenes[index], np.random.default_rng([seed, step, position])
            return self._row(scene, lambda x: examples.draw(scene, x, shapes[number], pp, rng))

        return self._batches(starts_of(steps, size), row)

    def evaluation(self, size: int) -> Batches:
        """Every image once, canvas by canvas. `index` has each row's place in the split."""
        scenes, starts = self.split.scenes, [0]
        places: list[tuple[int, bool]] = []
        for group in canvas.by_canvas((scene.size for scene in scenes), self.limits).values():
            rows = math.ceil(min(size, len(group)) / self.devices) * self.devices
            padded = range(math.ceil(len(group) / rows) * rows)
            places += [(group[min(n, len(group) - 1)], n < len(group)) for n in padded]
            starts += range(starts[-1] + rows, len(places) + 1, rows)
        view = functools.partial(
            canvas.for_evaluation, limits=self.limits, stretch=self.stretch, like=self.like
        )

        def row(place: int) -> _Row:
            index, is_new = places[place]
            example, failure = self._row(scenes[index], view)
            example |= {"index": np.array(index, np.int32), "mask": example["mask"] & is_new}
            return example, failure * is_new

        return self._batches(starts, row)

    def never_reached(self, pp: ImageSettings, steps: int) -> int:
        """The number of images whose canvas gets none of the first steps."""
        assert self.examples
        groups = [*self.examples.groups(self.split, pp).values()]
        reached = {number for number, _ in _turns(groups)[:steps]}
        return sum(len(group) for number, group in enumerate(groups) if number not in reached)

    def largest_batch(self, size: int, pp: ImageSettings) -> Self:
        """`on_largest_canvas`."""
        return self.on_largest_canvas(pp)

    def on_largest_canvas(self, pp: ImageSettings) -> Self:
        """With only the training images that need the most memory."""
        assert self.examples
        groups = self.examples.groups(self.split, pp)
        scenes = [self.split.scenes[index] for index in groups[max(groups, key=math.prod)]]
        return dataclasses.replace(self, split=dataclasses.replace(self.split, scenes=scenes))

    def _row(self, scene: Scene, make: Callable[[Pixels], Example]) -> _Row:
        try:
            pixels, failure = scene.pixels(self.split.tones), ""
        except UnreadableImageError as error:
            pixels, failure = np.full((*scene.size, 3), 128, np.uint8), str(error)
        for screen in self.split.screens:
            failure = failure or screen(pixels) or ""
        return make(pixels) | {"mask": np.array(not failure)}, failure

    def _batches(self, starts: Sequence[int], row: Callable[[int], _Row]) -> Batches:
        reading = Reading(self.host, self.hosts, self.workers, group=1, loader=self.loader)
        return reading.batches(starts, row, _stacked)


def _turns(groups: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    """A group and a count for each step of a cycle. A group has a step for each of its images."""
    turns = ((number, turn) for number, group in enumerate(groups) for turn in range(len(group)))
    return sorted(turns, key=lambda x: (x[1] + 0.5) / len(groups[x[0]]))


def _stacked(rows: Sequence[_Row]) -> Batch:
    arrays = {name: np.stack([example[name] for example, _ in rows]) for name in rows[0][0]}
    return Batch(arrays, [failure for _, failure in rows if failure])
