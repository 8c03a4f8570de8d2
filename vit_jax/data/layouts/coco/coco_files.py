"""Where COCO's JSON files and their images lie, in its own folder and in labelling tools'."""

import filecmp
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from vit_jax.data.layouts import find_files, listing
from vit_jax.errors import UserError, abridged

_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "stuff_", "panoptic_")
# An export with no splits, from Label Studio, FiftyOne, Roboflow and labelme.
_LONE_FILES = ("result.json", "labels.json", "_annotations.coco.json", "annotations.json")
_COMPARED_WHOLE = 16


def split_files(folder: Path) -> dict[str, Path]:
    """`annotations/instances_SPLIT.json`, `SPLIT.json` or, as exporters write, `SPLIT/X.json`."""
    candidates: dict[str, list[Path]] = {}
    for place in (folder, *listing.entries(folder)[0]):
        named = place == folder or place.name.lower() == "annotations"
        for path in find_files.all_files(place, ".json"):
            if (name := path.name.lower()).startswith(_OTHER_TASKS):
                continue
            own_name = name.removesuffix(".json").removeprefix("instances_")
            split = own_name if named else place.name.lower()
            split = re.sub(r"^.*[\W_](?=train|val|test)", "", split)
            if _has_cocos_name(path) or find_files.is_split(split):
                candidates.setdefault(split, []).append(path)
    official = [split for split, paths in candidates.items() if any(map(_has_cocos_name, paths))]
    found: dict[str, Path] = {}
    for split, paths in candidates.items():
        rivals = paths
        if is_taken := any(split in (name, name.rstrip("0123456789")) for name in official):
            # COCO's own name comes before one such as `labels_train.json`.
            rivals = [x for x in paths if _has_cocos_name(x) or x.stem.lower() == split]
        if len(rivals) > 1 or (is_taken and split not in official):
            rivals = [*filter(_may_be_coco, rivals)]
        if len(rivals) > 1:
            raise UserError(
                f"Both {rivals[0]} and {rivals[1]} could be the split {split}; name one of them "
                "as the data."
            )
        if rivals:
            found[split] = rivals[0]
    if not found and (
        path_of_all := find_files.first_of(find_files.files(folder, ".json"), _LONE_FILES)
    ):
        return find_files.unsplit(path_of_all)
    return find_files.with_train(found)


def image_files(path: Path, names: Sequence[str], given: Path | None) -> list[Path]:
    """The images that a JSON file names, in one of the usual places near it or in `given`."""
    split, here = path.stem.removeprefix("instances_"), path.resolve().parent
    tops = [given] if given else [here, here.parent]
    usual = [top / x for x in (split, f"images/{split}", "images", "") for top in tops]
    tries = [(usual, names), ([tops[0] / "data"], names)]  # The second is FiftyOne's.
    # Label Studio and FiftyOne may write the path at which their own machine keeps each image.
    if len({*(bare := [name.rpartition("/")[2] for name in names])}) == len({*names}):
        tries.append(([tops[0] / x for x in ("images", "data", "")], bare))
    faults = []
    for folders, spellings in tries:
        folder, missing = _fullest(folders, spellings, path)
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
    """A damaged file may be, so that reading it reports the damage."""
    try:
        contents = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return True
    return isinstance(contents, dict) and {"images", "annotations"} <= contents.keys()


def _fullest(folders: list[Path], names: Sequence[str], path: Path) -> tuple[Path, list[str]]:
    """The folder with most of the images, and those that it lacks."""
    folders = [*filter(Path.is_dir, folders)] or folders[:1]
    is_file, joined = os.path.isfile, os.path.join  # A Path for each would take seconds.
    missing = {x: [name for name in names if not is_file(joined(x, name))] for x in folders}
    best = [x for x in folders if len(missing[x]) == min(map(len, missing.values()))]
    # Label maps in ADE20K's layout may have their images' names.
    first, *others = [x for x in best if x.parent.name.lower() != "annotations"] or best
    for other in [] if missing[first] else others:
        pairs = [(first / name, other / name) for name in names]
        if any(a.stat().st_size != b.stat().st_size for a, b in pairs) or not all(
            filecmp.cmp(*pair, shallow=False) for pair in pairs[:_COMPARED_WHOLE]
        ):
            raise UserError(
                f"Both {first} and {other} have images with the names in {path}, and they differ; "
                "set image_folder to the right one."
            )
    return first, missing[first]
