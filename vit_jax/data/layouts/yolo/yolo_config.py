"""What a YOLO set says of itself, in Ultralytics' data.yaml or in darknet's files."""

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
_NOTHING = ("", "~", "null", "None")
_MOST_CLASSES, _MOST_BYTES = 100_000, 2_000_000


class Config(NamedTuple):
    """A YOLO set's classes and splits.

    Attributes:
      splits: the folders of images and the lists of images in each, as they are written.
      tops: the folders that those may start from, the likeliest first.
      keypoint_numbers: how many follow the box of a pose.
      has_polygons: whether it says that rows longer than a box are polygons.
    """

    file: Path
    classes: tuple[str, ...]
    splits: dict[str, list[str]]
    tops: list[Path]
    keypoint_numbers: int = 0
    has_polygons: bool = False


def config_at(path: Path) -> Config | None:
    """Of a YAML file, of darknet's obj.data, or of a folder with either or with a list of names."""
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    if path.is_file():
        return _of_yaml(path) if path.suffix.lower() in _YAML else _of_darknet(path.parent, path)
    found = find_files.files(path, *_YAML)
    usual = find_files.first_of(found, ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml"))
    others = (
        x for x in found.values() if re.search(r"^(names|nc) *:", find_files.text_of(x), re.M)
    )
    if len(files := [usual] if usual else [*others]) > 1:
        raise UserError(f"{abridged([*map(str, files)])} each name classes; give one as the data.")
    if files:
        return _of_yaml(files[0])
    return _of_darknet(path, next(iter(find_files.files(path, ".data").values()), None))


def located(written: str, tops: Sequence[Path]) -> Path | None:
    """A path as it is written or else, as it is often another machine's, by its longest end."""
    whole = PurePosixPath(written.replace("\\", "/"))
    parts = [part for part in whole.parts if part not in ("/", "..")]
    # A bare `images` may hold every split, and an end without its split's name may be another's.
    last = max((n for n, x in enumerate(parts) if x.lower() in _SPLIT_KEYS), default=-1)
    starts = range(last + 1 if last >= max(len(parts) - 3, 0) else len(parts))
    ends = [Path(*parts[n:]) for n in starts if not n or parts[n:] != ["images"]]
    spellings = [Path(os.path.expanduser(whole)), *ends]  # noqa: PTH111 - It never raises.
    tries = (top / end for end in spellings for top in tops)
    found = next(filter(os.path.exists, tries), None)
    if found and ends and whole.parts[0] == "..":  # Roboflow writes ../train for ./train.
        inside = tops[0] / ends[0]
        if inside.exists() and not inside.samefile(found):
            raise UserError(f"{written} could be {found} or {inside}; write the whole path.")
    return found and Path(os.path.normpath(found.absolute()))


def _of_yaml(path: Path) -> Config:
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is over {_MOST_BYTES:,} bytes, too long for YOLO's data.yaml.")
    try:
        # This loader builds only text, lists and dictionaries: a class `no` keeps its name.
        said = yaml.load(find_files.text_of(path), yaml.BaseLoader)
        if not isinstance(said, dict):
            raise ValueError("it has no keys")
        said = {key: value for key, value in said.items() if value not in _NOTHING}
        if (channels := said.get("channels", "3")) not in ("1", "3"):
            raise UserError(
                f"{path} has `channels: {channels}`, so its images have {channels} bands, and the "
                "models read 1 or 3. Save the bands that you need as grey or RGB images, and "
                "remove that line."
            )
        # CVAT writes a subset's name as it was typed.
        keys = [key for key in said if key.lower() in _SPLIT_KEYS]
        splits = {key.lower(): _texts(said[key], key) for key in keys}
        root = located(_texts(said.get("path", "."), "path")[0], [path.parent])
        tops = [root, path.parent] if root else [path.parent]
        splits = find_files.with_train(splits) or _splits_in(tops[0])
        if not splits:
            raise ValueError("it has no train, val or test")
        points, each = map(int, _texts(said.get("kpt_shape", ["0", "0"]), "kpt_shape"))
        has_polygons = said.get("task") in ("segment", "obb")
        return Config(path, _classes(said, path), splits, tops, points * each, has_polygons)
    except UserError:
        raise
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{path} is not YOLO's data.yaml: {cause}.") from error


def _texts(value: Any, key: str) -> list[str]:
    texts = value if isinstance(value, list) else [value]
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise ValueError(f"{key} must be text or a list of it, with nothing blank")
    return [text.strip() for text in texts]


def _classes(said: dict[str, Any], path: Path) -> tuple[str, ...]:
    names, count = said.get("names"), int(said.get("nc", 0))
    if names is None:
        if not 0 < count <= _MOST_CLASSES:
            raise ValueError(f"it needs names, or an nc from 1 to {_MOST_CLASSES:,}")
        return tuple(map(str, range(count)))
    if isinstance(names, str):
        if not (file := located(names, [path.parent])):
            raise ValueError(f"names must be a list or a file, and is {names!r}")
        names = [*find_files.names_in(file)]
    if isinstance(names, dict):
        if sorted(map(int, names)) != list(range(len(names))):
            raise ValueError("names must be numbered from 0, with no gaps")
        names = [names[key] for key in sorted(names, key=int)]
    if count not in (0, len(names)):
        raise ValueError(f"nc is {count}, and there are {len(names)} names")
    return tuple(_texts(names, "names"))


def _of_darknet(folder: Path, data_file: Path | None) -> Config | None:
    lines = find_files.lines_of(data_file).values() if data_file else ()
    said = {key.strip().lower(): x.strip() for key, _, x in (line.partition("=") for line in lines)}
    named = located(said["names"], [folder]) if "names" in said else None
    if not (files := [named] if named else _name_files(folder)):
        return None
    # An export may name a list for `valid` that it does not hold.
    splits = {x: [said[x]] for x in said if find_files.is_split(x) and located(said[x], [folder])}
    if not (splits := splits or (_splits_in(folder) if _has_rows(folder) else {})):
        return None
    classes = find_files.names_in(files[0])
    if (count := said.get("classes", "")).isdecimal() and int(count) != len(classes):
        raise UserError(
            f"{data_file} has `classes = {count}`, and {files[0]} names {len(classes)}; make them "
            "agree."
        )
    if other := next((x for x in files if find_files.names_in(x) != classes), None):
        raise UserError(f"{files[0]} and {other} name different classes; make them agree.")
    return Config(files[0], classes, splits, [folder])


def _has_rows(folder: Path) -> bool:
    """Other layouts may have a classes.txt too."""
    tops = (folder, *filter(Path.is_symlink, find_files.subfolders(folder).values()))
    for place, _, _ in (step for top in tops for step in os.walk(top, onerror=_raise)):
        if any(map(has_rows, find_files.all_files(Path(place), ".txt"))):
            return True
    return False


def _raise(error: OSError) -> None:
    raise UnreachableError(error.filename, error) from error


def _name_files(folder: Path) -> list[Path]:
    """The nearest ones. labelImg and Roboflow leave one beside each split's labels."""
    level = [folder]
    for _ in range(3):
        files = (find_files.files(x, ".names", "classes.txt", "_darknet.labels") for x in level)
        # `_classes.txt` belongs to another format, with all the boxes in one file.
        if found := [x[name] for x in files for name in x if name != "_classes.txt"]:
            return found
        level = [sub for x in level for sub in find_files.subfolders(x).values()]
    return []


def _splits_in(folder: Path) -> dict[str, list[str]]:
    """Lists of images, `images/SPLIT` or `SPLIT`, and else one split of all the images."""
    top = find_files.subfolders(folder)
    lists = {name.removesuffix(".txt"): x for name, x in find_files.files(folder, ".txt").items()}
    for found in (lists, find_files.subfolders(top["images"]) if "images" in top else {}, top):
        if splits := {x: [str(found[x].absolute())] for x in found if find_files.is_split(x)}:
            return splits
    if "images" in top and "labels" in top:
        return find_files.unsplit([top["images"].name])
    images = {find_files.stem_of(path.name) for path in listing.entries(folder)[1]}
    return find_files.unsplit(["."]) if images & lists.keys() else {}
