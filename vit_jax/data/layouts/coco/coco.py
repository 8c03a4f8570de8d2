"""Reads COCO's JSON files of boxes and masks, as COCO itself and labelling tools write them."""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vit_jax.data.decode import MAX_PIXELS
from vit_jax.data.dense import boxes, headers, source
from vit_jax.data.dense.canvas import Size
from vit_jax.data.dense.class_names import require_distinct
from vit_jax.data.dense.digests import digest
from vit_jax.data.dense.source import Annotation, DenseDataset, Scene, Scenes
from vit_jax.data.layouts import find_files
from vit_jax.data.layouts.coco import annotation_fields, coco_files
from vit_jax.data.layouts.coco.box_forms import require_xywh
from vit_jax.data.source import Address
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

_MALFORMED = (ValueError, TypeError, AttributeError, OverflowError, RecursionError)
_LVIS_KEYS = ("neg_category_ids", "not_exhaustive_category_ids")


class _File(NamedTuple):
    """A parsed JSON file. Each image is paired with its part of the split's fingerprint."""

    images: list[tuple[Scene, object]]
    categories: dict[int, str]
    placeholder: str | None = None


class CocoFiles(DenseDataset):
    """A folder with a JSON file for each split, or one file, which is then the split `train`.

    The images are in `image_folder`, or else in one of the usual places near the file.
    """

    layout = "COCO"

    def __init__(self, path: Path, image_folder: str | None = None) -> None:
        self._paths = {"train": path} if path.is_file() else coco_files.find_split_files(path)
        self.split_names = list(self._paths)
        self.only_file = "train" if path.is_file() else find_files.aliased_split(self._paths)
        self._image_folder = Path(image_folder).expanduser() if image_folder else None
        self._files: dict[Path, _File] = {}

    def split(self, spec: str) -> Scenes:
        """Returns a split by its name or its JSON file. Classes are in the order of their ids."""
        if spec.lower().endswith(".json"):
            paths = [Path(spec).expanduser()]
            images = self._read(paths[0]).images
        else:
            paths = [self._paths[x] for x in source.resolve_split_names(spec, self._paths).values()]
            images = source.load_slices(spec, self._paths, self._images)
        _, categories, placeholder = self._read(paths[0])
        if any(self._read(path).categories != categories for path in paths):
            raise UserError(f"The parts of {spec} have different categories.")
        # Categories that have no object, in any file so far, may share a name such as `N/A`.
        alike = [file for file in self._files.values() if file.categories == categories]
        seen = (scene for file in alike for scene, _ in file.images)
        used = {x["category_id"] for scene in seen for x in scene.objects}
        require_distinct({n: x for n, x in categories.items() if n in used}, paths[0])
        scenes, fingerprint = [scene for scene, _ in images], digest(part for _, part in images)
        classes, ids = tuple(categories.values()), tuple(categories)
        return Scenes(spec, scenes, classes, fingerprint, ids, placeholder=placeholder)

    def _images(self, split: str) -> list[tuple[Scene, object]]:
        return self._read(self._paths[split]).images

    def _read(self, path: Path) -> _File:
        if path not in self._files:
            try:
                contents = json.loads(path.read_bytes())
                file = _parse(contents, path, self._image_folder)
                if _has_placeholder(contents) and not (_uses_zero(contents) or self._is_zero_used):
                    file = file._replace(placeholder=file.categories.pop(0))
                self._files[path] = file
            except UserError:
                raise
            except KeyError as error:
                raise UserError(f"{path} is not in COCO's format: {error} is missing.") from error
            except _MALFORMED as error:
                raise UserError(f"{path} is not in COCO's format: {error}.") from error
        return self._files[path]

    @functools.cached_property
    def _is_zero_used(self) -> bool:
        """Whether any split has an object of category 0, which is then a class in them all."""
        for path in self._paths.values():
            with contextlib.suppress(KeyError, *_MALFORMED):  # Reading that split will report it.
                if _uses_zero(json.loads(path.read_bytes())):
                    return True
        return False


def open_layout(address: Address) -> CocoFiles | None:
    """Opens a JSON file, or a folder that has some in the usual places."""
    path = address.path
    if path.suffix.lower() == ".json" and not path.exists():
        raise UserError(f"There is no file {address.name}.")
    if address.is_tfds or (path.is_file() and path.suffix.lower() in (".yaml", ".yml", ".data")):
        return None
    dataset = CocoFiles(path, address.image_folder)
    return dataset if dataset.split_names else None


