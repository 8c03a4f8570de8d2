"""What every source of dense annotations offers."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from vit_jax.config.preprocessing import Tones
from vit_jax.data.decode import Pixels, decode_image, read_file
from vit_jax.data.dense import digests, headers
from vit_jax.data.dense.digests import digest
from vit_jax.data.source import Screen, first_examples, select
from vit_jax.errors import UserError, abridged

_CHECKED_FIRST = 8

T = TypeVar("T")

Size = tuple[int, int]  # A height and a width.


@dataclasses.dataclass(frozen=True, slots=True)
class Scene:
    """An image, with its objects or its label map.

    Attributes:
      name: for messages.
      size: what its annotations were made for.
      objects: COCO's annotations, each with a `bbox`, an `area`, `iscrowd` and a `category_id`.
        One that is `difficult` counts as a crowd, but is matched as one object.
      read_labels: gives each pixel's class, or -1 where it is ignored.
      path: the image's file, if it has one whose header is yet to be compared with `size`.
      held: the values that `read_labels` gives, if they are known.
      map_digest: the digest of the label map, if the reader has already taken it.
    """

    name: str
    size: Size
    read_bytes: Callable[[], bytes]
    image_id: int | str = 0
    objects: Sequence[dict[str, Any]] = ()
    read_labels: Callable[[], np.ndarray] | None = None
    path: Path | None = None
    held: tuple[int, ...] | None = None
    map_digest: str | None = None

    @classmethod
    def of_file(cls, path: Path, size: Size, is_measured: bool = False, **fields: Any) -> Self:
        """One whose image is a file. With `is_measured`, the size is from that file."""
        read = functools.partial(read_file, path)
        return cls(str(path), size, read, path=None if is_measured else path, **fields)

    def pixels(self, tones: Tones | None = None) -> Pixels:
        """Raises `UnreadableImageError` for a bad file, and `UserError` for one of another size."""
        pixels = decode_image(self.read_bytes(), self.name, tones=tones)
        if (size := pixels.shape[:2]) != self.size:
            raise UserError(self.mismatch(size))
        return pixels

    def label_digest(self) -> str:
        """Returns a digest of the objects and the label map. It reads the map only if it must."""
        of_map = self.map_digest
        if self.read_labels and not of_map:
            of_map = digests.label_map_digest(digests.region_checksums(self.read_labels()).items())
        return digest([*map(int, self.size), of_map, digests.objects_digest(self.objects)])

    def mismatch(self, size: Sequence[int]) -> str:
        """The message for an image that turns out to have another size."""
        is_turned = size == self.size[::-1]
        return (
            f"{self.name} is {size[1]}x{size[0]} pixels"
            f"{' once its EXIF rotation is applied' * is_turned}, but its "
            f"{'label map is' if self.read_labels else 'annotations are for'} "
            f"{self.size[1]}x{self.size[0]}."
        ) + is_turned * (
            " If it was annotated as it is stored, remove its EXIF rotation; if upright, correct "
            "the annotated size."
        )


@dataclasses.dataclass(frozen=True)
class Scenes:
    """A `Source`.

    Attributes:
      category_ids: for objects, the annotations' number for each class.
      placeholder: the name of a category 0 that the annotations list, and that is no class.
      tones: those of the model that reads it.
      screens: as in `data.source.Split`.
    """

    name: str
    scenes: Sequence[Scene]
    classes: tuple[str, ...]
    fingerprint: str
    category_ids: tuple[int, ...] = ()
    ignore_label: int | None = None
    placeholder: str | None = None
    tones: Tones | None = None
    screens: tuple[Screen, ...] = dataclasses.field(default=(), compare=False)

    def __post_init__(self) -> None:
        if not self.scenes:
            raise UserError(f"The split {self.name!r} has no images.")

    @property
    def size(self) -> int:
        """The number of images."""
        return len(self.scenes)

    @property
    def class_sizes(self) -> tuple[int, ...] | None:
        """Each class's objects, crowds aside, or the number of label maps that hold it."""
        if self.category_ids:
            objects = (x for scene in self.scenes for x in scene.objects if not x["iscrowd"])
            counts = collections.Counter(x["category_id"] for x in objects)
            return tuple(counts[number] for number in self.category_ids)
        if any(scene.held is None for scene in self.scenes):
            return None
        counts = collections.Counter(label for x in self.scenes for label in x.held or ())
        return tuple(counts[label] for label in range(len(self.classes)))

    @functools.cached_property
    def label_fingerprint(self) -> str:
        """A digest of the class names and of every annotation, whatever the files' paths."""
        header = [*map(str, self.classes)], [*map(int, self.category_ids)]
        return digest([header, *(scene.label_digest() for scene in self.scenes)])

    def read(self, index: int) -> tuple[Pixels, Scene]:
        """An image and its annotations."""
        return self.scenes[index].pixels(self.tones), self.scenes[index]

    def read_stored(self, index: int) -> tuple[bytes, str, Scene]:
        """An image before it is decoded, its name, and its annotations."""
        scene = self.scenes[index]
        return scene.read_bytes(), scene.name, scene

    def subset(self, name: str, indices: Sequence[int]) -> Self:
        """Some of the images, in the order given."""
        scenes, fingerprint = (
            [self.scenes[n] for n in indices],
            digest([self.fingerprint, *indices]),
        )
        return dataclasses.replace(self, name=name, scenes=scenes, fingerprint=fingerprint)

    def in_tones(self, tones: Tones) -> Self:
        """The same images, as one model sees their transparency and their depth."""
        return dataclasses.replace(self, tones=tones)

    def known_as(self, labels: Sequence[str] | None) -> Self:
        """With the placeholder as a class, for a model that has an output for it."""
        if labels != (classes := (self.placeholder or "", *self.classes)) or not self.placeholder:
            return self
        ids = (0, *self.category_ids)
        return dataclasses.replace(self, classes=classes, category_ids=ids, placeholder=None)

    def check(self) -> None:
        """Compares every image's header with its annotations, and reads the first few."""
        self._check_sizes()
        list(first_examples(self, _CHECKED_FIRST))

    def _check_sizes(self) -> None:
        scenes = [scene for scene in self.scenes if scene.path]
        sizes = headers.of_each(headers.upright_size, [x.path for x in scenes if x.path])
        pairs = zip(scenes, sizes, strict=True)
        if wrong := [(scene, size) for scene, size in pairs if size and size != scene.size]:
            (scene, size), others = wrong[0], abridged([x.name for x, _ in wrong[1:]], 3)
            raise UserError(scene.mismatch(size) + f" Also amiss: {others}." * bool(others))


