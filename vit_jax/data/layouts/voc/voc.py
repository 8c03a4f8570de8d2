"""Reads Pascal VOC's boxes: an XML file for each image, in `Annotations` or beside the images."""

import collections
import logging
import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from vit_jax.data.decode import MAX_PIXELS
from vit_jax.data.dense import boxes, headers
from vit_jax.data.dense.class_names import class_key
from vit_jax.data.dense.source import DenseDataset, Scene, Scenes, load_slices
from vit_jax.data.layouts import find_files
from vit_jax.data.layouts.voc import voc_files
from vit_jax.data.source import Address
from vit_jax.errors import UserError, abridged

_LOG = logging.getLogger(__name__)


class _SplitFiles(NamedTuple):
    """A split's XML files by their stems, its folder of images, and any list of those to take."""

    xmls: dict[str, Path]
    images: Path
    image_list: Path | None = None


class Voc(DenseDataset):
    """VOC's boxes. The classes are the names in all the XML files, sorted, with ids from 1."""

    layout = "Pascal VOC"

    def __init__(self, splits: dict[str, _SplitFiles]) -> None:
        self._splits, self.split_names = splits, list(splits)
        self.only_file = find_files.aliased_split(splits)
        paths = sorted({path for split in splits.values() for path in split.xmls.values()})
        self._xmls = {path: voc_files.read_xml(path) for path in paths}
        usual = _usual_spellings(x["label"] for xml in self._xmls.values() for x in xml.objects)
        if not usual:
            raise UserError(f"None of the XML files in {paths[0].parent} has an object.")
        self._classes = dict(enumerate(sorted(set(usual.values())), 1))
        ids = {name: number for number, name in self._classes.items()}
        self._ids = {spelling: ids[name] for spelling, name in usual.items()}
        if merged := [f"{x!r} as {name!r}" for x, name in usual.items() if x != name]:
            _LOG.info("Some classes have several spellings. Reading %s.", abridged(merged))

    def split(self, spec: str) -> Scenes:
        """Returns a split. Its `difficult` objects are neither learned nor scored."""
        return boxes.make_split(spec, load_slices(spec, self._splits, self._scenes), self._classes)

    def _scenes(self, split: str) -> list[Scene]:
        xmls, folder, image_list = self._splits[split]
        stems = voc_files.read_image_list(image_list, xmls) if image_list else sorted(xmls)
        if missing := [stem for stem in stems if stem not in xmls]:
            raise UserError(f"{image_list} lists images with no XML file: {abridged(missing, 3)}.")
        by_name = find_files.images_under(folder)
        by_stem = find_files.by_stem(by_name)
        pairs: dict[Path, Path] = {}
        for stem in stems:
            image = by_stem.get(stem) or by_name.get(self._xmls[xmls[stem]].file_name)
            if not image:
                raise UserError(
                    f"There is no image for {xmls[stem]} in {folder}. If they are elsewhere, set "
                    "image_folder."
                )
            if (other := pairs.setdefault(image, xmls[stem])) != xmls[stem]:
                raise UserError(f"{other} and {xmls[stem]} are both for {image}; remove one.")
        if not image_list and (lone := [str(x) for x in by_stem.values() if x not in pairs]):
            _LOG.warning("%d image(s) with no XML are left out: %s.", len(lone), abridged(lone, 3))
        num_stored = sum(len(self._xmls[path].objects) for path in pairs.values())
        return boxes.drop_repeats([self._scene(*pair) for pair in pairs.items()], num_stored, split)

    def _scene(self, image: Path, xml: Path) -> Scene:
        _, size, objects = self._xmls[xml]
        if not (size and objects):
            size = headers.upright_size(image) or size
        if not size or math.prod(size) > MAX_PIXELS:
            raise UserError(f"{xml} needs its image's size, of up to {MAX_PIXELS:,} pixels.")
        kept = []
        for x in objects:
            box = x["bbox"]
            if x["rotation"]:
                box = boxes.enclosing_box(boxes.corners_of(box, x["rotation"]), size)
            if min(box[2:]) > 0:
                kept.append(x | {"bbox": box, "category_id": self._ids[x["label"]]})
        return Scene.of_file(image, size, image_id=boxes.image_id_of(image), objects=kept)


def open_layout(address: Address) -> Voc | None:
    """Opens VOC's own folder or one above it, or folders of XML files beside their images."""
    if address.is_tfds or not address.path.is_dir():
        return None
    root = voc_files.find_root(address.path)
    given = Path(address.image_folder).expanduser() if address.image_folder else None
    whole = _find_xmls(root, given)
    if whole and (lists := voc_files.find_image_lists(root, "main")):
        listed = {name: whole._replace(image_list=path) for name, path in lists.items()}
        return Voc(find_files.with_train_alias(listed))
    splits = {}
    for name, folder in find_files.subfolders(root).items():
        images = given and find_files.subfolders(given).get(name, given)
        if find_files.is_split(name) and (files := _find_xmls(folder, images)):
            splits[name] = files
    if whole and not splits:
        splits = _split_by_subfolder(whole) or find_files.single_split(whole)
    return Voc(splits) if splits else None


def _find_xmls(folder: Path, images: Path | None) -> _SplitFiles | None:
    """Finds XML files in a subfolder of their own, or else in `folder` or beside the images."""
    subfolders = find_files.subfolders(folder)
    images = images or find_files.first_of(subfolders, voc_files.IMAGE_FOLDERS) or folder
    annotations = find_files.first_of(subfolders, ("annotations", "xmls", "labels"))
    xmls = find_files.files_under(annotations, ".xml") if annotations else {}
    for place in (folder, images):
        xmls = xmls or {path.name: path for path in find_files.list_files(place, ".xml")}
    return _SplitFiles(find_files.by_stem(xmls), images) if xmls else None


def _split_by_subfolder(whole: _SplitFiles) -> dict[str, _SplitFiles]:
    """Finds `Annotations/SPLIT`, whose images are in `JPEGImages/SPLIT` or all together."""
    splits: dict[str, _SplitFiles] = {}
    folders = find_files.subfolders(whole.images)
    for stem, path in whole.xmls.items():
        name, _, rest = stem.partition("/")
        if not (rest and find_files.is_split(name)):
            return {}
        splits.setdefault(name, _SplitFiles({}, folders.get(name, whole.images))).xmls[rest] = path
    return splits


def _usual_spellings(names: Iterable[str]) -> dict[str, str]:
    """Maps each name to the commonest spelling of its class."""
    counts = collections.Counter(names)
    usual: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        usual.setdefault(class_key(name), name)
    return {name: usual[class_key(name)] for name in counts}
