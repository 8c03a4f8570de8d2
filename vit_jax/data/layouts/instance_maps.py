"""Reads instance masks: a PNG for each image, in which each value but 0 numbers one object."""

import functools
from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np

from vit_jax.data.dense import boxes, headers, masks
from vit_jax.data.dense.source import Annotation, DenseDataset, Scene, Scenes, load_slices
from vit_jax.data.layouts import find_files
from vit_jax.data.layouts.label_maps import map_files, map_folders
from vit_jax.data.layouts.label_maps.map_files import MapSummary
from vit_jax.data.layouts.label_maps.map_folders import SplitFiles
from vit_jax.data.layouts.voc import voc_files, voc_maps
from vit_jax.data.source import Address
from vit_jax.errors import UserError

VOC_FOLDER = "segmentationobject"
_FOLDERS = (VOC_FOLDER, "pedmasks", "instances", "instance_masks")  # These can mean nothing else.
_VOC_BORDER = (224, 224, 192)  # The colour of the value 255, which VOC draws around objects.


class InstanceMaps(DenseDataset):
    """Objects from PNG masks. All have one class, unless `class_maps` gives their classes."""

    layout = "instance masks"

    def __init__(
        self, splits: Mapping[str, SplitFiles], class_maps: voc_maps.VocMaps | None = None
    ) -> None:
        self._splits, self._class_maps, self.split_names = splits, class_maps, list(splits)
        self.only_file = find_files.aliased_split(splits)
        names = class_maps.classes[1:] if class_maps else ("object",)  # Class 0 is the background.
        self._classes = dict(enumerate(names, 1))
        self._scenes = functools.cache(self._read_split)

    def split(self, spec: str) -> Scenes:
        """Returns a split. Each object's box is the smallest that holds its mask."""
        return boxes.make_split(spec, load_slices(spec, self._splits, self._scenes), self._classes)

    def _read_split(self, name: str) -> list[Scene]:
        pairs = self._splits[name].pairs()
        labelled = self._class_maps.split(name).scenes if self._class_maps else ()
        class_readers = {scene.path: scene.read_labels for scene in labelled}
        if labelled and (lone := [str(x) for x, _ in pairs if x not in class_readers]):
            raise UserError(f"SegmentationClass has no map for {lone[0]}.")
        image_of = {path: image for image, path in pairs}

        def read(path: Path) -> Scene:
            image, numbers = image_of[path], _read_numbers(path)
            read_classes = class_readers.get(image)
            objects = _objects(path, numbers, read_classes() if read_classes else None)
            size = (numbers.shape[0], numbers.shape[1])
            return Scene.of_file(image, size, image_id=boxes.image_id_of(image), objects=objects)

        scenes = list(headers.map_files(read, [*image_of]))
        _refuse_binary_masks(scenes, pairs[0][1].parent if pairs else Path())
        return scenes


def open_layout(address: Address) -> InstanceMaps | None:
    """Opens Penn-Fudan's or VOC's layout or, for a model of masks, any layout of label maps."""
    if not address.path.is_dir():
        return None
    root = voc_files.find_root(address.path)
    subfolders = find_files.subfolders(root)
    if VOC_FOLDER in subfolders:
        if "annotations" in subfolders and not address.wants_masks:
            return None  # The XML files have boxes for many more of the images.
        has_classes = "segmentationclass" in subfolders
        classes = voc_maps.open_layout(Address(address.name)) if has_classes else None
        return InstanceMaps(voc_maps.find_splits(root, VOC_FOLDER), classes)
    images, maps = (find_files.first_of(subfolders, x) for x in (voc_files.IMAGE_FOLDERS, _FOLDERS))
    if images and maps:
        return InstanceMaps(map_folders.paired_splits(images, maps))
    if address.wants_masks and map_folders.has_label_maps(address.path):
        return InstanceMaps(map_folders.find_splits(address.path))
    return None


def _read_numbers(path: Path) -> np.ndarray:
    """Reads each pixel's object, numbered from 1. The background and VOC's borders are 0."""

    def numbers_of(summary: MapSummary) -> list[int]:
        is_voc = VOC_FOLDER in path.parent.name.lower()
        return [
            0
            if value.number == 0 or value.colour == _VOC_BORDER or (is_voc and value.number == 255)
            else index + 1
            for index, value in enumerate(summary.values)
        ]

    return map_files.read_labels(path, numbers_of)


def _objects(path: Path, numbers: np.ndarray, classes: np.ndarray | None) -> list[Annotation]:
    """Returns a map's objects. Each has the class that most of its pixels have in `classes`."""
    if classes is not None and classes.shape != numbers.shape:
        raise UserError(f"{path} and its map in SegmentationClass differ in size.")
    objects, filled = list[Annotation](), []
    for number in np.unique(numbers[numbers > 0]).tolist():
        name, bitmap = f"object {len(objects) + 1} of {path.name}", numbers == number
        votes = np.bincount(classes[bitmap].clip(0))[1:] if classes is not None else np.ones(1)
        if not votes.any():
            raise UserError(f"SegmentationClass gives no class to {name}.")
        rle = masks.encode_mask(bitmap)
        box, area = masks.box_and_area(rle)
        annotation = {"name": name, "bbox": box, "area": area, "iscrowd": 0, "segmentation": rle}
        objects.append(annotation | {"category_id": int(votes.argmax()) + 1})
        filled.append(area / (box[2] * box[3]))
    # The grey levels of a smoothed edge are each scattered thinly along the whole outline.
    if len(objects) > 10 and np.median(filled) < 0.05:
        raise UserError(
            f"Most of the {len(objects)} values in {path} are scattered pixels, as in a mask with "
            "soft edges. Save it with exactly one value for each object."
        )
    return objects


def _refuse_binary_masks(scenes: list[Scene], folder: Path) -> None:
    """Refuses masks that give all of an image's objects one value, which would merge them."""
    if any(len(scene.objects) > 1 for scene in scenes):
        return
    bitmaps = (masks.decode_mask(x["segmentation"]) for scene in scenes for x in scene.objects)
    is_divided = [cv2.connectedComponents(bitmap)[0] > 2 for bitmap in bitmaps]  # 0 is one part.
    if sum(is_divided) > len(is_divided) / 2:
        raise UserError(
            f"Each mask in {folder} has one value for several separate regions, so it doesn't tell "
            "objects apart. Give each object its own value, or train with --kind=segmentation."
        )