class DenseDataset(Protocol):
    """Named splits. It may also have `layout`: a few words on what was read, for the log."""

    @property
    def split_names(self) -> Collection[str]:
        """Those that have annotations."""

    def split(self, spec: str) -> Scenes:
        """A split by name, or slices of splits such as `train[:90%]`."""

    def evaluation_split(self) -> str:
        """The name of the split that is meant for evaluation."""
        if not (name := evaluation_split(self)):
            raise UserError(
                "The data has no validation or test split; set --config.pp.test, or name slices "
                "such as pp.train=train[:90%] and pp.test=train[90%:]."
            )
        return name


def evaluation_split(dataset: DenseDataset) -> str | None:
    """The validation split, or else the test split, if there is one."""
    for start in ("val", "test"):
        if any(name.startswith(start) for name in dataset.split_names):
            return _resolved(start, dataset.split_names)
    return None


def named_in(spec: str, names: Collection[str]) -> dict[str, str]:
    """From each name in a split string to the data's own: `train` is `train2017` or `training`."""
    typed = re.sub(r"\[.*?]| ", "", spec).split("+")
    return {name: _resolved(name, names) for name in typed}


def selected(spec: str, names: Collection[str], load: Callable[[str], Sequence[T]]) -> list[T]:
    """Applies a split string, and loads only the splits that it names."""
    return select(spec, {typed: load(name) for typed, name in named_in(spec, names).items()})


def of_objects(spec: str, scenes: Sequence[Scene], categories: Mapping[int, str]) -> Scenes:
    """A split whose fingerprint has each image's id, and its objects' classes and boxes."""
    facts = (
        (x.image_id, [(y["category_id"], y["bbox"], y["iscrowd"]) for y in x.objects])
        for x in scenes
    )
    return Scenes(spec, scenes, tuple(categories.values()), digest(facts), tuple(categories))


def image_id_of(path: Path) -> int | str:
    """For COCO's results files: the file's stem, as a number if it is one."""
    return int(path.stem) if path.stem.isdecimal() else path.stem


def _resolved(typed: str, names: Collection[str]) -> str:
    if typed.lower() in names:
        return typed.lower()
    start = {"training": "train", "validation": "val"}.get(typed.lower(), typed.lower())
    found = [x for x in names if start in ("train", "val", "test") and x.startswith(start)]
    if len(found) != 1:
        fault = "several splits like" if found else "no split"
        raise UserError(f"The data has {fault} {typed!r}; use one of {', '.join(names)}.")
    return found[0]
