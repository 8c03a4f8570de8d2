"""Reads Pascal VOC's label maps in `SegmentationClass`, which CVAT exports too."""

from collections.abc import Mapping
from pathlib import Path

from vit_jax.data.layouts import find_files
from vit_jax.data.layouts.label_maps import map_coding
from vit_jax.data.layouts.label_maps.class_tables import ClassTable
from vit_jax.data.layouts.label_maps.label_maps import LabelMaps
from vit_jax.data.layouts.label_maps.map_coding import Coding
from vit_jax.data.layouts.label_maps.map_files import Maps
from vit_jax.data.layouts.label_maps.map_folders import SplitFiles
from vit_jax.data.layouts.voc import voc_files
from vit_jax.data.source import Address
from vit_jax.errors import UserError, abridged

_VOID = 255
_CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair"),
    *("cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)


class VocMaps(LabelMaps):
    """Label maps in which 255 is ignored, and the classes by default end at the highest value."""

    layout = "Pascal VOC label maps"

    def _find_splits(self, folder: Path) -> Mapping[str, SplitFiles]:
        return find_splits(folder, "segmentationclass")

    def _choose_coding(
        self, maps: Maps, table: ClassTable | None, count: int | None, ignored: int | None
    ) -> Coding:
        white_is_class = map_coding.is_black_and_white(maps) or (table and _VOID in table.values)
        if ignored is None and not white_is_class:
            ignored = _VOID
        if not table and ignored == _VOID and not map_coding.needs_colours(maps):
            values = {value.number or 0 for x in maps for value in x.values} - {_VOID}
            highest = max(values, default=0)
            if highest + 1 == len(_CLASSES) == (count or len(_CLASSES)) and self._is_voc_itself():
                table = ClassTable(self._folder, _CLASSES)
            # Soft edges, or colours that were turned grey, leave gaps or run up to white.
            if highest < len(_CLASSES) or len(values) == highest + 1 < _VOID:
                count = count or highest + 1
        return super()._choose_coding(maps, table, count, ignored)

    def _is_voc_itself(self) -> bool:
        """Returns whether the XML files of the same images have exactly VOC's twenty classes."""
        folder = find_files.subfolders(self._folder).get("annotations")
        xmls = find_files.by_stem(find_files.files_by_name(folder, ".xml")) if folder else {}
        stems = {find_files.stem_of(path.name) for path in self._maps} & xmls.keys()
        names = {x["label"] for stem in stems for x in voc_files.read_xml(xmls[stem]).objects}
        return names == {*_CLASSES[1:]}


def find_splits(folder: Path, name_of_maps: str) -> Mapping[str, SplitFiles]:
    """Pairs VOC's images with the maps in one of its subfolders, which is named in lower case."""
    subfolders = find_files.subfolders(folder)
    if not (image_folder := find_files.first_of(subfolders, voc_files.IMAGE_FOLDERS)):
        raise UserError(
            f"{folder} has {subfolders[name_of_maps].name}, and needs the images in JPEGImages."
        )
    images = find_files.by_stem(find_files.images_under(image_folder))
    maps = find_files.by_stem(find_files.images_under(subfolders[name_of_maps]))

    def files(stems: list[str], fault: str | None = None) -> SplitFiles:
        # The added dot stands for an ending, so that a stem with dots in it stays whole.
        found = [{f"{x}.": paths[x] for x in stems if x in paths} for paths in (images, maps)]
        return SplitFiles(found[0], found[1], fault=fault)

    splits = {}
    for name, path in voc_files.find_image_lists(folder, "segmentation").items():
        stems = voc_files.read_image_list(path, maps)
        missing = abridged([stem for stem in stems if stem not in maps], 3)
        splits[name] = files(stems, missing and f"{path} lists images with no map: {missing}.")
    return find_files.with_train_alias(splits) or find_files.single_split(files([*maps]))


def open_layout(address: Address) -> VocMaps | None:
    """Opens a folder that has `SegmentationClass`, or one above it."""
    if not address.path.is_dir():
        return None
    root = voc_files.find_root(address.path)
    if "segmentationclass" not in find_files.subfolders(root):
        return None
    keys = address.num_classes, address.ignore_label, address.class_table, address.model_classes
    return VocMaps(root, *keys)
