"""Finds COCO's JSON files and their images, in its own layout and in labelling tools'."""

import filecmp
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from string import digits

from vit_jax.data.layouts import find_files, listing
from vit_jax.errors import UserError, abridged

_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "stuff_", "panoptic_")
# An export with no splits, from Label Studio, FiftyOne, Roboflow and labelme.
_LONE_FILES = ("result.json", "labels.json", "_annotations.coco.json", "annotations.json")


def find_split_files(folder: Path) -> dict[str, Path]:
    """Finds each split's `annotations/instances_SPLIT.json`, `SPLIT.json` or `SPLIT/ANY.json`."""
    candidates: dict[str, list[Path]] = {}
    for place in (folder, *listing.entries(folder)[0]):
        file_names_split = place == folder or place.name.lower() == "annotations"
        for path in find_files.list_files(place, ".json"):
            if (name := path.name.lower()).startswith(_OTHER_TASKS):
                continue
            own_name = name.removesuffix(".json").removeprefix("instances_")
            split = own_name if file_names_split else place.name.lower()
            split = re.sub(r"^.*[\W_](?=train|val|test)", "", split)  # As in `nuts_train`.
            if _has_cocos_name(path) or find_files.is_split(split):
                candidates.setdefault(split, []).append(path)
    official = [split for split, paths in candidates.items() if any(map(_has_cocos_name, paths))]
    found: dict[str, Path] = {}
    for split, paths in candidates.items():
        if has_official := any(split in (name, name.rstrip(digits)) for name in official):
            # COCO's own name comes before one such as `labels_train.json`.
            paths = [x for x in paths if _has_cocos_name(x) or x.stem.lower() == split]
        if len(paths) > 1 or (has_official and split not in official):
            paths = [*filter(_may_be_coco, paths)]
        if len(paths) > 1:
            raise UserError(
                f"Both {paths[0]} and {paths[1]} could be the split {split}; name one of them "
                "as the data."
            )
        if paths:
            found[split] = paths[0]
    lone = find_files.first_of(find_files.files_by_name(folder, ".json"), _LONE_FILES)
    return find_files.with_train_alias({"all": lone} if lone and not found else found)


def find_images(path: Path, names: Sequence[str], given: Path | None) -> list[Path]:
    """Finds the images that a JSON file names, in the `given` folder or near the file."""
    split, here = path.stem.removeprefix("instances_"), path.resolve().parent
    roots = [given] if given else [here, here.parent]
    usual = [root / x for x in (split, f"images/{split}", "images", "") for root in roots]
    tries = [(usual, names), ([roots[0] / "data"], names)]  # The second is FiftyOne's.
    # Label Studio and FiftyOne may write the path at which their own machine keeps each image.
    bare = [name.rpartition("/")[2] for name in names]
    if len(set(bare)) == len(set(names)):
        tries.append(([roots[0] / x for x in ("images", "data", "")], bare))
    faults = []
    for folders, spellings in tries:
        folder, missing = _best_folder(folders, spellings, path)
        if not missing:
            return [folder / name for name in spellings]
        faults.append((folder, missing))
    folder, missing = min(faults, key=lambda fault: len(fault[1]))
    raise UserError(
        f"{path} lists images that are not in {folder}: {abridged(missing, 3)}. If they are "
        "elsewhere, set image_folder."
    )


def _has_cocos_name(path: Path) -> bool:
    return path.name.lower().startswith("instances_")


def _may_be_coco(path: Path) -> bool:
    """Returns whether a file has COCO's keys, or is damaged, which reading it will report."""
    try:
        contents = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return True
    return isinstance(contents, dict) and {"images", "annotations"} <= contents.keys()


def _best_folder(folders: list[Path], names: Sequence[str], path: Path) -> tuple[Path, list[str]]:
    """Returns the folder that has most of the images, and the names that it lacks."""
    folders = [*filter(Path.is_dir, folders)] or folders[:1]
    is_file, joined = os.path.isfile, os.path.join  # A Path for each would take seconds.
    missing = {x: [name for name in names if not is_file(joined(x, name))] for x in folders}
    best = [x for x in folders if len(missing[x]) == min(map(len, missing.values()))]
    # Label maps in ADE20K's layout may have their images' names.
    first, *others = [x for x in best if x.parent.name.lower() != "annotations"] or best
    for other in [] if missing[first] else others:
        pairs = [(first / name, other / name) for name in names]
        same_sizes = all(a.stat().st_size == b.stat().st_size for a, b in pairs)
        if not (same_sizes and all(filecmp.cmp(a, b, shallow=False) for a, b in pairs[:16])):
            raise UserError(
                f"Both {first} and {other} have images with the names in {path}, and they differ; "
                "set image_folder to the right one."
            )
    return first, missing[first]
