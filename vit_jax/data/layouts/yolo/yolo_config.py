"""Reads a YOLO data set's classes and splits, from Ultralytics' data.yaml or darknet's files."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from vit_jax.data.damage import UnreachableError
from vit_jax.data.layouts import find_files, listing
from vit_jax.data.layouts.yolo.yolo_labels import has_rows
from vit_jax.errors import UserError, abridged

_YAML = (".yaml", ".yml")
_SPLIT_KEYS = ("train", "training", "val", "valid", "validation", "test", "default")
_NULLS = ("", "~", "null", "None")
_NAME_FILES = (".names", "classes.txt", "_darknet.labels")
_MAX_CLASSES, _MAX_BYTES = 100_000, 2_000_000


class Config(NamedTuple):
    """A YOLO data set's classes and splits.

    Attributes:
      splits: each split's folders of images and lists of images, as they are written.
      roots: the folders that those paths may start from, the likeliest first.
      keypoint_numbers: how many numbers follow the box of a pose.
      has_polygons: whether the file says that rows longer than a box are polygons.
    """

    file: Path
    classes: tuple[str, ...]
    splits: dict[str, list[str]]
    roots: list[Path]
    keypoint_numbers: int = 0
    has_polygons: bool = False


def find_config(path: Path) -> Config | None:
    """Reads a YAML file, darknet's obj.data, or a folder with either or with a list of classes."""
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    if path.is_file():
        is_yaml = path.suffix.lower() in _YAML
        return _read_yaml(path) if is_yaml else _read_darknet(path.parent, path)
    found = find_files.files_by_name(path, *_YAML)
    usual = find_files.first_of(found, ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml"))
    files = [usual] if usual else list(filter(_names_classes, found.values()))
    if len(files) > 1:
        raise UserError(f"{abridged([*map(str, files)])} each name classes; give one as the data.")
    if files:
        return _read_yaml(files[0])
    return _read_darknet(path, next(iter(find_files.list_files(path, ".data")), None))


def _names_classes(yaml_file: Path) -> bool:
    return bool(re.search(r"^(names|nc) *:", find_files.read_text(yaml_file), re.M))


def resolve_path(written: str, roots: Sequence[Path]) -> Path | None:
    """Finds a path under one of the `roots`, or returns None.

    Paths are often another machine's. If one doesn't exist, we drop its leading folders until it
    does, so `../train/images` finds `train/images`.
    """
    whole = PurePosixPath(written.replace("\\", "/"))
    parts = [part for part in whole.parts if part not in ("/", "..")]
    # Never drop a split's name among the last three parts: the rest may be another split's file.
    last = max((n for n, x in enumerate(parts) if x.lower() in _SPLIT_KEYS), default=-1)
    starts = range(last + 1 if last >= max(len(parts) - 3, 0) else len(parts))
    # Never shorten a path to a bare `images`, which may hold every split.
    ends = [Path(*parts[n:]) for n in starts if not n or parts[n:] != ["images"]]
    spellings = [Path(os.path.expanduser(whole)), *ends]  # noqa: PTH111 - It never raises.
    tries = (root / end for end in spellings for root in roots)
    found = next(filter(os.path.exists, tries), None)
    if found and ends and whole.parts[0] == "..":  # Roboflow writes ../train for ./train.
        inside = roots[0] / ends[0]
        if inside.exists() and not inside.samefile(found):
            raise UserError(f"{written} could be {found} or {inside}; write the whole path.")
    return found and Path(os.path.normpath(found.absolute()))


def _read_yaml(path: Path) -> Config:
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is over {_MAX_BYTES:,} bytes, too long for YOLO's data.yaml.")
    try:
        # This loader builds only text, lists and dictionaries: a class `no` keeps its name.
        keys = yaml.load(find_files.read_text(path), yaml.BaseLoader)
        if not isinstance(keys, dict):
            raise ValueError("it has no keys")
        keys = {key: value for key, value in keys.items() if value not in _NULLS}
        if (channels := keys.get("channels", "3")) not in ("1", "3"):
            raise UserError(
                f"{path} has `channels: {channels}`, so its images have {channels} bands, and the "
                "models read 1 or 3. Save the bands that you need as grey or RGB images, and "
                "remove that line."
            )
        # CVAT writes a subset's name as it was typed.
        splits = {x.lower(): _strings(keys[x], x) for x in keys if x.lower() in _SPLIT_KEYS}
        root = resolve_path(_strings(keys.get("path", "."), "path")[0], [path.parent])
        roots = [root, path.parent] if root else [path.parent]
        splits = find_files.with_train_alias(splits) or _find_splits(roots[0])
        if not splits:
            raise ValueError("it has no train, val or test")
        points, dims = map(int, _strings(keys.get("kpt_shape", ["0", "0"]), "kpt_shape"))
        has_polygons = keys.get("task") in ("segment", "obb")
        return Config(path, _class_names(keys, path), splits, roots, points * dims, has_polygons)
    except UserError:
        raise
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{path} is not YOLO's data.yaml: {cause}.") from error


def _strings(value: Any, key: str) -> list[str]:
    texts = value if isinstance(value, list) else [value]
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise ValueError(f"{key} must be text or a list of it, with nothing blank")
    return [text.strip() for text in texts]


def _class_names(keys: dict[str, Any], path: Path) -> tuple[str, ...]:
    names, count = keys.get("names"), int(keys.get("nc", 0))
    if names is None:
        if not 0 < count <= _MAX_CLASSES:
            raise ValueError(f"it needs names, or an nc from 1 to {_MAX_CLASSES:,}")
        return tuple(map(str, range(count)))
    if isinstance(names, str):
        if not (file := resolve_path(names, [path.parent])):
            raise ValueError(f"names must be a list or a file, and is {names!r}")
        names = [*find_files.read_class_names(file)]
    if isinstance(names, dict):
        if sorted(map(int, names)) != list(range(len(names))):
            raise ValueError("names must be numbered from 0, with no gaps")
        names = [names[key] for key in sorted(names, key=int)]
    if count not in (0, len(names)):
        raise ValueError(f"nc is {count}, and there are {len(names)} names")
    return tuple(_strings(names, "names"))


def _read_darknet(folder: Path, data_file: Path | None) -> Config | None:
    lines = find_files.read_lines(data_file).values() if data_file else ()
    keys = {key.strip().lower(): x.strip() for key, _, x in (line.partition("=") for line in lines)}
    named = resolve_path(keys["names"], [folder]) if "names" in keys else None
    if not (files := [named] if named else _find_name_files(folder)):
        return None
    # An export may name a list for `valid` that it does not hold.
    lists = {name: path for name, path in keys.items() if find_files.is_split(name)}
    splits = {name: [path] for name, path in lists.items() if resolve_path(path, [folder])}
    if not splits and _has_label_files(folder):  # Other layouts may have a classes.txt too.
        splits = _find_splits(folder)
    if not splits:
        return None
    classes = find_files.read_class_names(files[0])
    if (count := keys.get("classes", "")).isdecimal() and int(count) != len(classes):
        raise UserError(
            f"{data_file} has `classes = {count}`, and {files[0]} names {len(classes)}; make them "
            "agree."
        )
    if other := next((x for x in files if find_files.read_class_names(x) != classes), None):
        raise UserError(f"{files[0]} and {other} name different classes; make them agree.")
    return Config(files[0], classes, splits, [folder])


def _has_label_files(folder: Path) -> bool:
    roots = (folder, *filter(Path.is_symlink, find_files.subfolders(folder).values()))
    for place, _, _ in (step for root in roots for step in os.walk(root, onerror=_raise)):
        if any(map(has_rows, find_files.list_files(Path(place), ".txt"))):
            return True
    return False


def _raise(error: OSError) -> None:
    raise UnreachableError(error.filename, error) from error


def _find_name_files(folder: Path) -> list[Path]:
    """Finds the nearest lists of class names. labelImg and Roboflow leave one in each split."""
    level = [folder]
    for _ in range(3):
        files = (find_files.files_by_name(x, *_NAME_FILES) for x in level)
        # `_classes.txt` belongs to another format, with all the boxes in one file.
        if found := [x[name] for x in files for name in x if name != "_classes.txt"]:
            return found
        level = [sub for x in level for sub in find_files.subfolders(x).values()]
    return []


def _find_splits(folder: Path) -> dict[str, list[str]]:
    """Finds `SPLIT.txt`, `images/SPLIT` or `SPLIT`, or else makes one split of all the images."""
    top = find_files.subfolders(folder)
    lists = {path.stem.lower(): path for path in find_files.list_files(folder, ".txt")}
    for found in (lists, find_files.subfolders(top["images"]) if "images" in top else {}, top):
        if splits := {x: [str(found[x].absolute())] for x in found if find_files.is_split(x)}:
            return splits
    if "images" in top and "labels" in top:
        return find_files.single_split([top["images"].name])
    images = {find_files.stem_of(path.name) for path in listing.entries(folder)[1]}
    return find_files.single_split(["."]) if images & lists.keys() else {}
