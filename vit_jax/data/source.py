"""What every source of images offers, whatever their targets. A layout implements `Dataset`."""

import bisect
import dataclasses
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from vit_jax.config.preprocessing import Tones
from vit_jax.data.decode import Pixels, UnreadableImageError, decode_image
from vit_jax.data.images import pixels_of
from vit_jax.errors import UserError

T = TypeVar("T")
# A class's number; or, for many labels and for regression, a float32 value for each class.
Label = Any
Screen = Callable[[Pixels], str | None]

COPY_PREFIX = "images_"

_SAMPLE_SIZE = 16
_SLICE = re.compile(r"([\w-]+)(?:\[(-?[\d.]+%?)?:(-?[\d.]+%?)?])?")


class Address(NamedTuple):
    """What a user says of a data set. The fields are config keys, but for the last two.

    `model_classes` are those of a model that is to be scored, which may settle a choice of columns.
    Unless it `needs_labels`, a source may give images that have none.
    """

    name: str
    tfds_data_dir: str | None = None
    tfds_manual_dir: str | None = None
    image_folder: str | None = None
    num_classes: int | None = None
    ignore_label: int | None = None
    class_table: str | None = None
    problem: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    model_classes: tuple[str, ...] | None = None
    needs_labels: bool = True

    @property
    def path(self) -> Path:
        """The name as a path, which may not exist."""
        return Path(self.name).expanduser()

    @property
    def is_tfds(self) -> bool:
        """Whether nothing is there, or else a set that TFDS has prepared."""
        return not self.path.exists() or (self.path / "dataset_info.json").exists()

    @property
    def for_tfds(self) -> tuple[str, str | None, str | None]:
        """The set's name or folder, and TFDS's two folders."""
        name = str(self.path) if self.path.is_dir() else self.name
        return name, self.tfds_data_dir, self.tfds_manual_dir


class Source(Protocol):
    """A split: `Split` has a class for each image, and `dense.source.Scenes` its annotations."""

    @property
    def name(self) -> str:
        """As a user would write it."""

    @property
    def size(self) -> int:
        """The number of images."""

    @property
    def fingerprint(self) -> str:
        """Changes when the split comes to hold other examples."""

    def read(self, index: int, /) -> tuple[Pixels, Any]:
        """An image and its target. It raises `UnreadableImageError` for a bad image."""

    def check(self) -> None:
        """Reads the first few examples, so that a wrong setting shows at once."""


class Encoded(NamedTuple):
    """An image as it is stored, a name for it in messages, and its class."""

    data: bytes
    name: str
    label: Label


@dataclasses.dataclass(frozen=True)
class Split:
    """Labelled images in a fixed order.

    Attributes:
      read: from an index to the pixels and the class. Threads call it at the same time. It raises
        `UnreadableImageError` for a bad image.
      fingerprint: changes when the split comes to hold other examples.
      read_reduced: if the source has it, `read` with `decode_image`'s `needed_side` as well.
      read_encoded: if the source has it, an image before it is decoded.
      class_sizes: if the source knows it unread, the number of images in each class.
      read_label: if the source knows it unread, an image's class.
      parts: if it is known to be some other splits end to end, those.
      read_stored: as `read_encoded`, but the image may have any form that `data.images` takes.
        Only with it does a split follow a model's `Tones`.
      groups: if some images belong together, such as one patient's, a number for each's group.
      within: if it is a `subset`, the split that it is of, and the indices there.
      stored_at: if the images lie in shards, gives a row for each: its shard, and its place there.
      screens: a loader shows each of these an image's pixels, and masks the image out if one
        returns a message. They keep copies of held-out images out of a large training split.
    """

    name: str
    size: int
    read: Callable[[int], tuple[Pixels, int]]
    fingerprint: str
    read_reduced: Callable[[int, int], tuple[Pixels, int]] | None = None
    read_encoded: Callable[[int], Encoded] | None = None
    class_sizes: tuple[int, ...] | None = None
    read_label: Callable[[int], int] | None = None
    parts: tuple["Split", ...] = ()
    read_stored: Callable[[int], tuple[Any, str, Label]] | None = None
    groups: np.ndarray | None = dataclasses.field(default=None, compare=False)
    within: tuple["Split", Sequence[int]] | None = dataclasses.field(default=None, compare=False)
    stored_at: Callable[[], np.ndarray] | None = None
    screens: tuple[Screen, ...] = dataclasses.field(default=(), compare=False)

    @classmethod
    def of_encoded(
        cls, name: str, size: int, read_encoded: Callable[[int], Encoded], fingerprint: str
    ) -> Self:
        """A split of image files."""

        def read(index: int, needed_side: int | None = None) -> tuple[Pixels, int]:
            image = read_encoded(index)
            return decode_image(image.data, image.name, needed_side), image.label

        return cls(name, size, read, fingerprint, read, read_encoded, read_stored=read_encoded)

    @classmethod
    def joined(cls, name: str, parts: Sequence["Split"]) -> Self:
        """Some splits, end to end."""
        starts = [0, *itertools.accumulate(part.size for part in parts)]

        def through(reads: list[Any]) -> Any:
            def read(index: int, *rest: int) -> Any:
                number = bisect.bisect_right(starts, index) - 1
                return reads[number](index - starts[number], *rest)

            return read if all(reads) else None

        def reduced(part: Split) -> Any:
            return part.read_reduced or (lambda index, _: part.read(index))

        return cls(
            name,
            starts[-1],
            through([part.read for part in parts]),
            "+".join(part.fingerprint for part in parts),
            through([*map(reduced, parts)]),
            read_label=through([part.read_label for part in parts]),
            parts=tuple(parts),
            read_stored=through([part.read_stored for part in parts]),
            screens=tuple(screen for part in parts for screen in part.screens),
        )

    def __post_init__(self) -> None:
        if not self.size:
            raise UserError(f"The split {self.name!r} has no images.")

    def label(self, index: int) -> Label:
        """An image's class, with as little reading as the source allows."""
        if self.read_label:
            return self.read_label(index)
        return self.read_encoded(index).label if self.read_encoded else self.read(index)[1]

    def labels(self) -> list[Label]:
        """Each image's."""
        return [*map(self.read_label or self.label, range(self.size))]

    def subset(self, name: str, indices: Sequence[int]) -> "Split":
        """Some of the images, in the order given."""

        def through(read: Callable[..., T]) -> Callable[..., T]:
            return lambda index, *rest: read(indices[index], *rest)

        identity = repr((self.fingerprint, list(indices)))
        return Split(
            name,
            len(indices),
            through(self.read),
            hashlib.sha256(identity.encode()).hexdigest(),
            self.read_reduced and through(self.read_reduced),
            self.read_encoded and through(self.read_encoded),
            read_label=self.read_label and through(self.read_label),
            read_stored=self.read_stored and through(self.read_stored),
            groups=None if self.groups is None else self.groups[list(indices)],
            within=(self, indices),
            screens=self.screens,
        )

    def in_tones(self, tones: Tones) -> Self:
        """The same images, as one model sees their transparency and their depth."""
        if not (read_stored := self.read_stored):
            return self

        def read(index: int, needed_side: int | None = None) -> tuple[Pixels, Label]:
            image, name, label = read_stored(index)
            return pixels_of(image, name, needed_side, tones), label

        return dataclasses.replace(self, read=read, read_reduced=read)

    def name_of(self, index: int) -> str:
        """An image's file, or else its place."""
        read = self.read_stored or self.read_encoded
        image, name, _ = read(index) if read else (None, f"{self.name}[{index}]", None)
        return os.fspath(image) if isinstance(image, str | os.PathLike) else name

    def sample_shapes(self) -> set[tuple[int, ...]]:
        """The shapes of the first few images. It is an error if none of them can be read."""
        return {pixels.shape for pixels, _ in first_examples(self, _SAMPLE_SIZE)}

    def check(self) -> None:
        """Reads the first few images."""
        self.sample_shapes()


