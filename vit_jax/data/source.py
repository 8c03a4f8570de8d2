"""Defines a `Dataset` and its `Split`s, which every layout of labelled images provides."""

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

from vit_jax.config.preprocessing import PixelOptions
from vit_jax.data.damage import UnreadableImageError
from vit_jax.data.images import pixels_of
from vit_jax.data.pixel_range import Pixels
from vit_jax.errors import UserError

T = TypeVar("T")
# A class's number. In multi-label and regression problems, it is a float32 vector instead.
Label = Any
Screen = Callable[[Pixels], str | None]

COPY_PREFIX = "images_"

_SAMPLE_SIZE = 16
_SLICE = re.compile(r"([\w-]+)(?:\[(-?[\d.]+%?)?:(-?[\d.]+%?)?])?")


class Address(NamedTuple):
    """Says where a data set is and how to read it. All fields but the last three are config keys.

    Attributes:
      model_classes: the classes of a model to be scored, which may settle a choice of columns.
      needs_labels: if false, the data set may give images that have no labels.
      wants_masks: whether the model predicts objects' masks, so that PNG maps number objects.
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
    wants_masks: bool = False

    @property
    def path(self) -> Path:
        """The name as a path, which may not exist."""
        return Path(self.name).expanduser()

    @property
    def is_tfds(self) -> bool:
        """Whether to try TFDS: the path doesn't exist, or it holds a prepared TFDS data set."""
        return not self.path.exists() or (self.path / "dataset_info.json").exists()

    @property
    def for_tfds(self) -> tuple[str, str | None, str | None]:
        """The data set's name or folder, with TFDS's `data_dir` and `manual_dir`."""
        name = str(self.path) if self.path.is_dir() else self.name
        return name, self.tfds_data_dir, self.tfds_manual_dir


class Source(Protocol):
    """Any split of a data set: a classifier's `Split`, or a dense task's annotated images."""

    @property
    def name(self) -> str:
        """The split as a user would write it, such as `train[:90%]`."""

    @property
    def size(self) -> int:
        """The number of images."""

    @property
    def fingerprint(self) -> str:
        """A string that changes if the split's examples do."""

    def read(self, index: int, /) -> tuple[Pixels, Any]:
        """Returns an image and its target, or raises `UnreadableImageError`."""

    def check(self) -> None:
        """Reads the first few examples, so that a wrong setting shows at once."""


class Encoded(NamedTuple):
    """An image file's bytes, a name for it in messages, and its label."""

    data: bytes
    name: str
    label: Label


@dataclasses.dataclass(frozen=True)
class Split:
    """Labelled images in a fixed order.

    The fields after `fingerprint` are optional. A layout sets those that it can provide cheaply.

    Attributes:
      read: returns the pixels and the label at an index, or raises `UnreadableImageError`. Several
        threads call it at once.
      fingerprint: a string that changes if the split's examples do.
      read_reduced: is `read` with a second argument, the `needed_side` of `decode_image`.
      read_encoded: returns an image file's bytes, without decoding them.
      class_sizes: the number of images in each class.
      read_label: returns an image's label, without reading the image.
      parts: the splits that were joined to make this one.
      read_stored: is `read_encoded` for an image in any form that `data.images` takes. A model's
        levels and background apply only to a split that has it.
      groups: a number for each image, shared by images that belong together, such as a patient's.
      within: the split that this is a `subset` of, and the indices there.
      stored_at: returns a row for each image, with the number of its shard and its position there.
      screens: a loader shows each of these an image's pixels, and masks the image out if one
        returns a message. They keep copies of held-out images out of a large training split.
      known_damaged: the names of the images that were damaged when the run began, if all were read.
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
    known_damaged: frozenset[str] | None = None

    @classmethod
    def of_encoded(
        cls, name: str, size: int, read_encoded: Callable[[int], Encoded], fingerprint: str
    ) -> Self:
        """Builds a split of image files."""
        read = decoding_reader(read_encoded)
        return cls(name, size, read, fingerprint, read, read_encoded, read_stored=read_encoded)

    @classmethod
    def joined(cls, name: str, parts: Sequence["Split"]) -> Self:
        """Concatenates some splits."""
        starts = [0, *itertools.accumulate(part.size for part in parts)]

        def join(readers: list[Any]) -> Any:
            def read(index: int, *rest: int) -> Any:
                part = bisect.bisect_right(starts, index) - 1
                return readers[part](index - starts[part], *rest)

            return read if all(readers) else None

        def reduced_reader(part: Split) -> Any:
            return part.read_reduced or (lambda index, _: part.read(index))

        return cls(
            name,
            starts[-1],
            join([part.read for part in parts]),
            "+".join(part.fingerprint for part in parts),
            join([reduced_reader(part) for part in parts]),
            read_label=join([part.read_label for part in parts]),
            parts=tuple(parts),
            read_stored=join([part.read_stored for part in parts]),
            screens=tuple(screen for part in parts for screen in part.screens),
        )

    def __post_init__(self) -> None:
        if not self.size:
            raise UserError(f"The split {self.name!r} has no images.")

    def label(self, index: int) -> Label:
        """Returns an image's label, with as little reading as the layout allows."""
        if self.read_label:
            return self.read_label(index)
        return self.read_encoded(index).label if self.read_encoded else self.read(index)[1]

    def labels(self) -> list[Label]:
        """Returns every image's label."""
        return list(map(self.read_label or self.label, range(self.size)))

    def subset(self, name: str, indices: Sequence[int]) -> "Split":
        """Returns a split of the images at `indices`, in that order."""

        def reindex(read: Callable[..., T]) -> Callable[..., T]:
            return lambda index, *rest: read(indices[index], *rest)

        identity = repr((self.fingerprint, list(indices)))
        return Split(
            name,
            len(indices),
            reindex(self.read),
            hashlib.sha256(identity.encode()).hexdigest(),
            self.read_reduced and reindex(self.read_reduced),
            self.read_encoded and reindex(self.read_encoded),
            read_label=self.read_label and reindex(self.read_label),
            read_stored=self.read_stored and reindex(self.read_stored),
            groups=None if self.groups is None else self.groups[list(indices)],
            within=(self, indices),
            screens=self.screens,
            known_damaged=self.known_damaged,
        )

    def with_pixel_options(self, options: PixelOptions) -> Self:
        """Returns the same split, decoded with a model's levels and background."""
        if not self.read_stored:
            return self
        read = decoding_reader(self.read_stored, options)
        return dataclasses.replace(self, read=read, read_reduced=read)

    def name_of(self, index: int) -> str:
        """Returns an image's file name, or else its position, as in `train[3]`."""
        read = self.read_stored or self.read_encoded
        if not read:
            return f"{self.name}[{index}]"
        image, name, _ = read(index)
        return os.fspath(image) if isinstance(image, str | os.PathLike) else name

    def sample_shapes(self) -> set[tuple[int, ...]]:
        """Returns the shapes of the first few images, at least one of which must be readable."""
        return {pixels.shape for pixels, _ in first_examples(self, _SAMPLE_SIZE)}

    def check(self) -> None:
        """Reads the first few images, so that a wrong setting shows at once."""
        self.sample_shapes()


