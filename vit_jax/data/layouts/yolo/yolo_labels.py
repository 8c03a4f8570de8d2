"""Finds and reads YOLO's label files.

Each row is a class, and then a box or a polygon in fractions of the image.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vit_jax.data.dense.boxes import enclosing_box
from vit_jax.data.dense.canvas import Size
from vit_jax.data.dense.source import Annotation
from vit_jax.data.layouts import find_files, listing
from vit_jax.errors import UserError
from vit_jax.names import fold

_BOX_OVERSHOOT = 0.01  # What Ultralytics allows.
_CORNER_OVERSHOOT = 0.5  # A rotated box may have a corner well outside the image.
_FEWEST_POSES = 3


class Row(NamedTuple):
    """One object. Four `numbers` are a box's centre, width and height; more are a polygon."""

    name: str
    label: int
    numbers: tuple[float, ...]


def read_rows(path: Path, num_classes: int, keypoint_numbers: int) -> list[Row]:
    """Reads a label file. A pose keeps only its box, and an oriented box is a polygon."""
    rows = []
    for number, line in find_files.read_lines(path).items():
        if line.startswith("#"):
            continue
        try:
            label, numbers = _parse(line, num_classes, keypoint_numbers)
        except ValueError as error:
            raise UserError(f"Line {number} of {path} is wrong: {error}.") from error
        rows.append(Row(f"line {number} of {path.name}", label, numbers))
    return rows


def to_annotation(row: Row, size: Size) -> Annotation | None:
    """Converts a row to COCO's form, or returns None if its box covers none of the image."""
    points, scale = np.reshape(row.numbers, (-1, 2)), size[::-1]
    is_box = len(points) == 2
    points = (points[0] + [[-0.5], [0.5]] * points[1] if is_box else points) * scale
    box = enclosing_box(points, size)
    if not all(box[2:]):
        return None
    x, y = points.T
    area = box[2] * box[3] if is_box else abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
    return {
        "name": row.name,
        "category_id": row.label,
        "bbox": box,
        "area": float(area),
        "iscrowd": 0,
        "segmentation": None if is_box else [points.ravel().tolist()],
    }


def look_like_poses(rows: Sequence[Row]) -> bool:
    """Returns whether the rows have one length, and nearly all read as keypoints inside a box."""
    lengths = {len(row.numbers) for row in rows}
    if len(rows) < _FEWEST_POSES or len(lengths) > 1 or lengths == {4}:
        return False
    return sum(_is_pose(row.numbers) for row in rows) >= 0.9 * len(rows)


def _is_pose(numbers: Sequence[float]) -> bool:
    centre, sides, rest = np.array(numbers[:2]), np.array(numbers[2:4]), np.array(numbers[4:])
    # The first edge of an upright rectangle would pass for a box too often.
    if (centre == sides).any() or (abs(centre - 0.5) + sides / 2 > 0.5 + _BOX_OVERSHOOT).any():
        return False
    has_flags = len(rest) % 3 == 0 and {*rest[2::3].tolist()} <= {0, 1}
    points = rest.reshape(-1, 3 if has_flags else 2)[:, :2]
    inside = (abs(points - centre) <= sides / 2 + _BOX_OVERSHOOT).all(axis=1)
    return bool((inside | ~points.any(axis=1)).all())


def _parse(line: str, num_classes: int, keypoint_numbers: int) -> tuple[int, tuple[float, ...]]:
    try:
        label, *numbers = map(float, line.split())
    except ValueError:
        raise ValueError(f"{line[:60]!r} is not numbers with spaces between them") from None
    if not (label.is_integer() and 0 <= label < num_classes):
        raise ValueError(f"its class is {label:g}, and the names are for 0 to {num_classes - 1}")
    if keypoint_numbers:
        if len(numbers) not in (4, 4 + keypoint_numbers):
            raise ValueError(
                f"it has {len(numbers)} numbers after its class, and kpt_shape asks for "
                f"{4 + keypoint_numbers}"
            )
        del numbers[4:]
    hint = "; poses need kpt_shape in data.yaml" if len(numbers) > 5 else ""
    if len(numbers) < 4 or len(numbers) % 2:
        raise ValueError(
            f"it has {len(numbers)} numbers after its class, where a box has 4 and a polygon 2 for "
            f"each point{hint}"
        )
    slack = _BOX_OVERSHOOT if len(numbers) == 4 else _CORNER_OVERSHOOT
    if wrong := [x for x in numbers if not -slack <= x <= 1 + slack]:
        raise ValueError(f"{wrong[0]:g} is not a fraction of the image's side, from 0 to 1{hint}")
    if len(numbers) == 4 and min(numbers[2:]) < 0:
        raise ValueError("its width or its height is negative")
    return int(label), tuple(numbers)


def find_label_files(images: Sequence[Path]) -> dict[Path, Path]:
    """Returns the label file of each image that has one: `x.txt` or `x.jpg.txt` for `x.jpg`."""
    by_folder: dict[Path, list[Path]] = {}
    for image in images:
        by_folder.setdefault(image.parent, []).append(image)
    found: dict[Path, Path] = {}
    for folder, own_images in by_folder.items():
        for place in _label_folders(folder):
            unpaired = [image for image in own_images if image not in found]
            found |= _pair_by_name(unpaired, find_files.list_files(place, ".txt"))
    return found


def find_orphans(images: Sequence[Path], folders: Iterable[Path]) -> list[Path]:
    """Returns the files of YOLO rows that belong to no image, near `images` or under `folders`."""
    near = {image.parent for image in images}
    places = {place for folder in near for place in _label_folders(folder)}
    files = {path for place in places for path in find_files.list_files(place, ".txt")}
    for place in (x for folder in folders for x in _label_folders(folder)):
        files |= {*find_files.files_under(place, ".txt").values()}
    # A list may take only some of a folder's images, and the others keep their labels.
    neighbours = [image for folder in near for image in listing.entries(folder)[1]]
    files -= set(find_label_files(neighbours).values())
    return sorted(filter(has_rows, files))


def has_rows(path: Path) -> bool:
    """Returns whether a text file has a line that starts as YOLO's rows do."""
    with path.open("rb") as file:
        return bool(re.search(rb"(?m)^\W*[.\d]+([ \t,]+[-+.e\d]+){4}", file.read(1000)))


def _pair_by_name(images: Sequence[Path], files: Sequence[Path]) -> dict[Path, Path]:
    """Gives each image the file with its exact name, or else one in another letter case."""
    exact = {path.stem: path for path in files}
    taken = {name for image in images for name in (image.stem, image.name)}
    folded = {fold(stem): path for stem, path in exact.items() if stem not in taken}
    stems, pairs = {image.stem for image in images}, {}
    for image in images:
        names = [image.stem] if image.name in stems else [image.stem, image.name]
        found = [path for x in names if (path := exact.get(x) or folded.get(fold(x)))]
        if len({*found}) > 1:
            raise UserError(f"{found[0]} and {found[1]} are both for {image}; remove one of them.")
        if found:
            pairs[image] = found[0]
    return pairs


def _label_folders(folder: Path) -> list[Path]:
    """Returns the folder that has `labels` in place of the last `images`, and then `folder`."""
    for above in (folder, *folder.parents):
        if above.name.lower() in ("images", "jpegimages"):
            labels = find_files.subfolders(above.parent).get("labels")
            if labels and (twin := labels / folder.relative_to(above)).is_dir():
                return [twin, folder]
            break
    return [folder]
