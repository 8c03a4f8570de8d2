"""Batches of uint8 images, read in parallel through Grain.

A training batch depends only on the seed and the step, so a run resumes exactly, on any number of
devices. An unreadable image keeps its place in its batch, and is masked out.
"""

import contextlib
import os
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import grain
import numpy as np

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import ImageSettings
from vit_jax.data import crops
from vit_jax.data.batch import Batch
from vit_jax.data.decode import Pixels, UnreadableImageError
from vit_jax.data.memory import Read, remembering
from vit_jax.data.source import Split

_MAX_THREADS = 32
_GROUP_SIZE = 16

Batches = Generator[Batch, None, None]


class _Example(NamedTuple):
    image: Pixels | crops.View  # A view has been left for the device to enlarge.
    label: int


class _Ungroup(grain.experimental.FlatMapTransform):
    def flat_map(self, element: list[Any]) -> list[Any]:
        return element


class Loader:
    """Reads one split for one model. Training keeps up to `cache_mb` of decoded images."""

    def __init__(self, split: Split, preprocessing: Preprocessing, cache_mb: int = 0) -> None:
        self.split, self._preprocessing, self._cache_mb = split, preprocessing, cache_mb
        self._small_shape = self._find_small_shape()

    def training(self, size: int, pp: ImageSettings, seed: int, steps: range) -> Batches:
        """Full batches for the given steps, counted from 0. Each epoch is shuffled anew."""
        read = remembering(self._reader(crops.needed_side(self._preprocessing, pp)), self._cache_mb)

        def example(index: int, rng: np.random.Generator) -> _Example | str:
            return self._example(
                read, index, lambda x: crops.training_view(x, self._preprocessing, pp, rng)
            )

        indices = grain.MapDataset.range(self.split.size).seed(seed).shuffle().repeat()
        examples = indices.random_map(example)[steps.start * size : steps.stop * size]
        return self._batches(examples, size)

    def evaluation(self, size: int) -> Batches:
        """Every image once, in order. The last batch is padded."""

        def example(index: int) -> _Example | str:
            return self._example(
                self.split.read, index, lambda x: crops.evaluation_view(x, self._preprocessing)
            )

        return self._batches(grain.MapDataset.range(self.split.size).map(example), size)

    def _find_small_shape(self) -> tuple[int, ...] | None:
        """The shape of the split's images, if they seem to share one that is under the model's."""
        shapes = self.split.sample_shapes()
        if len(shapes) != 1:
            return None
        (shape,), size = shapes, self._preprocessing.size
        return shape if shape[0] < size[0] and shape[1] < size[1] else None

    def _reader(self, needed_side: int | None) -> Read:
        if needed_side and (reduced := self.split.read_reduced):
            return lambda index: reduced(index, needed_side)
        return self.split.read

    def _example(
        self, read: Read, index: int, choose: Callable[[Pixels], crops.View]
    ) -> _Example | str:
        try:
            pixels, label = read(index)
        except UnreadableImageError as error:
            return str(error)
        view = choose(pixels)
        small = pixels.shape == self._small_shape
        return _Example(view if small else crops.render(view, self._preprocessing), label)

    def _batches(self, examples: grain.MapDataset, size: int) -> Batches:
        threads = min(os.cpu_count() or 1, _MAX_THREADS)
        # A thread takes several images at a time, which spreads the cost of handing work to it.
        groups = examples.batch(_GROUP_SIZE, batch_fn=list).to_iter_dataset(
            grain.ReadOptions(threads, prefetch_buffer_size=max(size // _GROUP_SIZE, 2 * threads))
        )
        singles = grain.experimental.FlatMapIterDataset(groups, _Ungroup())
        batches = singles.batch(size, batch_fn=lambda group: self._collate(group, size))
        ahead = grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=1)
        with contextlib.closing(ahead.__iter__()) as iterator:
            yield from iterator

    def _collate(self, group: Sequence[_Example | str], size: int) -> Batch:
        """One image of another shape makes the host resize its whole batch."""
        examples = {row: item for row, item in enumerate(group) if not isinstance(item, str)}
        small = self._small_shape
        if not all(isinstance(example.image, crops.View) for example in examples.values()):
            small = None
        arrays: dict[str, Any] = {
            "image": np.zeros((size, *(small or (*self._preprocessing.size, 3))), np.uint8),
            "label": np.zeros(size, np.int32),
            "mask": np.zeros(size, np.bool_),
        }
        if small:
            arrays["box"] = np.tile(np.array([0, 0, 1, 1], np.float32), (size, 1))
        for row, (image, label) in examples.items():
            arrays["label"][row], arrays["mask"][row] = label, True
            if not isinstance(image, crops.View):
                arrays["image"][row] = image
            elif small:
                arrays["image"][row], arrays["box"][row] = image.pixels, image.box
            else:
                arrays["image"][row] = crops.render(image, self._preprocessing)
        return Batch(arrays, [item for item in group if isinstance(item, str)])
