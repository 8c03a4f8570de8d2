"""COCO's JSON, in its own layout or at any path."""

import contextlib
import functools
import json
import logging
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vit_jax.data.decode import MAX_PIXELS
from vit_jax.data.dense import coco_places, headers, masks, places
from vit_jax.data.dense.source import (
    DenseDataset,
    Scene,
    Scenes,
    Size,
    digest,
    named_in,
    report_empty,
    selected,
)
from vit_jax.data.source import Address
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

_MALFORMED = (ValueError, TypeError, AttributeError, OverflowError, RecursionError)

Annotation = dict[str, Any]


class _Image(NamedTuple):
    """`facts` are for the fingerprint, and include the annotations that are left out."""

    scene: Scene
    facts: object


class _File(NamedTuple):
    images: list[_Image]
    categories: dict[int, str]
    placeholder: str | None = None


class CocoFiles(DenseDataset):
    """A folder with a JSON file for each split, or one file, which is then the split `train`.

    A split may also be named by its file's path. Images are in `image_folder`, or else in one of
    the usual places near the file.
    """

    layout = "COCO"

    def __init__(self, path: Path, image_folder: str | None = None) -> None:
        self._paths = {"train": path} if path.is_file() else coco_places.split_files(path)
        if not self._paths:
            raise UserError(
                f"{path} has no annotations/instances_SPLIT.json; name the JSON file as the data."
            )
        self.only_file = "train" if path.is_file() else places.only_split(self._paths)
        self._image_folder = Path(image_folder).expanduser() if image_folder else None
        self._read: dict[Path, _File] = {}

    @property
    def split_names(self) -> Collection[str]:
        """From the files' names, or from their folders'."""
        return self._paths.keys()

    def split(self, spec: str) -> Scenes:
        """Classes are in the order of their ids, which may have gaps."""
        if spec.lower().endswith(".json"):
            files = [self._file(Path(spec).expanduser())]
            images = files[0].images
        else:
            files = [self._file(self._paths[x]) for x in named_in(spec, self._paths).values()]
            images = selected(spec, self._paths, lambda name: self._file(self._paths[name]).images)
        categories = files[0].categories
        if any(file.categories != categories for file in files):
            raise UserError(f"The parts of {spec} have different categories.")
        return Scenes(
            spec,
            [image.scene for image in images],
            tuple(categories.values()),
            digest(image.facts for image in images),
            tuple(categories),
            placeholder=files[0].placeholder,
        )

    def _file(self, path: Path) -> _File:
        if path not in self._read:
            try:
                contents = json.loads(path.read_bytes())
                file = _parsed(contents, path, self._image_folder)
                if _has_placeholder(contents) and not (_uses_zero(contents) or self._is_zero_used):
                    file = file._replace(placeholder=file.categories.pop(0))
                self._read[path] = file
            except UserError:
                raise
            except KeyError as error:
                raise UserError(f"{path} is not in COCO's format: {error} is missing.") from error
            except _MALFORMED as error:
                raise UserError(f"{path} is not in COCO's format: {error}.") from error
        return self._read[path]

    @functools.cached_property
    def _is_zero_used(self) -> bool:
        """A category with an object in any split is a class in them all."""
        for path in self._paths.values():
            # A split that uses a wrong file will say why.
            with contextlib.suppress(OSError, KeyError, *_MALFORMED):
                if _uses_zero(json.loads(path.read_bytes())):
                    return True
        return False


def open_layout(address: Address) -> CocoFiles | None:
    """A JSON file, or a folder that has some in the usual places and is not TFDS's."""
    path = address.path
    if path.suffix.lower() == ".json" and not path.exists():
        raise UserError(f"There is no file {address.name}.")
    if address.is_tfds or (path.is_file() and path.suffix.lower() in (".yaml", ".yml", ".data")):
        return None
    is_coco = path.is_file() or coco_places.split_files(path)
    return CocoFiles(path, address.image_folder) if is_coco else None


