"""Reads COCO as TFDS prepares it, with boxes and no masks."""

import functools
import io
import logging
from collections.abc import Callable
from typing import Any

from PIL import Image

from vit_jax.data.dense.source import DenseDataset, Scene, Scenes
from vit_jax.data.layouts.tfds.tfds_source import Shards
from vit_jax.data.source import Address
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

# TFDS numbers the classes from 0, and a results file needs COCO's own ids.
_COCO_IDS = tuple(n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83))
_FEATURES = ("image", "image/id", *(f"objects/{x}" for x in ("bbox", "label", "area", "is_crowd")))


class TfdsCoco(DenseDataset):
    """A TFDS data set that has the features of `coco/2017`."""

    layout = "COCO from TFDS"

    def __init__(self, name: str, data_dir: str | None, manual_dir: str | None) -> None:
        self._shards = Shards(name, data_dir, manual_dir)
        features = dict(self._shards.info.features.items())
        if "objects" in features:
            features |= {f"objects/{key}": x for key, x in features["objects"].items()}
        if missing := [key for key in _FEATURES if key not in features]:
            raise UserError(f"Detection needs COCO's features, and {name} lacks {missing[0]}.")
        self._classes = tuple(features["objects/label"].names)
        is_coco = self._shards.info.name == "coco" and len(self._classes) == len(_COCO_IDS)
        self._ids = _COCO_IDS if is_coco else tuple(range(len(self._classes)))
        self.split_names = list(self._shards.info.splits)

    def split(self, spec: str) -> Scenes:
        """Returns a split. It reads every record once, because only the images tell their sizes."""
        records, name = self._shards.records(spec), self._shards.info.full_name
        _LOG.info("Reading the sizes and the objects of the %d images in %s.", len(records), spec)
        scenes = [self._scene(records, index) for index in range(len(records))]
        return Scenes(spec, scenes, self._classes, f"{name} {spec} {len(records)}", self._ids)

    def _scene(self, records: Any, index: int) -> Scene:
        example = self._shards.example(records, index)
        image_id, columns = int(example["image/id"]), example["objects"]
        name = f"{image_id} of {self._shards.info.name}"
        try:
            width, height = Image.open(io.BytesIO(example["image"])).size
        except OSError as error:
            raise UserError(f"The image {name} is damaged; prepare the data again.") from error
        if (columns["label"] < 0).any():
            raise UserError(f"An object in the image {name} has no class; choose another split.")
        objects = [
            {
                "category_id": self._ids[label],
                "bbox": [x1 * width, y1 * height, (x2 - x1) * width, (y2 - y1) * height],
                "area": float(area),
                "iscrowd": int(crowd),
            }
            for (y1, x1, y2, x2), label, area, crowd in zip(
                *(columns[key].tolist() for key in ("bbox", "label", "area", "is_crowd")),
                strict=True,
            )
        ]
        read = functools.partial(_read_image, self._shards.parse, records, index)
        return Scene(name, (height, width), read, image_id, objects)


def _read_image(parse: Callable[[Any, int], Any], records: Any, index: int) -> bytes:
    return bytes(parse(records, index)["image"])


def open_layout(address: Address) -> TfdsCoco:
    """Opens a TFDS data set. This is the last layout tried, so anything else is an error."""
    if not address.is_tfds:
        raise UserError(
            f"{address.path} has no annotations/instances_SPLIT.json, no YOLO data.yaml and no VOC "
            "XML files; name the JSON or the YAML file as the data."
        )
    return TfdsCoco(*address.for_tfds)
