"""Loads a classifier's batches of uint8 images, with threads or with worker processes.

A training batch depends only on the seed and the step, so a run resumes exactly, on any number of
hosts, devices and workers. An unreadable image keeps its place in its batch, and is masked out.
"""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings, ImageSettings
from vit_jax.data.augment import batch_augment, crops
from vit_jax.data.damage import UnreadableImageError
from vit_jax.data.images import pixels_of
from vit_jax.data.pipeline import streaming
from vit_jax.data.pipeline.batch import Batch
from vit_jax.data.pipeline.batching import Batches, BatchReader, batch_starts, process_count
from vit_jax.data.pipeline.image_cache import CachedReader, Read
from vit_jax.data.pixel_range import Pixels
from vit_jax.data.source import Label, Source, Split
from vit_jax.errors import UserError

_GROUP_SIZE = 16  # It spreads the cost of handing work to a thread.
_PADDING = ""  # In place of the message of an unreadable image.
_NO_AUGMENTATION = AugmentSettings()


class Feed(Protocol):
    """What the training loop needs of a loader. `size` is the batch size over all hosts."""

    @property
    def split(self) -> Source:
        """The split that is read."""

    def training(
        self, size: int, pp: ImageSettings, seed: int, steps: range, aug: AugmentSettings
    ) -> Batches:
        """Yields a full, shuffled batch for each of the `steps`."""

    def evaluation(self, size: int) -> Batches:
        """Yields batches that hold every image once."""

    def largest_batch(self, size: int, pp: ImageSettings) -> "Feed":
        """Returns a loader for a dry run, whose first batch is the one that needs most memory."""


class _Example(NamedTuple):
    image: Pixels | crops.View  # A view has been left for the device to enlarge.
    label: Label


