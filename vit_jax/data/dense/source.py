"""The interface of a data set for detection or segmentation: `DenseDataset`, `Scenes`, `Scene`."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from vit_jax.config.preprocessing import PixelOptions
from vit_jax.data.decode import Pixels, decode_image, read_file
from vit_jax.data.dense import digests, headers
from vit_jax.data.dense.canvas import Size
from vit_jax.data.source import Screen, first_examples, select
from vit_jax.errors import UserError, abridged

T = TypeVar("T")
Annotation = dict[str, Any]  # One object, as COCO's JSON describes it.


@dataclasses.dataclass(frozen=True, slots=True)
class Scene:
    """One image, with its objects or its label map.

    Attributes:
      name: what messages call the image.
      size: the height and the width that the annotations were made for.
      read_bytes: returns the contents of the image's file.
      objects: COCO annotations, each with a `bbox`, an `area`, `iscrowd` and a `category_id`.
        An object that is `difficult` counts as a crowd, but is matched as one object.
      read_labels: returns each pixel's class, or -1 where the pixel is ignored.
      path: the image's file, if `Scenes.check` should compare its header with `size`.
      classes_present: the distinct values that `read_labels` returns, if they are known.
      map_digest: the digest of the label map, if it is known.
    """

    name: str
    size: Size
    read_bytes: Callable[[], bytes]
    image_id: int | str = 0
    objects: Sequence[Annotation] = ()
    read_labels: Callable[[], np.ndarray] | None = None
    path: Path | None = None
    classes_present: tuple[int, ...] | None = None
    map_digest: str | None = None

    @classmethod
    def of_file(cls, path: Path, size: Size, is_measured: bool = False, **fields: Any) -> Self:
        """Builds the scene of an image file. `is_measured` says that `size` was read from it."""
        read = functools.partial(read_file, path)
        return cls(str(path), size, read, path=None if is_measured else path, **fields)

    def pixels(self, pixel_options: PixelOptions | None = None) -> Pixels:
        """Decodes the image. A damaged file raises `UnreadableImageError`."""
        pixels = decode_image(self.read_bytes(), self.name, pixel_options=pixel_options)
        if pixels.shape[:2] != self.size:
            raise UserError(self.mismatch(pixels.shape[:2]))
        return pixels

    def label_digest(self) -> str:
        """Returns a digest of the objects and the label map."""
        of_map = self.map_digest
        if self.read_labels and not of_map:
            of_map = digests.label_map_digest(digests.region_checksums(self.read_labels()).items())
        return digests.digest([*map(int, self.size), of_map, digests.objects_digest(self.objects)])

    def mismatch(self, size: Sequence[int]) -> str:
        """Returns the message for an image whose real `size` is not the annotated one."""
        real = f"{self.name} is {size[1]}x{size[0]} pixels"
        subject = "label map is" if self.read_labels else "annotations are for"
        annotated = f"its {subject} {self.size[1]}x{self.size[0]}"
        if size != self.size[::-1]:
            return f"{real}, but {annotated}."
        return (
            f"{real} once its EXIF rotation is applied, but {annotated}. If it was annotated as it "
            "is stored, remove its EXIF rotation; if upright, correct the annotated size."
        )


@dataclasses.dataclass(frozen=True)
class Scenes:
    """One split of annotated images. It implements `data.source.Source`.

    Attributes:
      fingerprint: any text that changes with the split's images. A resume compares it.
      category_ids: for detection, the annotations' `category_id` for each of `classes`.
      ignore_label: for segmentation, the value in the stored label maps that marks no class.
      placeholder: the name of Roboflow's category 0, which is listed but is not a class.
      pixel_options: how to decode images that are transparent, or have more than 8 bits.
      screens: checks that mask out copies of held-out images, as in `data.source.Split`.
      known_damaged: the names of the images that were damaged when the run began, if all were read.
    """

    name: str
    scenes: Sequence[Scene]
    classes: tuple[str, ...]
    fingerprint: str
    category_ids: tuple[int, ...] = ()
    ignore_label: int | None = None
    placeholder: str | None = None
    pixel_options: PixelOptions | None = None
    screens: tuple[Screen, ...] = dataclasses.field(default=(), compare=False)
    known_damaged: frozenset[str] | None = None

    def __post_init__(self) -> None:
        if not self.scenes:
            raise UserError(f"The split {self.name!r} has no images.")

    @property
    def size(self) -> int:
        """The number of images."""
        return len(self.scenes)

    @property
    def class_sizes(self) -> tuple[int, ...] | None:
        """The number of each class's objects, without crowds, or of the label maps that show it."""
        if self.category_ids:
            objects = (x for scene in self.scenes for x in scene.objects if not x["iscrowd"])
            counts = collections.Counter(x["category_id"] for x in objects)
            return tuple(counts[number] for number in self.category_ids)
        if any(scene.classes_present is None for scene in self.scenes):
            return None
        counts = collections.Counter(
            label for scene in self.scenes for label in scene.classes_present or ()
        )
        return tuple(counts[label] for label in range(len(self.classes)))

    @functools.cached_property
    def label_fingerprint(self) -> str:
        """A digest of the class names and of every annotation, whatever the files' paths."""
        header = [*map(str, self.classes)], [*map(int, self.category_ids)]
        return digests.digest([header, *(scene.label_digest() for scene in self.scenes)])

    def read(self, index: int) -> tuple[Pixels, Scene]:
        """Returns an image and its annotations."""
        return self.scenes[index].pixels(self.pixel_options), self.scenes[index]

    def read_stored(self, index: int) -> tuple[bytes, str, Scene]:
        """Returns an image that is not yet decoded, its name, and its annotations."""
        scene = self.scenes[index]
        return scene.read_bytes(), scene.name, scene

    def subset(self, name: str, indices: Sequence[int]) -> Self:
        """Returns a split of some of the images, in the order given."""
        scenes = [self.scenes[index] for index in indices]
        fingerprint = digests.digest([self.fingerprint, *indices])
        return dataclasses.replace(self, name=name, scenes=scenes, fingerprint=fingerprint)

    def with_pixel_options(self, pixel_options: PixelOptions) -> Self:
        """Returns the split, decoded with a model's choices for transparency and bit depth."""
        return dataclasses.replace(self, pixel_options=pixel_options)

    def known_as(self, labels: Sequence[str] | None) -> Self:
        """Makes the placeholder a class if a model's class names, `labels`, start with it."""
        if not self.placeholder or labels != (self.placeholder, *self.classes):
            return self
        ids = (0, *self.category_ids)
        return dataclasses.replace(self, classes=tuple(labels), category_ids=ids, placeholder=None)

    def check(self) -> None:
        """Compares every image's header with its annotated size, and decodes the first few."""
        scenes = [scene for scene in self.scenes if scene.path]
        sizes = headers.map_files(headers.upright_size, [x.path for x in scenes if x.path])
        pairs = zip(scenes, sizes, strict=True)
        if wrong := [(scene, size) for scene, size in pairs if size and size != scene.size]:
            (scene, size), others = wrong[0], abridged([x.name for x, _ in wrong[1:]], 3)
            raise UserError(scene.mismatch(size) + (f" Also wrong: {others}." if others else ""))
        list(first_examples(self, count=8))


