"""Telling class folders from other folders of images, which would train on the wrong thing."""

import functools
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from vit_jax.data import listing
from vit_jax.data.folder_names import (
    ANNOTATION_WORDS,
    IMAGE_WORDS,
    SPLIT_NAMES,
    is_packaging,
    split_in,
    words,
)
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold

_LOG = logging.getLogger(__name__)

ClassFiles = Mapping[Path, np.ndarray]  # The names under each class folder, as bytes.

_LABEL_FILES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".mat")
_NOTES = frozenset({"readme", "license", "licence", "notes", "submission"})
_ADVICE = (
    "A classifier needs a folder for each class, or a table of labels (docs/tables.md); "
    "boxes and label maps need a dense recipe."
)


class Fences:
    """Keeps the links in one class folder from leading to other classes and splits."""

    def __init__(self, root: Path) -> None:
        tops = listing.subfolders(root)
        splits = [folder for folder in tops if fold(folder.name) in SPLIT_NAMES]
        inner = [sub for split in splits for sub in listing.subfolders(split)]
        beside = []
        if fold(root.resolve().name) in SPLIT_NAMES:
            beside = [root.resolve().parent / name for name in SPLIT_NAMES]
        self._root = root.resolve()
        folders = [*splits, *inner] if inner else tops
        self._others = {x.resolve() for x in (*folders, *beside)} - {self._root}
        self._classes = {x.resolve() for x in inner or tops if not is_packaging(x.name)}
        self._above = {up for x in (self._root, *self._others) for up in x.parents} | {self._root}

    def names_under(self, folder: Path) -> Iterator[str]:
        """A class folder's own images."""
        own = folder.resolve()

        def is_barred(link: Path) -> bool:
            real = link.resolve()
            is_foreign = real in self._above or not self._others.isdisjoint((real, *real.parents))
            if barred := is_foreign and not real.is_relative_to(own):
                _LOG.warning("Ignored %s, a link out of its class to %s.", link, real)
            return barred

        if folder.is_symlink() and folder.parent.resolve().is_relative_to(own):
            _LOG.warning("Ignored %s, a link to a folder above it.", folder)
            return

        @functools.cache
        def is_other_class(place: str) -> bool:
            real = Path(os.path.realpath(place))
            is_a_class = not self._classes.isdisjoint((real, *real.parents))
            return is_a_class and not real.is_relative_to(own)

        for place, names in listing.walk(folder, is_barred=is_barred):
            here = folder / place
            links = (
                x for x in listing.visible(here) if x.is_symlink() and not listing.is_folder(x)
            )
            barred = {x.name for x in links if is_other_class(str((here / os.readlink(x)).parent))}  # noqa: PTH115
            if barred:
                message = "Ignored %s in %s, as links to images of another class or split."
                _LOG.warning(message, abridged(sorted(barred), 3), here)
            yield from (place + name for name in names if name not in barred)


def labelled(splits: Mapping[str, ClassFiles]) -> dict[str, ClassFiles]:
    """Without a split such as `test/images`, whose one folder is no class."""
    trained = {fold(folder.name) for folder in splits.get("train", ())}
    kept = dict(splits)
    for name, classes in splits.items():
        folder = next(iter(classes))
        if not trained or len(classes) > 1 or fold(folder.name) in trained:
            continue
        beside = (
            x for x in sorted(folder.parent.glob("[!.]*")) if x.suffix.lower() in _LABEL_FILES
        )
        if files := [x for x in beside if _NOTES.isdisjoint(words(x.stem))]:
            raise UserError(
                f"{folder} is not a class, and its labels seem to be in {files[0].name}. Move its "
                f"images into a folder for each class, or list them in {name}.txt with the names "
                "of their classes (docs/tables.md)."
            )
        if is_packaging(folder.name) or fold(folder.name) == "unknown":
            _LOG.warning("The images in %s have no labels, so they are never scored.", folder)
            del kept[name]
    return kept


def check(splits: Mapping[str, ClassFiles]) -> None:
    """Refuses what can't be classes, and warns of what may not be."""
    for classes in splits.values():
        _refuse_packaging([*classes])
        _warn_of_contents(classes)
    seen: dict[Path, Path] = {}
    for folder in (folder for classes in splits.values() for folder in classes):
        if (twin := seen.setdefault(folder.resolve(), folder)) == folder:
            continue
        if fold(twin.name) != fold(folder.name):
            raise UserError(f"{twin} and {folder} are one folder, so its images have two classes.")
        _LOG.warning("%s and %s are one folder, so its images are in two splits.", twin, folder)
    names = {name: {fold(x.name) for x in classes} for name, classes in splits.items()}
    for name in names:
        if "train" in names and names[name].isdisjoint(names["train"]):
            _LOG.warning("The %s split has none of the classes of train.", name)


def _refuse_packaging(folders: list[Path]) -> None:
    parent, names = folders[0].parent, [folder.name for folder in folders]
    plain = [x for x in names if is_packaging(x) and (split_in(x) or IMAGE_WORDS & {*words(x)})]
    is_numbered = len(names) > 1 and len({tuple(words(name)) for name in names}) == 1
    annotations = [
        x.name
        for x in listing.subfolders(parent)
        if fold(x.name) in ("label", "mask", "annotation")
        or (is_packaging(x.name) and ANNOTATION_WORDS & {*words(x.name)})
    ]
    holders = [name for name in plain if fold(name) not in SPLIT_NAMES]
    if (holders and annotations) or (plain and all(map(is_packaging, names)) and not is_numbered):
        listed = abridged(sorted({*plain, *annotations, *filter(is_packaging, names)}))
        raise UserError(f"{parent} has {listed}, which can't be classes. {_ADVICE}")
    stems: dict[tuple[str, ...], str] = {}
    for name in filter(split_in, names):
        twin = stems.setdefault(tuple(x for x in words(name) if x not in SPLIT_NAMES), name)
        if split_in(twin) != split_in(name):
            raise UserError(f"{twin} and {name} in {parent} are splits, not classes. {_ADVICE}")
    if holders and not is_numbered:
        _LOG.warning("%s is taken as a class; if it is none, move it.", parent / holders[0])


def _warn_of_contents(classes: ClassFiles) -> None:
    def count(files: np.ndarray, *starts: bytes) -> int:
        return sum(int(np.strings.startswith(files, start).sum()) for start in starts)

    for folder, files in classes.items():
        masks = count(files, b"masks/", b"labels/") + (np.strings.find(files, b"_mask.") > 0).sum()
        if 0 < masks < len(files):
            _LOG.warning("%s seems to hold label maps, which are taken as images.", folder)
            return
        if count(files, b"train/") and count(files, b"test/", b"val/", b"valid/", b"validation/"):
            _LOG.warning("The splits inside %s are pooled; lay them out as SPLIT/CLASS.", folder)
            return
