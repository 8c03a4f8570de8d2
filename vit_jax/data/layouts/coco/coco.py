"""COCO's JSON, in its own layout or at any path."""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vit_jax.data.decode import MAX_PIXELS
from vit_jax.data.dense import boxes, headers
from vit_jax.data.dense.boxes import Annotation
from vit_jax.data.dense.class_names import require_distinct
from vit_jax.data.dense.source import (
    DenseDataset,
    Scene,
    Scenes,
    Size,
    digest,
    named_in,
    selected,
)
from vit_jax.data.layouts import find_files
from vit_jax.data.layouts.coco import annotation_fields, coco_files
from vit_jax.data.layouts.coco.box_forms import require_xywh
from vit_jax.data.source import Address
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

_MALFORMED = (ValueError, TypeError, AttributeError, OverflowError, RecursionError)
_FEDERATED = ("neg_category_ids", "not_exhaustive_category_ids")


class _Image(NamedTuple):
    """`facts` are for the fingerprint, and include the annotations that are left out."""

    scene: Scene
    facts: object


class _File(NamedTuple):
    path: Path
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
        self._paths = {"train": path} if path.is_file() else coco_files.split_files(path)
        if not self._paths:
            raise UserError(
                f"{path} has no annotations/instances_SPLIT.json; name the JSON file as the data."
            )
        self.only_file = "train" if path.is_file() else find_files.only_split(self._paths)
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
        alike = [
            x for file in self._read.values() if file.categories == categories for x in file.images
        ]
        used = {x["category_id"] for image in alike for x in image.scene.objects}
        require_distinct({n: x for n, x in categories.items() if n in used}, files[0].path)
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
            with contextlib.suppress(KeyError, *_MALFORMED):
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
    is_coco = path.is_file() or coco_files.split_files(path)
    return CocoFiles(path, address.image_folder) if is_coco else None


def _parsed(contents: Mapping[str, Any], path: Path, image_folder: Path | None) -> _File:
    categories = dict(sorted((int(x["id"]), _category_name(x)) for x in contents["categories"]))
    objects: dict[Any, list[Annotation]] = {image["id"]: [] for image in contents["images"]}
    for kind, distinct in {"categories": len(categories), "images": len(objects)}.items():
        if not distinct or distinct < len(contents[kind]):
            raise ValueError(f"it needs {kind}, each with an id of its own")
    if any(image.get(key) for image in contents["images"] for key in _FEDERATED):
        raise ValueError(
            f"its images have LVIS's {' or '.join(_FEDERATED)}, so not every object is annotated "
            "and COCO's AP would be wrong; use a file whose images are fully annotated"
        )
    empty, repeated, ids = 0, 0, {*categories, *map(str, categories)}
    for number, entry in enumerate(contents["annotations"]):
        name = f"annotation {entry.get('id', number)}"
        is_listed = entry.get("image_id") in objects and entry.get("category_id") in ids
        if annotation_fields.is_blank(entry, name) and not is_listed:
            empty += 1
            continue
        ours, image_id = annotation_fields.parse(entry, name), entry["image_id"]
        if image_id not in objects:
            raise ValueError(f"{name} has the image_id {image_id!r}, which is not listed")
        if ours["category_id"] not in categories:
            raise ValueError(
                f"{name} has the category_id {ours['category_id']}, which is not listed"
            )
        objects[image_id].append(ours)

    names = [image["file_name"].replace("\\", "/") for image in contents["images"]]
    files, images = coco_files.image_files(path, names, image_folder), []
    _require_one_entry_each(contents["images"], files, objects)
    for image, file in zip(contents["images"], files, strict=True):
        scene = Scene.of_file(file, _size(image, file, is_annotated=bool(objects[image["id"]])))
        listed = [annotation_fields.upright(x, scene) for x in objects[image["id"]]]
        facts = image["id"], [(x["category_id"], x["bbox"]) for x in listed]
        filled = annotation_fields.without_empty(listed, scene)
        kept = boxes.without_repeats(filled)
        images.append(_Image(dataclasses.replace(scene, image_id=image["id"], objects=kept), facts))
        empty, repeated = empty + len(listed) - len(filled), repeated + len(filled) - len(kept)
    require_xywh([image.scene for image in images], path)
    boxes.report_left_out(empty, repeated, path)
    if brushed := sum(map(annotation_fields.is_cvat_mask, contents["annotations"])):
        _LOG.info("%d of CVAT's masks in %s are marked as crowds, and are objects.", brushed, path)
    return _File(path, images, categories)


def _size(image: Mapping[str, Any], file: Path, *, is_annotated: bool) -> Size:
    """The stated one, unless there is none or nothing was drawn at it."""
    size = int(image.get("height") or 0), int(image.get("width") or 0)
    if not (is_annotated and all(size)):
        size = headers.upright_size(file) or size
    if min(size) < 1 or math.prod(size) > MAX_PIXELS:
        raise ValueError(f"{file.name} has the size {size}; the limit is {MAX_PIXELS:,} pixels")
    return size


def _category_name(category: Mapping[str, Any]) -> str:
    name = category["name"]
    if type(name) not in (str, int, float) or name != name or not str(name).strip():
        raise ValueError(f"category {category['id']} has the name {name!r}; give it a name")
    return str(name).strip()


def _require_one_entry_each(
    images: Sequence[Mapping[str, Any]], files: Sequence[Path], objects: Mapping[Any, list[Any]]
) -> None:
    """Two entries for an annotated file may each hold half of its objects, or all of them twice."""
    first: dict[str, Any] = {}
    for image, file in zip(images, files, strict=True):
        other = first.setdefault(os.path.normpath(file), image["id"])
        if other != image["id"] and (objects[other] or objects[image["id"]]):
            raise ValueError(
                f"it lists {image['file_name']} twice, with the ids {other!r} and {image['id']!r}; "
                "keep one entry, and give its id to all of that image's annotations"
            )


def _has_placeholder(contents: Mapping[str, Any]) -> bool:
    """Roboflow's category 0 is the supercategory of all the others."""
    first, *others = sorted(contents["categories"], key=lambda x: int(x["id"]))
    is_top = (int(first["id"]), first.get("supercategory")) == (0, "none")
    return is_top and {x.get("supercategory") for x in others} == {first["name"]}


def _uses_zero(contents: Mapping[str, Any]) -> bool:
    return any(x.get("category_id") in (0, "0") for x in contents["annotations"])
