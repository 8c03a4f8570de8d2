"""Recognises which kind of task some data is for."""

import importlib
from collections.abc import Mapping
from typing import Any

from vit_jax.data import datasets
from vit_jax.data.layouts import find_files, instance_maps
from vit_jax.data.layouts.label_maps import map_folders
from vit_jax.data.layouts.voc import voc_files
from vit_jax.data.source import Address
from vit_jax.errors import UserError
from vit_jax.models.backbone import predicts

# Each kind of task, and the head that it gets on a backbone.
HEADS = {
    "classification": None,
    "segmentation": "light_segmenter",
    "detection": "light_detector",
    "instances": "light_masks",
}


def kind_of_model(module: Any) -> str:
    """Returns the kind of task that a module, or a dense head's class, is for."""
    if predicts(module) == "objects":
        return "instances" if module.predicts_masks else "detection"
    return "segmentation" if predicts(module) == "pixels" else "classification"


def recognise(address: Address, given: Any, module: Any) -> str:
    """Returns the kind of task for the `given` data set, or else for the one at `address`.

    Data that serves several kinds gets the one that `module` is for, and is otherwise refused.
    """
    given = datasets.REGISTERED.get(address.name) if given is None else given
    found = _kinds_on_disk(address) if given is None else _kinds_of_object(given)
    served = found | ({"detection"} if "instances" in found else set())
    if kind_of_model(module) in served:
        return kind_of_model(module)
    if len(found) > 1:
        choices = " or ".join(f"--kind={kind}" for kind in HEADS if kind in found)
        raise UserError(f"{address.name} has several kinds of annotation; choose with {choices}.")
    return next(iter(found), "classification")


def _kinds_of_object(dataset: Any) -> set[str]:
    """Returns the kind of task that an open data set has annotations for, if it is dense."""
    if isinstance(dataset, Mapping) or hasattr(dataset, "ordered"):
        return set()
    scenes = dataset.split("train").scenes
    if scenes[0].read_labels:
        return {"segmentation"}
    has_masks = all(x.get("segmentation") for scene in scenes for x in scene.objects)
    return {"instances" if has_masks else "detection"}


def _kinds_on_disk(address: Address) -> set[str]:
    """Returns the dense kinds of task that a folder or a file has annotations for."""
    path = address.path
    if address.is_tfds or (
        path.is_file() and path.suffix.lower() not in (".json", ".yaml", ".yml")
    ):
        return set()
    found = set()
    if path.is_dir():
        subfolders = find_files.subfolders(voc_files.find_root(path))
        if "segmentationclass" in subfolders or map_folders.has_label_maps(path):
            found.add("segmentation")
        if instance_maps.VOC_FOLDER in subfolders:
            found.add("instances")
    for layout in datasets.LAYOUTS["objects"][:-1]:  # The last is TFDS, which refuses a folder.
        module = importlib.import_module(f"vit_jax.data.layouts.{layout}")
        try:
            if (dataset := module.open_layout(address)) is not None:
                return found | _kinds_of_object(dataset)
        except UserError:
            if found or not _has_classes(address):
                raise
            return set()  # A stray file, such as notes.json, only looked like annotations.
    return found


def _has_classes(address: Address) -> bool:
    """Returns whether some data can be read as a classifier's."""
    try:
        return bool(datasets.open_source(address, "classes").classes)
    except UserError:
        return False
