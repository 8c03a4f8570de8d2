"""From what a user calls a set of dense annotations to its source and its splits."""

import logging
from pathlib import Path

import numpy as np

from vit_jax.data.decode import UnreadableImageError
from vit_jax.data.dense.coco import CocoFiles
from vit_jax.data.dense.source import DenseDataset, Scenes
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

_CHECKED_FIRST = 8


def open_objects(
    name: str, image_folder: str | None, tfds_data_dir: str | None, tfds_manual_dir: str | None
) -> DenseDataset:
    """Opens COCO's JSON by its file or its folder, or a TFDS set by its name or its folder."""
    path = Path(name).expanduser()
    if path.exists() and not (path / "dataset_info.json").exists():
        return CocoFiles(path, image_folder)
    if path.suffix.lower() == ".json":
        raise UserError(f"There is no file {name}.")
    from vit_jax.data.dense.coco_tfds import TfdsCoco  # It takes seconds to import.

    return TfdsCoco(str(path) if path.is_dir() else name, tfds_data_dir, tfds_manual_dir)


def checked_split(dataset: DenseDataset, spec: str) -> Scenes:
    """A split, whose first few images are read so that a wrong setting shows at once."""
    split, failures = dataset.split(spec), []
    labels: set[int] = set()
    for scene in (first := split.scenes[:_CHECKED_FIRST]):
        if scene.read_labels:
            labels.update(np.unique(scene.read_labels()).tolist())
        try:
            scene.pixels()
        except UnreadableImageError as error:
            failures.append(error)
    if len(failures) == len(first):
        raise UserError(f"None of the first {len(first)} images in {spec} is usable. {failures[0]}")
    if len(labels) == 2 and -1 in labels:
        _LOG.warning(
            "The first label maps of %s hold only one class and the ignored label. If that label "
            "marks a second class, as in black and white masks, number the classes 0 and 1.",
            spec,
        )
    return split