class Dataset(Protocol):
    """Named splits that share one list of classes. In a regression, those are the targets' names.

    A data set may also have these attributes:
      problem: `single_label`, which is the default, `multi_label` or `regression`.
      layout: a few words on what was read, for the log.
      split_names: its splits' names, without aliases such as `val`.
      holds_out: whether its `test` was set aside here. It then has the split `all` too.
      overlap: takes two split strings, and returns the number of images that they share.
    """

    classes: tuple[str, ...]
    # Whether the source fixes the classes' order, rather than leaving it to their names.
    ordered: bool

    def split(self, spec: str) -> Split:
        """Returns a split by its name, or by a string such as `train[:90%]` or `train+test`."""

    def evaluation_split(self) -> str:
        """Returns the name of the labelled split that is meant for evaluation."""


def decoding_reader(
    read_stored: Callable[[int], tuple[Any, str, Label]], options: PixelOptions | None = None
) -> Callable[..., tuple[Pixels, Label]]:
    """Returns a function that serves as a split's `read` and its `read_reduced`."""

    def read(index: int, needed_side: int | None = None) -> tuple[Pixels, Label]:
        image, name, label = read_stored(index)
        return pixels_of(image, name, needed_side, options), label

    return read


def checked_splits(dataset: Any, train: str, test: str | None) -> tuple[Any, Any]:
    """Returns the named training and evaluation splits, once their first images have been read."""
    splits = dataset.split(train), dataset.split(test or dataset.evaluation_split())
    for split in splits:
        split.check()
    return splits


def first_examples(split: Source, count: int) -> Iterator[tuple[Pixels, Any]]:
    """Yields the readable ones among the first `count` examples. There must be at least one."""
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
    """Returns the prefix of the shards' names and fingerprints in a prepared copy of some data."""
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
    """Returns the error for a split string that a data set can't serve."""
    return UserError(
        f"The data has no split {spec!r}; use one of {', '.join(names)}, "
        f"or a slice such as {names[0]}[:90%]."
    )


def problem_of(dataset: Any) -> str:
    """Returns whether a data set is `single_label`, `multi_label` or `regression`."""
    return str(getattr(dataset, "problem", "single_label"))


def overlap(dataset: Any, first: Any, second: Any) -> int:
    """Returns the number of images that two splits of a data set are known to share."""
    if hasattr(dataset, "overlap"):
        return int(dataset.overlap(first.name, second.name))
    names = [{scene.name for scene in getattr(split, "scenes", ())} for split in (first, second)]
    return len(names[0] & names[1])


def _boundary(text: str | None, size: int) -> int | None:
    """Converts one end of a slice, such as `90%` or `-5`, to an index."""
    if text is None:
        return None
    index = round(float(text[:-1]) * size / 100) if text.endswith("%") else int(text)
    if abs(index) > size:
        raise ValueError(f"the split has only {size} images")
    return size + index if text.startswith("-") else index
