"""Images and label maps in ADE20K's layout: `images/SPLIT/X.jpg` and `annotations/SPLIT/X.png`."""

import contextlib
import functools
import logging
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from vit_jax.data import listing
from vit_jax.data.decode import MAX_PIXELS, read_file
from vit_jax.data.dense.source import DenseDataset, Scene, Scenes, digest, selected
from vit_jax.data.source import Address
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold

_LOG = logging.getLogger(__name__)

_ADE20K_TABLE, _NAMES = "objectinfo150.txt", "classes.txt"
_NO_CLASS = ("background", "unlabeled", "unlabelled", "void", "ignore", "unknown")


class LabelMaps(DenseDataset):
    """The class count and the ignored label must be given, unless the folder's own files say."""

    def __init__(self, folder: Path, num_classes: int | None, ignore_label: int | None) -> None:
        if not folder.is_dir():
            raise UserError(f"There is no folder {folder}.")
        top = _subfolders(folder)
        if not {"images", "annotations"} <= top.keys():
            raise UserError(f"{folder} needs the folders images/SPLIT and annotations/SPLIT.")
        self._images, self._maps = _subfolders(top["images"]), _subfolders(top["annotations"])
        if not self._maps:
            raise UserError(f"{top['annotations']} needs a folder for each split, as `training`.")

        files = {path.name.lower(): path for path in folder.iterdir()}
        names: tuple[str, ...] = ()
        if _NAMES in files:
            names = _lines(files[_NAMES])
        elif _ADE20K_TABLE in files:
            names = tuple(x.split("\t")[-1] for x in _lines(files[_ADE20K_TABLE])[1:])
            ignore_label = ignore_label or 0
        if not (names or num_classes) or ignore_label is None:
            raise UserError(
                f"{folder} is not ADE20K, so set --config.head.num_classes, and set "
                "--config.head.ignore_label to the value that marks no class (255 if none does)."
            )
        if names and num_classes not in (None, len(names)):
            raise UserError(
                f"{folder} names {len(names)} classes, and the model has {num_classes}."
            )
        first = first_label(ignore_label)
        if first and names and fold(names[0]).strip("_ ") in _NO_CLASS:
            _LOG.warning(
                "The label 0 is ignored, so %r is the name of the label 1. If it means the label "
                "0, remove its line from %s.",
                *(names[0], _NAMES),
            )
        self.classes = names or tuple(str(first + n) for n in range(num_classes or 0))
        self.ignore_label = ignore_label

    @property
    def split_names(self) -> Collection[str]:
        """The folders of label maps."""
        return self._maps.keys()

    def split(self, spec: str) -> Scenes:
        """Every image must have a label map, and every map an image."""
        pairs = selected(spec, self.split_names, self._pairs)
        scenes = []
        for image, labels in pairs:
            with _opened(labels) as header:
                size = (header.height, header.width)
            read_labels = functools.partial(self._read_labels, labels)
            read = functools.partial(read_file, image)
            scenes.append(Scene(str(image), size, read, read_labels=read_labels))
        fingerprint = digest(image.name for image, _ in pairs)
        return Scenes(spec, scenes, self.classes, fingerprint, ignore_label=self.ignore_label)

    def _pairs(self, split: str) -> list[tuple[Path, Path]]:
        maps = _by_stem(self._maps[split])
        images = _by_stem(self._images[split]) if split in self._images else {}
        if alone := [str(maps[stem]) for stem in maps if stem not in images]:
            raise UserError(f"There is no image for the label map {abridged(alone, 3)}.")
        if alone := [str(images[stem]) for stem in images if stem not in maps]:
            raise UserError(f"There is no label map for the image {abridged(alone, 3)}.")
        return [(images[stem], maps[stem]) for stem in sorted(maps)]

    def _read_labels(self, path: Path) -> np.ndarray:
        with _opened(path) as image:
            values = np.asarray(image).astype(np.int32)  # A palette's indices, not its colours.
        first, count = first_label(self.ignore_label), len(self.classes)
        ignored = values == self.ignore_label
        if first and count < 255:  # mmsegmentation ignores 255 in ADE20K too.
            ignored |= values == 255
        if (wrong := values[~ignored & ((values < first) | (values >= first + count))]).size:
            raise UserError(
                f"{path} has the label {wrong[0]}, but the classes are {first} to "
                f"{first + count - 1} and the ignored label is {self.ignore_label}."
            )
        return np.where(ignored, -1, values - first).astype(np.int16)


def open_layout(address: Address) -> LabelMaps:
    """Any folder."""
    return LabelMaps(address.path, address.num_classes, address.ignore_label)


def first_label(ignore_label: int | None) -> int:
    """The value that stands for the first class in a label map."""
    return int(ignore_label == 0)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.format == "JPEG" or len(image.getbands()) > 1 or image.mode == "F":
                raise ValueError(f"it is {image.mode} {image.format}, not a grey or palette PNG")
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Can't read the label map {path}: {error}.") from error


def _subfolders(folder: Path) -> dict[str, Path]:
    return {path.name.lower(): path for path in listing.entries(folder)[0]}


def _by_stem(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for name in listing.names_under(folder):
        path = folder / name
        if (other := found.setdefault(fold(name.rpartition(".")[0]), path)) != path:
            raise UserError(f"{other} and {path} have one name; remove one of them.")
    return found


def _lines(path: Path) -> tuple[str, ...]:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as that.") from error
    lines = tuple(line.strip() for line in text.splitlines() if line.strip())
    if not lines or len(set(lines)) < len(lines) or "\0" in text:
        raise UserError(f"{path} must have a different class name on each line, in UTF-8.")
    return lines
