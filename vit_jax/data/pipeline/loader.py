"""Batches of uint8 images, read by threads or by worker processes.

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
from vit_jax.data.decode import Pixels, UnreadableImageError
from vit_jax.data.images import pixels_of
from vit_jax.data.pipeline import streaming
from vit_jax.data.pipeline.batch import Batch
from vit_jax.data.pipeline.batching import Batches, Reading, process_count, starts_of
from vit_jax.data.pipeline.image_cache import Read, remembering
from vit_jax.data.source import Label, Source, Split
from vit_jax.errors import UserError

_GROUP_SIZE = 16  # It spreads the cost of handing work to a thread.
_PADDING = ""  # In place of the message of an unreadable image.
_NO_AUGMENTATION = AugmentSettings()


class Feed(Protocol):
    """What the loop reads a split through. `Loader` describes the methods."""

    @property
    def split(self) -> Source:
        """The images."""

    def training(
        self, size: int, pp: ImageSettings, seed: int, steps: range, aug: AugmentSettings
    ) -> Batches:
        """Full, shuffled batches."""

    def evaluation(self, size: int) -> Batches:
        """Every image once."""

    def largest_batch(self, size: int, pp: ImageSettings) -> "Feed":
        """For a dry run: a feed whose first batch is quick to make, and needs the most memory."""


class _Example(NamedTuple):
    image: Pixels | crops.View  # A view has been left for the device to enlarge.
    label: Label


class Loader:
    """Reads one split for one model. Training keeps up to `cache_mb` of decoded images.

    Sizes are those of whole batches. A loader reads and yields only the share of `host`.
    With `chances`, training draws each image by its own, rather than once in an epoch.
    `loader` and `stream_window` are the config's keys.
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
        self.split = split.in_tones(preprocessing.tones)
        self._preprocessing, self._cache_mb = preprocessing, cache_mb
        self._host, self._hosts, self._chances = host, hosts, chances
        self._reading = Reading(host, hosts, workers, _GROUP_SIZE, loader)
        if stream_window and chances is not None:
            raise UserError(
                "class_balance=sampling draws images from anywhere, and stream_window reads them "
                "in order; use class_balance=weights."
            )
        self._stream_window = stream_window
        self._no_label = _blank_label(split)
        self._small_shape = None if resize_on_host else self._find_small_shape(split)

    def training(
        self,
        size: int,
        pp: ImageSettings,
        seed: int,
        steps: range,
        aug: AugmentSettings = _NO_AUGMENTATION,
    ) -> Batches:
        """Full batches for the given steps, counted from 0. Each epoch is shuffled anew."""
        batches_of = self._streamed if self._stream_window else self._shuffled
        with contextlib.closing(batches_of(size, pp, seed, steps, aug.repeats)) as batches:
            for step, batch in zip(steps, batches, strict=True):
                rng = np.random.default_rng([seed, step])
                for name, rows in batch_augment.draw(
                    aug, size, self._preprocessing.size, rng
                ).items():
                    batch.arrays[name] = np.split(rows, self._hosts)[self._host]
                yield batch

    def drawn(self, size: int, seed: int, steps: range, aug: AugmentSettings) -> Iterable[int]:
        """The images in `training`'s batches."""
        places = range(steps.start * size, steps.stop * size)
        if self._stream_window:
            stream = self._stream(size, aug.repeats, seed)
            return (stream[_repeated(place, size, stream.rows)] for place in places)
        return map(self._order(size, aug.repeats, seed).__getitem__, places)

    def evaluation(self, size: int) -> Batches:
        """Every image once, in order. The last batch is padded."""

        def example(index: int) -> _Example | str:
            if index >= self.split.size:
                return _PADDING
            return self._example(
                self.split.read, index, lambda x: crops.evaluation_view(x, self._preprocessing)
            )

        steps = range(math.ceil(self.split.size / size))
        return self._reading.batches(starts_of(steps, size), example, self._collate)

    def largest_batch(self, size: int, pp: ImageSettings) -> Self:
        """All of its batches are alike."""
        return self

    def _shuffled(
        self, size: int, pp: ImageSettings, seed: int, steps: range, repeats: int
    ) -> Batches:
        read = self._reader(crops.needed_side(self._preprocessing, pp))
        read = remembering(read, self._cache_mb, process_count(self._reading.workers))
        examples = self._cropped(self._order(size, repeats, seed), read, pp)
        return self._reading.batches(starts_of(steps, size), examples, self._collate)

    def _streamed(
        self, size: int, pp: ImageSettings, seed: int, steps: range, repeats: int
    ) -> Batches:
        import grain

        stream = self._stream(size, repeats, seed)
        windows = streaming.Windows(self.split, stream)
        side = crops.needed_side(self._preprocessing, pp)

        def read(place: int) -> tuple[Pixels, Label]:
            copy = place % size // stream.rows
            image, name, label = windows.take(_repeated(place, size, stream.rows), copy)
            return pixels_of(image, name, side, self._preprocessing.tones), label

        examples = self._cropped(grain.MapDataset.range(sys.maxsize).seed(seed), read, pp)
        reading = dataclasses.replace(self._reading, lane_rows=stream.lane_rows)
        with contextlib.closing(windows):
            yield from reading.batches(starts_of(steps, size), examples, self._collate)

    def _cropped(self, keys: Any, read: Read, pp: ImageSettings) -> Callable[[int], _Example | str]:
        """From a place to a random crop of what `read` gives for that place's key."""

        def example(key: int, rng: np.random.Generator) -> _Example | str:
            return self._example(
                read, key, lambda x: crops.training_view(x, self._preprocessing, pp, rng)
            )

        return keys.random_map(example).__getitem__

    def _stream(self, size: int, repeats: int, seed: int) -> streaming.Order:
        shards = streaming.shards_of(self.split)
        return streaming.Order(shards, math.ceil(size / repeats), self._stream_window, seed)

    def _order(self, size: int, repeats: int, seed: int) -> Any:
        """Each place's image. Repeats (Hoffer et al., 2020) lie far apart in one batch."""
        import grain

        indices = grain.MapDataset.range(self.split.size).seed(seed).shuffle().repeat()
        if self._chances is not None:
            ends = np.cumsum(self._chances)[:-1]
            indices = indices.random_map(
                lambda _, rng: int(ends.searchsorted(rng.random(), "right"))
            )
        if repeats == 1:
            return indices
        distinct, places = math.ceil(size / repeats), grain.MapDataset.range(len(indices))
        return places.map(lambda i: indices[_repeated(i, size, distinct)]).seed(seed)

    def _find_small_shape(self, split: Split) -> tuple[int, ...] | None:
        """The shape of the split's images, if they seem to share one that is under the model's."""
        shapes = split.sample_shapes()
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
        for screen in self.split.screens:
            if message := screen(pixels):
                return message
        view = choose(pixels)
        small = pixels.shape == self._small_shape
        return _Example(view if small else crops.render(view, self._preprocessing), label)

    def _collate(self, group: Sequence[_Example | str]) -> Batch:
        """One image of another shape makes the host resize its whole batch."""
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


def _repeated(place: int, size: int, distinct: int) -> int:
    """The place that it would have if batches held only their `distinct` images."""
    return place // size * distinct + place % size % distinct


def _blank_label(split: Split) -> np.ndarray:
    """A split whose labels are vectors has `read_label`."""
    shape = np.shape(split.read_label(0)) if split.read_label else ()
    return np.zeros(shape, np.float32 if shape else np.int32)
