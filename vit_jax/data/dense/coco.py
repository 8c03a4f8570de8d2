"""COCO's JSON, in its own layout or at any path."""

import filecmp
import json
import math
import os
import re
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vit_jax.data import listing
from vit_jax.data.decode import MAX_PIXELS, read_file
from vit_jax.data.dense.source import DenseDataset, Scene, Scenes, digest, named_in, selected
from vit_jax.data.source import Address
from vit_jax.errors import UserError, abridged

_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "stuff_", "panoptic_")


class _File(NamedTuple):
    scenes: list[Scene]
    categories: dict[int, str]


class CocoFiles(DenseDataset):
    """A folder with a JSON file for each split, or one file, which is then the split `train`.

    A split may also be named by its file's path. Images are in `image_folder`, or else in one of
    the usual places near the file.
    """

    def __init__(self, path: Path, image_folder: str | None = None) -> None:
        self.only_file = "train" if path.is_file() else None
        self._paths = {"train": path} if path.is_file() else _split_files(path)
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
            scenes = files[0].scenes
        else:
            files = [self._file(self._paths[x]) for x in named_in(spec, self._paths).values()]
            scenes = selected(spec, self._paths, lambda name: self._file(self._paths[name]).scenes)
        categories = files[0].categories
        if any(file.categories != categories for file in files):
            raise UserError(f"The parts of {spec} have different categories.")
        facts = ((x.image_id, [(y["category_id"], y["bbox"]) for y in x.objects]) for x in scenes)
        return Scenes(spec, scenes, tuple(categories.values()), digest(facts), tuple(categories))

    def _file(self, path: Path) -> _File:
        if path not in self._read:
            try:
                self._read[path] = _parsed(json.loads(path.read_bytes()), path, self._image_folder)
            except UserError:
                raise
            except KeyError as error:
                raise UserError(f"{path} is not in COCO's format: {error} is missing.") from error
            except (ValueError, TypeError, AttributeError, OverflowError) as error:
                raise UserError(f"{path} is not in COCO's format: {error}.") from error
        return self._read[path]


def open_layout(address: Address) -> CocoFiles | None:
    """A JSON file, or any folder that is not TFDS's."""
    if address.path.suffix.lower() == ".json" and not address.path.exists():
        raise UserError(f"There is no file {address.name}.")
    return None if address.is_tfds else CocoFiles(address.path, address.image_folder)


def _split_files(folder: Path) -> dict[str, Path]:
    """`annotations/instances_SPLIT.json`, `SPLIT.json` or, as exporters write, `SPLIT/X.json`."""
    found: dict[str, Path] = {}
    for place in (folder, *listing.entries(folder)[0]):
        for path in sorted(place.iterdir()):
            name = path.name.lower()
            if not name.endswith(".json") or name.startswith((".", *_OTHER_TASKS)):
                continue
            named = place == folder or place.name.lower() == "annotations"
            split = (
                name.removesuffix(".json").removeprefix("instances_")
                if named
                else place.name.lower()
            )
            split = re.sub(r"^.*[\W_](?=train|val|test)", "", split)
            is_split = name.startswith("instances_") or split.startswith(("train", "val", "test"))
            if is_split and found.setdefault(split, path) != path:
                raise UserError(
                    f"Both {found[split]} and {path} could be the split {split}; name one of them "
                    "as the data."
                )
    if not found:
        raise UserError(
            f"{folder} has no annotations/instances_SPLIT.json; name the JSON file as the data."
        )
    return found


def _parsed(contents: Mapping[str, Any], path: Path, image_folder: Path | None) -> _File:
    categories = dict(
        sorted((int(x["id"]), str(x["name"]).strip()) for x in contents["categories"])
    )
    objects: dict[Any, list[dict[str, Any]]] = {image["id"]: [] for image in contents["images"]}
    for kind, distinct in {"categories": len(categories), "images": len(objects)}.items():
        if not distinct or distinct < len(contents[kind]):
            raise ValueError(f"it needs {kind}, each with an id of its own")
    for number, annotation in enumerate(contents["annotations"]):
        name = f"annotation {annotation.get('id', number)}"
        ours, image_id = _checked(annotation, name), annotation["image_id"]
        if image_id not in objects:
            raise ValueError(f"{name} has the image_id {image_id!r}, which is not listed")
        if ours["category_id"] not in categories:
            raise ValueError(
                f"{name} has the category_id {ours['category_id']}, which is not listed"
            )
        objects[image_id].append(ours)

    names = [image["file_name"].replace("\\", "/") for image in contents["images"]]
    folder = _image_folder(path, names, image_folder)
    if missing := [name for name in names if not os.path.isfile(folder / name)]:  # noqa: PTH113
        raise UserError(
            f"{path} lists images that are not in {folder}: {abridged(missing, 3)}. If they are "
            "elsewhere, set image_folder."
        )
    scenes = []
    for image, name in zip(contents["images"], names, strict=True):
        size = (int(image["height"]), int(image["width"]))
        if min(size) < 1 or math.prod(size) > MAX_PIXELS:
            raise ValueError(f"{name} has the size {size}; the limit is {MAX_PIXELS:,} pixels")
        read = partial(read_file, folder / name)
        scenes.append(Scene(str(folder / name), size, read, image["id"], objects[image["id"]]))
    return _File(scenes, categories)


def _checked(annotation: Mapping[str, Any], name: str) -> dict[str, Any]:
    box = [float(x) for x in annotation["bbox"]]
    if len(box) != 4 or not all(map(math.isfinite, box)) or min(box[2:]) < 0:
        raise ValueError(f"{name} has the bbox {box}, which is not x, y, width and height")
    return {
        "name": name,
        "category_id": int(annotation["category_id"]),
        "bbox": box,
        "area": float(annotation.get("area") or box[2] * box[3]),
        "iscrowd": int(annotation.get("iscrowd") or 0),
        "segmentation": annotation.get("segmentation"),
    }


def _image_folder(path: Path, names: list[str], given: Path | None) -> Path:
    """The usual place, near the file or in the given folder, with most of the first few images."""
    split, here = path.stem.removeprefix("instances_"), path.resolve().parent
    tops = [given] if given else [here, here.parent]
    places = [top / x for x in (split, f"images/{split}", "images", "") for top in tops]
    places = sorted(places, key=lambda place: not place.is_dir())  # For the message, if all fail.
    found = {x: [name for name in names[:16] if (x / name).is_file()] for x in places}
    best = [x for x in places if len(found[x]) == max(map(len, found.values()))]
    # Label maps in ADE20K's layout may have their images' names.
    first, *others = [x for x in best if x.parent.name.lower() != "annotations"] or best
    for other in others:
        shared = [name for name in found[first] if name in found[other]]
        if not all(filecmp.cmp(first / name, other / name, shallow=False) for name in shared):
            raise UserError(
                f"Both {first} and {other} have images with the names in {path}, and they differ; "
                "set image_folder to the right one."
            )
    return first
