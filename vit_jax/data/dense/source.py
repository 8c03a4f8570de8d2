"""What every source of dense annotations offers."""

import dataclasses
import hashlib
import logging
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from vit_jax.data.decode import Pixels, decode_image
from vit_jax.data.source import first_examples, select
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)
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
      read_labels: gives each pixel's class, or -1 where it is ignored.
    """

    name: str
    size: Size
    read_bytes: Callable[[], bytes]
    image_id: int | str = 0
    objects: Sequence[dict[str, Any]] = ()
    read_labels: Callable[[], np.ndarray] | None = None

    def pixels(self) -> Pixels:
        """Raises `UnreadableImageError` for a bad file, and `UserError` for one of another size."""
        pixels = decode_image(self.read_bytes(), self.name)
        if (size := pixels.shape[:2]) != self.size:
            turned = " once its EXIF rotation is applied" if size == self.size[::-1] else ""
            raise UserError(
                f"{self.name} is {size[1]}x{size[0]} pixels{turned}, but its "
                f"{'label map is' if self.read_labels else 'annotations are for'} "
                f"{self.size[1]}x{self.size[0]}."
            )
        return pixels


@dataclasses.dataclass(frozen=True)
class Scenes:
    """A `Source`. For objects, `category_ids` has the annotations' number for each class."""

    name: str
    scenes: Sequence[Scene]
    classes: tuple[str, ...]
    fingerprint: str
    category_ids: tuple[int, ...] = ()
    ignore_label: int | None = None

    def __post_init__(self) -> None:
        if not self.scenes:
            raise UserError(f"The split {self.name!r} has no images.")

    @property
    def size(self) -> int:
        """The number of images."""
        return len(self.scenes)

    def read(self, index: int) -> tuple[Pixels, Scene]:
        """An image and its annotations."""
        return self.scenes[index].pixels(), self.scenes[index]

    def check(self) -> None:
        """Reads the first few images and label maps."""
        maps = (x.read_labels() for _, x in first_examples(self, _CHECKED_FIRST) if x.read_labels)
        labels = {label for x in maps for label in np.unique(x).tolist()}
        if len(labels) == 2 and -1 in labels:
            _LOG.warning(
                "The first label maps of %s hold only one class and the ignored label. If that "
                "label marks a second class, as in black and white masks, number the classes "
                "0 and 1.",
                self.name,
            )


class DenseDataset(Protocol):
    """Named splits."""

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


def digest(parts: Iterable[object]) -> str:
    """A fingerprint."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(ascii(part).encode())
    return hashed.hexdigest()


def _resolved(typed: str, names: Collection[str]) -> str:
    if typed.lower() in names:
        return typed.lower()
    start = {"training": "train", "validation": "val"}.get(typed.lower(), typed.lower())
    found = [x for x in names if start in ("train", "val", "test") and x.startswith(start)]
    if len(found) != 1:
        fault = "several splits like" if found else "no split"
        raise UserError(f"The data has {fault} {typed!r}; use one of {', '.join(names)}.")
    return found[0]
