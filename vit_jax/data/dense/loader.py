"""Loads batches of whole images. The images of a batch share one canvas, on every host.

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
from vit_jax.data.dense.source import Scene, Scenes
from vit_jax.data.pipeline.batch import Batch
from vit_jax.data.pipeline.batching import Batches, BatchReader, batch_starts

_Row = tuple[Example, str]  # An example, and the reason if it is masked out.


@dataclasses.dataclass(frozen=True)
class DenseLoader:
    """Reads one split for one model, and yields this `host`'s share of each batch.

    Attributes:
      limits, stretch, like: the arguments of `canvas.for_evaluation`.
      examples: augments the images. Only training needs it.
      devices: the number on all the hosts. Evaluation's batch sizes are multiples of it.
      workers, loader: the config keys of those names.
    """

    split: Scenes
    limits: canvas.Size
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
        """Returns a batch of `size` for each step. Each canvas has a shuffled stream of images."""
        examples = self.examples
        assert examples
        shapes, groups = zip(*examples.groups(self.split, pp).items(), strict=True)
        streams = [grain.MapDataset.source(group).seed(seed).shuffle().repeat() for group in groups]
        schedule = _schedule_groups(groups)

        def read_row(place: int) -> _Row:
            step, position = divmod(place, size)
            cycle, (group, turn) = step // len(schedule), schedule[step % len(schedule)]
            index = streams[group][(cycle * len(groups[group]) + turn) * size + position]
            scene, rng = self.split.scenes[index], np.random.default_rng([seed, step, position])
            return self._read(scene, lambda x: examples.draw(scene, x, shapes[group], pp, rng))

        return self._batches(batch_starts(steps, size), read_row)

    def evaluation(self, size: int) -> Batches:
        """Returns every image once, canvas by canvas. `index` has each row's place in the split."""
        scenes, starts = self.split.scenes, [0]
        rows: list[tuple[int, bool]] = []  # An image's index, and whether it is more than padding.
        for group in canvas.group_by_canvas((scene.size for scene in scenes), self.limits).values():
            batch_size = math.ceil(min(size, len(group)) / self.devices) * self.devices
            rows += [(index, True) for index in group]
            rows += [(group[-1], False)] * (-len(group) % batch_size)
            starts += range(starts[-1] + batch_size, len(rows) + 1, batch_size)
        prepare = functools.partial(
            canvas.for_evaluation, limits=self.limits, stretch=self.stretch, like=self.like
        )

        def read_row(place: int) -> _Row:
            index, is_real = rows[place]
            example, failure = self._read(scenes[index], prepare)
            example |= {"index": np.array(index, np.int32), "mask": example["mask"] & is_real}
            return example, failure if is_real else ""

        return self._batches(starts, read_row)

    def never_reached(self, pp: ImageSettings, steps: int) -> int:
        """Returns the number of images whose canvas gets none of the first `steps` steps."""
        assert self.examples
        groups = list(self.examples.groups(self.split, pp).values())
        reached = {number for number, _ in _schedule_groups(groups)[:steps]}
        return sum(len(group) for number, group in enumerate(groups) if number not in reached)

    def largest_batch(self, size: int, pp: ImageSettings) -> Self:
        """Returns a loader of only the images on the largest canvas, which needs most memory."""
        assert self.examples
        groups = self.examples.groups(self.split, pp)
        scenes = [self.split.scenes[index] for index in groups[max(groups, key=math.prod)]]
        return dataclasses.replace(self, split=dataclasses.replace(self.split, scenes=scenes))

    def _read(self, scene: Scene, prepare: Callable[[Pixels], Example]) -> _Row:
        """Reads an example. A damaged image, or a copy of a held-out one, is masked out.

        A failure of the storage raises instead. The split's `screens` recognise the copies.
        """
        try:
            pixels, failure = scene.pixels(self.split.pixel_options), ""
        except UnreadableImageError as error:
            error.require_no_outage(self.split.known_damaged)
            pixels, failure = np.full((*scene.size, 3), 128, np.uint8), str(error)
        for screen in self.split.screens:
            failure = failure or screen(pixels) or ""
        return prepare(pixels) | {"mask": np.array(not failure)}, failure

    def _batches(self, starts: Sequence[int], read_row: Callable[[int], _Row]) -> Batches:
        reading = BatchReader(self.host, self.hosts, self.workers, group=1, loader=self.loader)
        return reading.batches(starts, read_row, _stack)


def _schedule_groups(groups: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    """Returns, for each step of a cycle, the group that trains and how many turns it has had.

    A group gets one turn for each of its images, spread evenly, so all images are seen as often.
    """
    turns = ((number, turn) for number, group in enumerate(groups) for turn in range(len(group)))
    return sorted(turns, key=lambda x: (x[1] + 0.5) / len(groups[x[0]]))


def _stack(rows: Sequence[_Row]) -> Batch:
    arrays = {name: np.stack([example[name] for example, _ in rows]) for name in rows[0][0]}
    return Batch(arrays, [failure for _, failure in rows if failure])
