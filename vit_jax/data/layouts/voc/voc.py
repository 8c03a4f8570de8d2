"""Pascal VOC's boxes: an XML file for each image, in `Annotations` or beside the images."""

import dataclasses
import logging
import math
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from vit_jax.data.decode import MAX_PIXELS
from vit_jax.data.dense import boxes, headers
from vit_jax.data.dense.class_names import usual_spellings
from vit_jax.data.dense.source import (
    DenseDataset,
    Scene,
    Scenes,
    image_id_of,
    of_objects,
    selected,
)
from vit_jax.data.layouts import find_files
from vit_jax.data.layouts.voc import voc_files
from vit_jax.data.layouts.voc.voc_xml import read_sheet
from vit_jax.data.source import Address
from vit_jax.errors import UserError, abridged

_LOG = logging.getLogger(__name__)


class Part(NamedTuple):
    """A split: XML files by their stems, the folder of images, and any list of those to take."""

    sheets: dict[str, Path]
    images: Path
    listed: Path | None = None


class Voc(DenseDataset):
    """The classes are the names in all the XML files, sorted, and their ids count from 1."""

    layout = "Pascal VOC"

    def __init__(self, parts: dict[str, Part]) -> None:
        self._parts = parts
        paths = sorted({path for part in parts.values() for path in part.sheets.values()})
        self._sheets = {path: read_sheet(path) for path in paths}
        usual = usual_spellings(x["label"] for y in self._sheets.values() for x in y.objects)
        if not usual:
            raise UserError(f"None of the XML files in {paths[0].parent} has an object.")
        self._classes = dict(enumerate(sorted({*usual.values()}), 1))
        ids = {name: number for number, name in self._classes.items()}
        self._ids = {spelling: ids[name] for spelling, name in usual.items()}
        if merged := [f"{x!r} as {name!r}" for x, name in usual.items() if x != name]:
            _LOG.info("Some classes have several spellings. Reading %s.", abridged(merged))
        self.only_file = find_files.only_split(parts)

    @property
    def split_names(self) -> Collection[str]:
        """From the lists in `ImageSets/Main`, or from the folders."""
        return self._parts.keys()

    def split(self, spec: str) -> Scenes:
        """Difficult objects are neither learned nor scored."""
        scenes = selected(spec, self.split_names, self._scenes)
        return of_objects(spec, scenes, self._classes)

    def _scenes(self, split: str) -> list[Scene]:
        sheets, folder, listed = self._parts[split]
        named, stems = find_files.images_in(folder), sorted(sheets)
        if listed:
            stems = voc_files.stems_in(listed, sheets)
            if missing := [stem for stem in stems if stem not in sheets]:
                raise UserError(f"{listed} lists images with no XML file: {abridged(missing, 3)}.")
        images = find_files.by_stem(named)
        pairs: dict[Path, Path] = {}
        for stem in stems:
            image = images.get(stem) or named.get(self._sheets[sheets[stem]].file_name)
            if not image:
                raise UserError(
                    f"There is no image for {sheets[stem]} in {folder}. If they are elsewhere, set "
                    "image_folder."
                )
            if (other := pairs.setdefault(image, sheets[stem])) != sheets[stem]:
                raise UserError(f"{other} and {sheets[stem]} are both for {image}; remove one.")
        if not listed and (alone := [str(x) for x in images.values() if x not in pairs]):
            _LOG.warning(
                "%d image(s) with no XML are left out: %s.", len(alone), abridged(alone, 3)
            )
        found = [self._scene(*pair) for pair in pairs.items()]
        scenes = [dataclasses.replace(x, objects=boxes.without_repeats(x.objects)) for x in found]
        written = sum(len(self._sheets[path].objects) for path in pairs.values())
        filled, kept = (sum(len(x.objects) for x in each) for each in (found, scenes))
        boxes.report_left_out(written - filled, filled - kept, split)
        return scenes

    def _scene(self, image: Path, path: Path) -> Scene:
        _, size, objects = self._sheets[path]
        if not (size and objects):
            size = headers.upright_size(image) or size
        if not size or math.prod(size) > MAX_PIXELS:
            raise UserError(f"{path} needs its image's size, of up to {MAX_PIXELS:,} pixels.")
        kept = []
        for x in objects:
            box = x["bbox"]
            if x["rotation"]:
                box = boxes.enclosing_box(boxes.corners_of(box, x["rotation"]), size)
            if min(box[2:]) > 0:
                kept.append(x | {"bbox": box, "category_id": self._ids[x["label"]]})
        return Scene.of_file(image, size, image_id=image_id_of(image), objects=kept)


def open_layout(address: Address) -> Voc | None:
    """VOC's own folder or one above it, or folders in which XML files lie beside their images."""
    if address.is_tfds or not address.path.is_dir():
        return None
    root = voc_files.root_of(address.path)
    given = Path(address.image_folder).expanduser() if address.image_folder else None
    whole = _part_in(root, given)
    if whole and (lists := voc_files.image_sets(root, "main")):
        return Voc(find_files.with_train({x: whole._replace(listed=lists[x]) for x in lists}))
    parts = {}
    for name, folder in find_files.subfolders(root).items():
        images = given and find_files.subfolders(given).get(name, given)
        if find_files.is_split(name) and (part := _part_in(folder, images)):
            parts[name] = part
    if whole and not parts:
        parts = _by_folder(whole) or find_files.unsplit(whole)
    return Voc(parts) if parts else None


def _part_in(folder: Path, images: Path | None) -> Part | None:
    top = find_files.subfolders(folder)
    images = images or find_files.first_of(top, voc_files.IMAGE_FOLDERS) or folder
    apart = find_files.first_of(top, ("annotations", "xmls", "labels"))
    sheets = find_files.files_under(apart, ".xml") if apart else {}
    for place in (folder, images):
        sheets = sheets or {x.name: x for x in find_files.all_files(place, ".xml")}
    return Part(find_files.by_stem(sheets), images) if sheets else None


def _by_folder(whole: Part) -> dict[str, Part]:
    """`Annotations/SPLIT`, with the images in `JPEGImages/SPLIT` or all together."""
    parts: dict[str, Part] = {}
    folders = find_files.subfolders(whole.images)
    for stem, path in whole.sheets.items():
        split, _, rest = stem.partition("/")
        if not (rest and find_files.is_split(split)):
            return {}
        parts.setdefault(split, Part({}, folders.get(split, whole.images))).sheets[rest] = path
    return parts