def _parse(contents: Mapping[str, Any], path: Path, image_folder: Path | None) -> _File:
    """Checks the JSON of a COCO file, and returns its images with their objects and categories."""
    images, annotations = contents["images"], contents["annotations"]
    categories = dict(sorted((int(x["id"]), _category_name(x)) for x in contents["categories"]))
    objects: dict[Any, list[Annotation]] = {image["id"]: [] for image in images}
    for kind, distinct in {"categories": len(categories), "images": len(objects)}.items():
        if not distinct or distinct < len(contents[kind]):
            raise ValueError(f"it needs {kind}, each with an id of its own")
    if any(image.get(key) for image in images for key in _LVIS_KEYS):
        raise ValueError(
            f"its images have LVIS's {' or '.join(_LVIS_KEYS)}, so not every object is annotated "
            "and COCO's AP would be wrong; use a file whose images are fully annotated"
        )
    category_ids = {*categories, *map(str, categories)}
    for number, entry in enumerate(annotations):
        name = f"annotation {entry.get('id', number)}"
        is_listed = entry.get("image_id") in objects and entry.get("category_id") in category_ids
        if annotation_fields.is_blank(entry, name) and not is_listed:
            continue  # Some labelling tools write such a placeholder for an image with no object.
        parsed = annotation_fields.parse(entry, name)
        if entry["image_id"] not in objects:
            raise ValueError(f"{name} has the image_id {entry['image_id']!r}, which is not listed")
        if (category := parsed["category_id"]) not in categories:
            raise ValueError(f"{name} has the category_id {category}, which is not listed")
        objects[entry["image_id"]].append(parsed)

    names = [image["file_name"].replace("\\", "/") for image in images]
    files = coco_files.find_images(path, names, image_folder)
    _require_one_entry_each(images, files, objects)
    scenes, fingerprint_parts = [], []
    for image, file in zip(images, files, strict=True):
        size = _image_size(image, file, is_annotated=bool(objects[image["id"]]))
        scene = Scene.of_file(file, size, image_id=image["id"])
        # CVAT may store a box's rotation. It then becomes the upright box around it.
        upright = [annotation_fields.apply_rotation(x, scene) for x in objects[image["id"]]]
        # This is taken before any annotation is dropped, so that stored runs still resume.
        fingerprint_parts.append((image["id"], [(x["category_id"], x["bbox"]) for x in upright]))
        kept = annotation_fields.drop_empty(upright, scene)
        scenes.append(dataclasses.replace(scene, objects=kept))
    scenes = boxes.drop_repeats(scenes, len(annotations), path)
    require_xywh(scenes, path)
    if brushed := sum(map(annotation_fields.is_cvat_mask, annotations)):
        _LOG.info("CVAT marked %d masks in %s as crowds; they are read as objects.", brushed, path)
    return _File(list(zip(scenes, fingerprint_parts, strict=True)), categories)


def _image_size(image: Mapping[str, Any], file: Path, *, is_annotated: bool) -> Size:
    """Returns the stated size, or the file's own if none is stated or nothing was drawn on it."""
    size = int(image.get("height") or 0), int(image.get("width") or 0)
    if not (is_annotated and all(size)):
        size = headers.upright_size(file) or size
    if min(size) < 1 or math.prod(size) > MAX_PIXELS:
        raise ValueError(f"{file.name} has the size {size}; the limit is {MAX_PIXELS:,} pixels")
    return size


def _category_name(category: Mapping[str, Any]) -> str:
    name = category["name"]
    is_nan = name != name
    if type(name) not in (str, int, float) or is_nan or not str(name).strip():
        raise ValueError(f"category {category['id']} has the name {name!r}; give it a name")
    return str(name).strip()


def _require_one_entry_each(
    images: Sequence[Mapping[str, Any]], files: Sequence[Path], objects: Mapping[Any, list[Any]]
) -> None:
    """Refuses an annotated file with two ids, which may each hold only half of its objects."""
    first: dict[str, Any] = {}
    for image, file in zip(images, files, strict=True):
        other = first.setdefault(os.path.normpath(file), image["id"])
        if other != image["id"] and (objects[other] or objects[image["id"]]):
            raise ValueError(
                f"it lists {image['file_name']} twice, with the ids {other!r} and {image['id']!r}; "
                "keep one entry, and give its id to all of that image's annotations"
            )


def _has_placeholder(contents: Mapping[str, Any]) -> bool:
    """Returns whether category 0 is only the supercategory of the others, as Roboflow writes."""
    first, *others = sorted(contents["categories"], key=lambda x: int(x["id"]))
    is_top = (int(first["id"]), first.get("supercategory")) == (0, "none")
    return is_top and {x.get("supercategory") for x in others} == {first["name"]}


def _uses_zero(contents: Mapping[str, Any]) -> bool:
    return any(x.get("category_id") in (0, "0") for x in contents["annotations"])