class Dataset(Protocol):
    """Named splits that share one list of classes. In a regression, those are the targets' names.

    It may also have:
      problem: `single_label`, which is the default, `multi_label` or `regression`.
      layout: a few words on what was read, for the log.
      split_names: its splits, each under one name.
      holds_out: whether its `test` was set aside here. It then has the split `all` too.
      overlap: from two split strings to the number of images that they share.
    """

    classes: tuple[str, ...]
    # Whether the source fixes the classes' order, rather than leaving it to their names.
    ordered: bool

    def split(self, spec: str) -> Split:
        """A split by name, or slices of splits such as `train[:90%]` and `train+test`."""

    def evaluation_split(self) -> str:
        """The name of the labelled split that is meant for evaluation."""


def checked_splits(dataset: Any, train: str, test: str | None) -> tuple[Any, Any]:
    """Returns the named training and evaluation splits, once their first images have been read."""
    splits = dataset.split(train), dataset.split(test or dataset.evaluation_split())
    for split in splits:
        split.check()
    return splits


def first_examples(split: Source, count: int) -> Iterator[tuple[Pixels, Any]]:
    """Those of the first few that can be read. It is an error if none can."""
    indices, failures = range(min(split.size, count)), []
    for index in indices:
        try:
            yield split.read(index)
        except UnreadableImageError as error:
            failures.append(error)
    if len(failures) == len(indices):
        raise UserError(
            f"None of the first {len(failures)} images in {split.name} is usable. {failures[0]}"
        )


def name_of_copies(classes: Sequence[str], splits: Iterable[Split]) -> str:
    """How the name of a prepared copy of this data starts, and so its splits' fingerprints."""
    identity = repr((classes, [split.fingerprint for split in splits]))
    return f"{COPY_PREFIX}{hashlib.sha256(identity.encode()).hexdigest()[:8]}"


def select(spec: str, splits: Mapping[str, Sequence[T]]) -> list[T]:
    """Applies a split string in TFDS's syntax to splits that are lists."""
    chosen: list[T] = []
    for part in spec.replace(" ", "").split("+"):
        match = _SLICE.fullmatch(part)
        if not match or match[1] not in splits:
            raise no_such_split(spec, list(splits))
        items = splits[match[1]]
        try:
            start, stop = (_boundary(text, len(items)) for text in match.groups()[1:])
        except ValueError as error:
            raise UserError(f"Can't take the slice {part}: {error}.") from error
        chosen += items[start:stop]
    return chosen


def no_such_split(spec: str, names: Sequence[str]) -> UserError:
    """The error for a split string that a data set can't serve."""
    return UserError(
        f"The data has no split {spec!r}; use one of {', '.join(names)}, "
        f"or a slice such as {names[0]}[:90%]."
    )


def problem_of(dataset: Any) -> str:
    """What a data set's labels are."""
    return str(getattr(dataset, "problem", "single_label"))


def overlap(dataset: Any, first: Any, second: Any) -> int:
    """The number of images that two of its splits are known to share."""
    if hasattr(dataset, "overlap"):
        return int(dataset.overlap(first.name, second.name))
    ours, theirs = ([scene.name for scene in getattr(x, "scenes", ())] for x in (first, second))
    return len({*ours} & {*theirs})


def _boundary(text: str | None, size: int) -> int | None:
    if text is None:
        return None
    index = round(float(text[:-1]) * size / 100) if text.endswith("%") else int(text)
    if abs(index) > size:
        raise ValueError(f"the split has only {size} images")
    return size + index if text.startswith("-") else index
