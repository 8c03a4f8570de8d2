"""Tells class folders from other folders of images, which would train on the wrong labels."""

import functools
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from vit_jax.data.layouts import listing
from vit_jax.data.layouts.folder_names import (
    ANNOTATION_WORDS,
    IMAGE_WORDS,
    SPLIT_NAMES,
    is_packaging,
    lookalike_key,
    split_in,
    words,
)
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold

_LOG = logging.getLogger(__name__)

ClassFiles = Mapping[Path, np.ndarray]  # The names under each class folder, as bytes.

_LABEL_FILES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".mat")
_NOTES = frozenset({"readme", "license", "licence", "notes", "submission"})
_MAP_SUFFIX = re.compile(rb"[-_. ](?:mask|seg|segmentation|gt|label)(?:_\d{1,3})?(?=\.)", re.I)
_MAP_ENDINGS = ("masks", "labels", "annotations", "segmentations")
_NO_CLASSES = ("test", "testing", "val", "validation", "unlabeled", "unlabelled")
ADVICE = (
    "A classifier needs a folder for each class, or a table of labels (docs/tables.md); "
    "boxes and label maps need a dense recipe."
)


class LinkGuard:
    """Lists class folders without following links that lead to another class or split."""

    def __init__(self, root: Path) -> None:
        tops = listing.subfolders(root)
        splits = [folder for folder in tops if fold(folder.name) in SPLIT_NAMES]
        inner = [sub for split in splits for sub in listing.subfolders(split)]
        beside = []
        if fold(root.resolve().name) in SPLIT_NAMES:
            beside = [root.resolve().parent / name for name in SPLIT_NAMES]
        real_root = root.resolve()
        folders = [*splits, *inner] if inner else tops
        self._others = {x.resolve() for x in (*folders, *beside)} - {real_root}
        self._classes = {x.resolve() for x in inner or tops if not is_packaging(x.name)}
        self._above = {up for x in (real_root, *self._others) for up in x.parents} | {real_root}

    def names_under(self, folder: Path) -> Iterator[str]:
        """Yields the relative names of a class folder's own images, and logs the links it skips."""
        own = folder.resolve()

        def is_barred(link: Path) -> bool:
            real = link.resolve()
            is_foreign = real in self._above or not self._others.isdisjoint((real, *real.parents))
            if is_foreign and not real.is_relative_to(own):
                _LOG.warning("Ignored %s, a link out of its class to %s.", link, real)
                return True
            return False

        if folder.is_symlink() and folder.parent.resolve().is_relative_to(own):
            _LOG.warning("Ignored %s, a link to a folder above it.", folder)
            return

        @functools.cache
        def is_other_class(target: Path) -> bool:
            real = Path(os.path.realpath(target))
            is_a_class = not self._classes.isdisjoint((real, *real.parents))
            return is_a_class and not real.is_relative_to(own)

        for subfolder, names in listing.walk(folder, is_barred=is_barred):
            here = folder / subfolder
            links, unsupported = [], []
            for entry in listing.visible_entries(here):
                if entry.is_symlink() and not listing.is_folder(entry):
                    links.append(entry)
                if entry.name.lower().endswith(listing.UNSUPPORTED_SUFFIXES) and entry.is_file():
                    unsupported.append(entry.name)
            _require_converted(here, unsupported, names)
            barred = {x.name for x in links if is_other_class((here / Path(x).readlink()).parent)}
            if barred:
                message = "Ignored %s in %s, as links to images of another class or split."
                _LOG.warning(message, abridged(sorted(barred), 3), here)
            yield from (subfolder + name for name in names if name not in barred)


def drop_unlabelled_splits(splits: Mapping[str, ClassFiles]) -> dict[str, ClassFiles]:
    """Leaves out a split such as `test/images`, whose one folder is no class."""
    trained = {fold(folder.name) for folder in splits.get("train", ())}
    kept = dict(splits)
    for name, classes in splits.items():
        folder = next(iter(classes))
        if not trained or len(classes) > 1 or fold(folder.name) in trained:
            continue
        names = sorted(entry.name for entry in listing.visible_entries(folder.parent))
        beside = (Path(x) for x in names if x.lower().endswith(_LABEL_FILES))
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


