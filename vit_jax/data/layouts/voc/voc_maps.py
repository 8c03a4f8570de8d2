"""Pascal VOC's label maps, in `SegmentationClass`, as in its own folder and CVAT's exports."""

from collections.abc import Mapping
from pathlib import Path

from vit_jax.data.layouts import find_files
from vit_jax.data.layouts.label_maps import map_coding
from vit_jax.data.layouts.label_maps.class_tables import ClassTable
from vit_jax.data.layouts.label_maps.label_maps import LabelMaps
from vit_jax.data.layouts.label_maps.map_coding import Coding
from vit_jax.data.layouts.label_maps.map_files import Contents
from vit_jax.data.layouts.label_maps.map_folders import Files
from vit_jax.data.layouts.voc import voc_files
from vit_jax.data.layouts.voc.voc_xml import read_sheet
from vit_jax.data.source import Address
from vit_jax.errors import UserError, abridged

_VOID = 255
_CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair"),
    *("cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)


class VocMaps(LabelMaps):
    """255 is ignored. With no table and no count, the classes run up to the highest value."""

    layout = "Pascal VOC label maps"

    def _splits_in(self, folder: Path) -> Mapping[str, Files]:
        top = find_files.subfolders(folder)
        if not (image_folder := find_files.first_of(top, voc_files.IMAGE_FOLDERS)):
            raise UserError(f"{folder} has SegmentationClass, and needs the images in JPEGImages.")
        images = find_files.by_stem(find_files.images_in(image_folder))
        maps = find_files.by_stem(find_files.images_in(top["segmentationclass"]))

        def files(stems: list[str], fault: str | None = None) -> Files:
            found = ({f"{x}.": paths[x] for x in stems if x in paths} for paths in (images, maps))
            return Files(next(found), next(found), fault=fault)

        splits = {}
        for name, path in voc_files.image_sets(folder, "segmentation").items():
            stems = voc_files.stems_in(path, maps)
            missing = abridged([stem for stem in stems if stem not in maps], 3)
            splits[name] = files(stems, missing and f"{path} lists images with no map: {missing}.")
        return find_files.with_train(splits) or find_files.unsplit(files([*maps]))

    def _coding_of(
        self, maps: list[Contents], table: ClassTable | None, count: int | None, ignored: int | None
    ) -> Coding:
        is_a_class = map_coding.is_black_and_white(maps) or (table and _VOID in table.values)
        if ignored is None and not is_a_class:
            ignored = _VOID
        if not table and ignored == _VOID and not map_coding.needs_colours(maps):
            values = {x.number or 0 for y in maps for x in y.marks} - {_VOID}
            highest = max(values, default=0)
            if highest + 1 == len(_CLASSES) == (count or len(_CLASSES)) and self._is_voc_itself():
                table = ClassTable(self._folder, _CLASSES)
            # Soft edges, or colours that were turned grey, leave gaps or run up to white.
            if highest < len(_CLASSES) or len(values) == highest + 1 < _VOID:
                count = count or highest + 1
        return super()._coding_of(maps, table, count, ignored)

    def _is_voc_itself(self) -> bool:
        """Whether the boxes of the same images have its twenty names."""
        folder = find_files.subfolders(self._folder).get("annotations")
        sheets = find_files.by_stem(find_files.files(folder, ".xml")) if folder else {}
        stems = {find_files.stem_of(path.name) for path in self._contents} & sheets.keys()
        names = {x["label"] for stem in stems for x in read_sheet(sheets[stem]).objects}
        return names == {*_CLASSES[1:]}


def open_layout(address: Address) -> VocMaps | None:
    """A folder with `SegmentationClass`, or one above it."""
    if not address.path.is_dir():
        return None
    root = voc_files.root_of(address.path)
    if "segmentationclass" not in find_files.subfolders(root):
        return None
    keys = address.num_classes, address.ignore_label, address.class_table, address.model_classes
    return VocMaps(root, *keys)