class DenseDataset(Protocol):
    """Named splits of annotated images. Subclass it to train a dense head on your own format.

    Attributes:
      split_names: the splits that have annotations.
      layout: optionally, a few words for the log on what was read.

    Example:
      class Nuts(DenseDataset):
          split_names = ("train", "val")

          def split(self, spec):
              nut = {"bbox": [8, 8, 40, 30], "area": 1200, "iscrowd": 0, "category_id": 1}
              scene = Scene.of_file(Path(spec, "0.jpg"), (480, 640), objects=[nut])
              return Scenes(spec, [scene], ("nut",), f"{spec} v1", category_ids=(1,))
    """

    split_names: Collection[str]

    def split(self, spec: str) -> Scenes:
        """Returns a split by its name, or slices of splits such as `train[:90%]`."""

    def evaluation_split(self) -> str:
        """Returns the name of the validation split, or else of the test split."""
        if not (name := evaluation_split(self)):
            raise UserError(
                "The data has no validation or test split; set --config.pp.test, or name slices "
                "such as pp.train=train[:90%] and pp.test=train[90%:]."
            )
        return name


def evaluation_split(dataset: DenseDataset) -> str | None:
    """Returns the name of the validation split, or else of the test split, or else None."""
    for prefix in ("val", "test"):
        if any(name.startswith(prefix) for name in dataset.split_names):
            return _resolve_name(prefix, dataset.split_names)
    return None


def resolve_split_names(spec: str, names: Collection[str]) -> dict[str, str]:
    """Maps each name in a split string to one of the data's `names`, as `train` to `train2017`."""
    typed = re.sub(r"\[.*?]| ", "", spec).split("+")
    return {name: _resolve_name(name, names) for name in typed}


def load_slices(spec: str, names: Collection[str], load: Callable[[str], Sequence[T]]) -> list[T]:
    """Returns the items that a split string selects. Only the splits that it names are loaded."""
    resolved = resolve_split_names(spec, names)
    return select(spec, {typed: load(name) for typed, name in resolved.items()})


def _resolve_name(typed: str, names: Collection[str]) -> str:
    if typed.lower() in names:
        return typed.lower()
    prefix = {"training": "train", "validation": "val"}.get(typed.lower(), typed.lower())
    found = [x for x in names if prefix in ("train", "val", "test") and x.startswith(prefix)]
    if len(found) != 1:
        fault = "several splits like" if found else "no split"
        raise UserError(f"The data has {fault} {typed!r}; use one of {', '.join(names)}.")
    return found[0]