class Loader:
    """Reads one split for one model, and yields only the share of each batch that is `host`'s.

    With `chances`, training draws images with those probabilities, and not once in each epoch.
    `cache_mb`, `workers`, `resize_on_host`, `loader` and `stream_window` are config keys.
    """

    def __init__(
        self,
        split: Split,
        preprocessing: Preprocessing,
        cache_mb: int = 0,
        *,
        host: int = 0,
        hosts: int = 1,
        workers: int | None = None,
        resize_on_host: bool = False,
        chances: np.ndarray | None = None,
        loader: str = "auto",
        stream_window: int = 0,
    ) -> None:
        self.split = split.with_pixel_options(preprocessing.pixel_options)
        self._preprocessing, self._cache_mb = preprocessing, cache_mb
        self._host, self._hosts, self._chances = host, hosts, chances
        self._reading = BatchReader(host, hosts, workers, _GROUP_SIZE, loader)
        if stream_window and chances is not None:
            raise UserError(
                "class_balance=sampling draws images from anywhere, and stream_window reads them "
                "in order; use class_balance=weights."
            )
        self._stream_window = stream_window
        label_shape = np.shape(split.read_label(0)) if split.read_label else ()
        self._no_label = np.zeros(label_shape, np.float32 if label_shape else np.int32)
        self._small_shape = None if resize_on_host else self._find_small_shape(split)

    def training(
        self,
        size: int,
        pp: ImageSettings,
        seed: int,
        steps: range,
        aug: AugmentSettings = _NO_AUGMENTATION,
    ) -> Batches:
        """Yields a full batch for each of the `steps`, counted from 0. Each epoch is reshuffled."""
        batches_of = self._streamed if self._stream_window else self._shuffled
        with contextlib.closing(batches_of(size, pp, seed, steps, aug.repeats)) as batches:
            for step, batch in zip(steps, batches, strict=True):
                rng = np.random.default_rng([seed, step])
                choices = batch_augment.draw(aug, size, self._preprocessing.size, rng)
                for name, rows in choices.items():
                    batch.arrays[name] = np.split(rows, self._hosts)[self._host]
                yield batch

    def drawn(self, size: int, seed: int, steps: range, aug: AugmentSettings) -> Iterable[int]:
        """Returns the indices of the images in `training`'s batches, without reading them."""
        positions = range(steps.start * size, steps.stop * size)
        if self._stream_window:
            stream = self._stream_order(size, aug.repeats, seed)
            return (stream[_without_repeats(position, size, stream.rows)] for position in positions)
        return map(self._shuffled_order(size, aug.repeats, seed).__getitem__, positions)

    def evaluation(self, size: int) -> Batches:
        """Yields batches that hold every image once, in order. The last batch is padded."""

        def example(index: int) -> _Example | str:
            if index >= self.split.size:
                return _PADDING
            return self._read_example(
                self.split.read, index, lambda x: crops.evaluation_view(x, self._preprocessing)
            )

        steps = range(math.ceil(self.split.size / size))
        return self._reading.batches(batch_starts(steps, size), example, self._collate)

    def largest_batch(self, size: int, pp: ImageSettings) -> Self:
        """Returns this loader, since all its batches have one shape."""
        return self

    def _shuffled(
        self, size: int, pp: ImageSettings, seed: int, steps: range, repeats: int
    ) -> Batches:
        """Yields training batches whose images are read from anywhere in the split."""
        side, reduced = crops.needed_side(self._preprocessing, pp), self.split.read_reduced
        read: Read = (lambda index: reduced(index, side)) if side and reduced else self.split.read
        read = CachedReader(read, self._cache_mb * 10**6, process_count(self._reading.workers))
        examples = self._random_crops(self._shuffled_order(size, repeats, seed), read, pp)
        return self._reading.batches(batch_starts(steps, size), examples, self._collate)

    def _streamed(
        self, size: int, pp: ImageSettings, seed: int, steps: range, repeats: int
    ) -> Batches:
        """Yields training batches whose images are read forward through the shards."""
        import grain

        stream = self._stream_order(size, repeats, seed)
        windows = streaming.WindowReader(self.split, stream)
        side = crops.needed_side(self._preprocessing, pp)

        def read(position: int) -> tuple[Pixels, Label]:
            copy = position % size // stream.rows
            image, name, label = windows.take(_without_repeats(position, size, stream.rows), copy)
            return pixels_of(image, name, side, self._preprocessing.pixel_options), label

        examples = self._random_crops(grain.MapDataset.range(sys.maxsize).seed(seed), read, pp)
        reading = dataclasses.replace(self._reading, lane_rows=stream.lane_rows)
        with contextlib.closing(windows):
            yield from reading.batches(batch_starts(steps, size), examples, self._collate)

    def _random_crops(
        self, keys: Any, read: Read, pp: ImageSettings
    ) -> Callable[[int], _Example | str]:
        """Returns a function from a position to a random crop of `read(keys[position])`."""

        def example(key: int, rng: np.random.Generator) -> _Example | str:
            return self._read_example(
                read, key, lambda x: crops.training_view(x, self._preprocessing, pp, rng)
            )

        return keys.random_map(example).__getitem__

    def _stream_order(self, size: int, repeats: int, seed: int) -> streaming.StreamOrder:
        shards = streaming.shards_of(self.split)
        return streaming.StreamOrder(shards, math.ceil(size / repeats), self._stream_window, seed)

    def _shuffled_order(self, size: int, repeats: int, seed: int) -> Any:
        """Maps positions to image indices. Repeats (Hoffer et al., 2020) share a batch."""
        import grain

        indices = grain.MapDataset.range(self.split.size).seed(seed).shuffle().repeat()
        if self._chances is not None:
            ends = np.cumsum(self._chances)[:-1]
            indices = indices.random_map(
                lambda _, rng: int(ends.searchsorted(rng.random(), "right"))
            )
        if repeats == 1:
            return indices
        distinct, positions = math.ceil(size / repeats), grain.MapDataset.range(len(indices))
        return positions.map(lambda i: indices[_without_repeats(i, size, distinct)]).seed(seed)

    def _find_small_shape(self, split: Split) -> tuple[int, ...] | None:
        """Returns the first images' shape, if they share one that is smaller than the model's."""
        shapes = split.sample_shapes()
        if len(shapes) != 1:
            return None
        (shape,), size = shapes, self._preprocessing.size
        return shape if shape[0] < size[0] and shape[1] < size[1] else None

    def _read_example(
        self, read: Read, index: int, choose_view: Callable[[Pixels], crops.View]
    ) -> _Example | str:
        """Returns an image's crop and label, or a message that says why it is masked out."""
        try:
            pixels, label = read(index)
        except UnreadableImageError as error:
            error.require_no_outage(self.split.known_damaged)
            return str(error)
        for screen in self.split.screens:
            if message := screen(pixels):
                return message
        view = choose_view(pixels)
        small = pixels.shape == self._small_shape
        return _Example(view if small else crops.render(view, self._preprocessing), label)

    def _collate(self, group: Sequence[_Example | str]) -> Batch:
        """Stacks examples. They are left for the device to enlarge only if all are small."""
        examples = {row: item for row, item in enumerate(group) if not isinstance(item, str)}
        small, size = self._small_shape, len(group)
        if not all(isinstance(example.image, crops.View) for example in examples.values()):
            if small and self._hosts > 1:  # They must all run the same program.
                raise UserError(
                    f"The first images of {self.split.name} share one size, but later ones differ; "
                    "on several hosts, that needs --config.pp.resize_on_host."
                )
            small = None
        arrays: dict[str, Any] = {
            "image": np.zeros((size, *(small or (*self._preprocessing.size, 3))), np.uint8),
            "label": np.repeat(self._no_label[None], size, axis=0),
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
        return Batch(arrays, [item for item in group if isinstance(item, str) and item])


def _without_repeats(position: int, size: int, distinct: int) -> int:
    """Returns what a position would be if each batch held only its `distinct` images."""
    return position // size * distinct + position % size % distinct
