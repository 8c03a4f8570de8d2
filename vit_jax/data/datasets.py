"""Opens a data set by its name or path, with the reader of whichever layout it has."""

import importlib
from collections.abc import Mapping
from typing import Any

from vit_jax.data.layouts.sequences import SequenceDataset
from vit_jax.data.source import Address, Dataset
from vit_jax.errors import UserError
from vit_jax.io import storage

REGISTERED: dict[str, Any] = {}  # The data sets that were given to `vit_jax.register`.

_INFO = "dataset_info.json"

# For each kind of target, the modules of `layouts` to try. Each has `open_layout(address)`, which
# returns None for data in another layout. Some take seconds to import, so each waits for its turn.
LAYOUTS = {
    "classes": (
        "list_files",
        "tables.layout",
        "class_folders.folders",
        "digits",
        "tfds.tfds_source",
    ),
    "pixels": ("voc.voc_maps", "label_maps.label_maps"),
    "objects": ("coco.coco", "yolo.yolo", "instance_maps", "voc.voc", "coco.coco_tfds"),
}


def open_source(address: Address, target: str, given: Any = None) -> Any:
    """Opens the `given` data set, or else the one at `address`. `target` is a key of `LAYOUTS`."""
    given = REGISTERED.get(address.name) if given is None else given
    if isinstance(given, Mapping):
        if target != "classes":
            raise UserError(
                "Sequences of (image, label) serve classifiers; for a dense head, give a folder "
                "or a vit_jax.data.dense.source.DenseDataset."
            )
        return SequenceDataset(given, address.problem)
    if given is not None:
        return given
    if storage.is_bucket(address.name):
        address = address._replace(name=_prepared_in_bucket(address.name, target))
    for layout in LAYOUTS[target]:
        found = importlib.import_module(f"vit_jax.data.layouts.{layout}").open_layout(address)
        if found is not None:
            return found
    raise UserError(f"{address.name} is in no known layout of images with {target}.")


def _prepared_in_bucket(name: str, target: str) -> str:
    """Returns the folder of TFDS shards in a bucket. Other layouts would need too many requests."""
    folder = storage.locate(name)
    if target != "classes" and not (target == "objects" and (folder / _INFO).exists()):
        raise UserError(f"A dense model can't read {name} from a bucket; copy it to a disk.")
    if (folder / _INFO).exists():
        return str(folder)
    if any(folder.glob("*.array_record-*")):
        raise UserError(f"{name} is half prepared; run the same `vit-jax prepare` again.")
    raise UserError(
        f"{name} has no {_INFO}. Data in a bucket must be a TFDS set, or the shards that "
        "`vit-jax prepare --out=gs://...` writes."
    )


def open_dataset(
    name: str, tfds_data_dir: str | None = None, tfds_manual_dir: str | None = None
) -> Dataset:
    """Opens class folders, list files, `digits`, or a TFDS set by its name or its folder."""
    dataset: Dataset = open_source(Address(name, tfds_data_dir, tfds_manual_dir), "classes")
    return dataset