def check_classes(splits: Mapping[str, ClassFiles]) -> None:
    """Refuses folders that can't be classes, or that may not be."""
    for classes in splits.values():
        _refuse_generic_names(list(classes))
        for folder, files in classes.items():
            _refuse_label_maps(folder, files)
    seen: dict[Path, Path] = {}
    spellings: dict[str, Path] = {}
    trained = splits.get("train", {})
    for folder in (folder for classes in splits.values() for folder in classes):
        twin = spellings.setdefault(lookalike_key(folder.name), folder)
        if fold(twin.name) != fold(folder.name):
            raise UserError(f"{twin} and {folder} may be one class or two; give them one name.")
        twin = seen.setdefault(folder.resolve(), folder)
        if fold(twin.name) != fold(folder.name):
            raise UserError(f"{twin} and {folder} are one folder, so its images have two classes.")
        if twin != folder and twin in trained:
            raise UserError(
                f"{twin} and {folder} are one folder, so the score would be on training images. "
                "Remove the link; with no split to score on, a tenth of train is held out."
            )
    names = {fold(folder.name) for folder in trained}
    for split, classes in splits.items():
        if trained and names.isdisjoint(fold(folder.name) for folder in classes):
            raise UserError(
                f"The {split} split has none of the classes of train: compare {min(classes)} with "
                f"{min(trained)}. Give the classes the same names, or name one split's folder as "
                "the data set."
            )


def _require_converted(folder: Path, unsupported: list[str], images: list[str]) -> None:
    """Refuses an image that can't be decoded, unless a readable one of its name lies beside it."""
    stems = {name.rpartition(".")[0] for name in images} if unsupported else set()
    for name in sorted(unsupported):
        if name.removesuffix(".gz").rpartition(".")[0] not in stems:
            raise UserError(
                f"{folder / name} is an image in a format that can't be read. Convert such files "
                "to PNG or TIFF, or move them out of the data."
            )


def _refuse_generic_names(folders: list[Path]) -> None:
    """Refuses would-be classes that are named for images, annotations or splits."""
    parent, names = folders[0].parent, [folder.name for folder in folders]
    generic = [x for x in names if is_packaging(x) and (split_in(x) or IMAGE_WORDS & set(words(x)))]
    is_numbered = len(names) > 1 and len({tuple(words(name)) for name in names}) == 1
    annotations = [x.name for x in listing.subfolders(parent) if _names_annotations(x.name)]
    for_images = [name for name in generic if fold(name) not in SPLIT_NAMES]
    if (for_images and annotations) or (
        generic and all(map(is_packaging, names)) and not is_numbered
    ):
        listed = abridged(sorted({*generic, *annotations, *filter(is_packaging, names)}))
        raise UserError(f"{parent} has {listed}, which can't be classes. {ADVICE}")
    pair = [[x for x in names if x.lower().endswith(ends)] for ends in ("images", _MAP_ENDINGS)]
    if all(pair):  # Such as Penn-Fudan's PNGImages and PedMasks.
        raise UserError(
            f"{parent} has {pair[0][0]} and {pair[1][0]}, which can't be classes. {ADVICE}"
        )
    stems: dict[tuple[str, ...], str] = {}
    for name in filter(split_in, names):
        twin = stems.setdefault(tuple(x for x in words(name) if x not in SPLIT_NAMES), name)
        if split_in(twin) != split_in(name):
            raise UserError(f"{twin} and {name} in {parent} are splits, not classes. {ADVICE}")
    doubtful = [*(() if is_numbered else for_images), *(x for x in names if fold(x) in _NO_CLASSES)]
    if doubtful and len(names) > 1:
        raise UserError(
            f"{parent / doubtful[0]} is not named like a class, but lies among classes. Move it "
            "out of the data, or rename it if it is a class."
        )


def _refuse_label_maps(folder: Path, files: np.ndarray) -> None:
    """Refuses masks among a class's images, as in `masks/1.png`, or `1_mask.png` beside `1.png`."""
    text = files.tobytes()
    if b"/" not in text and not _MAP_SUFFIX.search(text):
        return
    names = files.tolist()
    subfolders = {os.fsdecode(x) for x in {name.rpartition(b"/")[0] for name in names}}
    maps = sorted(x for x in subfolders if any(map(_names_annotations, x.split("/"))))
    maps = maps if len(maps) < len(subfolders) else []
    if marked := [name for name in names if _MAP_SUFFIX.search(name)]:
        stems = {name.rpartition(b".")[0] for name in names}
        paired = (x for x in marked if _MAP_SUFFIX.sub(b"", x).rpartition(b".")[0] in stems)
        maps += map(os.fsdecode, paired)
    if maps:
        raise UserError(
            f"{folder} seems to hold label maps ({abridged(maps, 2)}), which would be taken as "
            "images of that class. Move them out of the class folders, or use a dense recipe."
        )


def _names_annotations(name: str) -> bool:
    is_plural = is_packaging(name) and not ANNOTATION_WORDS.isdisjoint(words(name))
    return is_plural or fold(name) in ("label", "mask", "annotation")