def _parsed(contents: Mapping[str, Any], path: Path, image_folder: Path | None) -> _File:
    categories = dict(
        sorted((int(x["id"]), str(x["name"]).strip()) for x in contents["categories"])
    )
    objects: dict[Any, list[Annotation]] = {image["id"]: [] for image in contents["images"]}
    for kind, distinct in {"categories": len(categories), "images": len(objects)}.items():
        if not distinct or distinct < len(contents[kind]):
            raise ValueError(f"it needs {kind}, each with an id of its own")
    empty, ids = 0, {*categories, *map(str, categories)}
    for number, annotation in enumerate(contents["annotations"]):
        name = f"annotation {annotation.get('id', number)}"
        is_listed = annotation.get("image_id") in objects and annotation.get("category_id") in ids
        if not (is_listed or _has_shape(annotation) or any(annotation.get("bbox") or ())):
            empty += 1
            continue
        ours, image_id = _checked(annotation, name), annotation["image_id"]
        if image_id not in objects:
            raise ValueError(f"{name} has the image_id {image_id!r}, which is not listed")
        if ours["category_id"] not in categories:
            raise ValueError(
                f"{name} has the category_id {ours['category_id']}, which is not listed"
            )
        objects[image_id].append(ours)

    names = [image["file_name"].replace("\\", "/") for image in contents["images"]]
    files, images = coco_places.image_files(path, names, image_folder), []
    for image, file in zip(contents["images"], files, strict=True):
        listed = objects[image["id"]]
        facts = image["id"], [(x["category_id"], x["bbox"]) for x in listed]
        size = _size(image, file, is_annotated=bool(listed))
        kept = _not_empty(listed, Scene.of_file(file, size))
        images.append(_Image(Scene.of_file(file, size, image_id=image["id"], objects=kept), facts))
        empty += len(listed) - len(kept)
    report_empty(empty, path)
    if brushed := sum(map(_is_brushed, contents["annotations"])):
        _LOG.info("%d of CVAT's masks in %s are marked as crowds, and are objects.", brushed, path)
    return _File(images, categories)


def _size(image: Mapping[str, Any], file: Path, *, is_annotated: bool) -> Size:
    """The stated one, unless there is none or nothing was drawn at it."""
    size = int(image.get("height") or 0), int(image.get("width") or 0)
    if not (is_annotated and all(size)):
        size = headers.upright_size(file) or size
    if min(size) < 1 or math.prod(size) > MAX_PIXELS:
        raise ValueError(f"{file.name} has the size {size}; the limit is {MAX_PIXELS:,} pixels")
    return size


def _checked(annotation: Mapping[str, Any], name: str) -> Annotation:
    box = [float(x) for x in annotation.get("bbox") or (0, 0, 0, 0)]
    if len(box) != 4 or not all(map(math.isfinite, box)) or min(box[2:]) < 0:
        raise ValueError(f"{name} has the bbox {box}, which is not x, y, width and height")
    return {
        "name": name,
        "category_id": int(annotation["category_id"]),
        "bbox": box,
        "area": float(annotation.get("area") or box[2] * box[3]),
        "iscrowd": 0 if _is_brushed(annotation) else int(annotation.get("iscrowd") or 0),
        "segmentation": annotation.get("segmentation"),
    }


def _not_empty(objects: list[Annotation], scene: Scene) -> list[Annotation]:
    """Without those that cover nothing. One with a mask and no box gets the mask's."""
    kept = []
    for annotation in objects:
        sides, has_shape = annotation["bbox"][2:], _has_shape(annotation)
        if has_shape and not any(sides):
            box, area = masks.extent(masks.rle_of(annotation, scene))
            kept += [annotation | {"bbox": box, "area": area}] * bool(area)
        elif has_shape or all(sides):
            kept.append(annotation)
    return kept


def _has_shape(annotation: Mapping[str, Any]) -> bool:
    shape = annotation.get("segmentation")
    return bool(shape.get("counts") if isinstance(shape, dict) else shape and shape != [[]])


def _is_brushed(annotation: Mapping[str, Any]) -> bool:
    """CVAT marks every mask as a crowd, and gives every shape the attribute `occluded`."""
    said = annotation.get("attributes")
    if not (annotation.get("iscrowd") and isinstance(said, dict) and "occluded" in said):
        return False
    is_crowd = any(str(said.get(x)).lower() in ("1", "true") for x in ("iscrowd", "is_crowd"))
    return isinstance(annotation.get("segmentation"), dict) and not is_crowd


def _has_placeholder(contents: Mapping[str, Any]) -> bool:
    """Roboflow's category 0 is the supercategory of all the others."""
    first, *others = sorted(contents["categories"], key=lambda x: int(x["id"]))
    is_top = (int(first["id"]), first.get("supercategory")) == (0, "none")
    return is_top and {x.get("supercategory") for x in others} == {first["name"]}


def _uses_zero(contents: Mapping[str, Any]) -> bool:
    return any(x.get("category_id") in (0, "0") for x in contents["annotations"])
