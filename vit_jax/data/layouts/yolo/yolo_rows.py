"""The rows of YOLO's label files: a class, then a box or a polygon in fractions of the image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vit_jax.data.dense.boxes import enclosing_box
from vit_jax.data.dense.source import Size
from vit_jax.data.layouts import find_files
from vit_jax.errors import UserError

_BOX_OVERSHOOT = 0.01  # What Ultralytics allows.
_CORNER_OVERSHOOT = 0.5  # A turned box may have a corner well outside the image.
_FEWEST_POSES = 3


class Row(NamedTuple):
    """Four `numbers` are a box's centre, width and height. More are a polygon's points."""

    name: str
    label: int
    numbers: tuple[float, ...]


def rows_in(path: Path, num_classes: int, keypoint_numbers: int) -> list[Row]:
    """A pose keeps only its box, and an oriented box is a polygon of four points."""
    rows = []
    for number, line in find_files.lines_of(path).items():
        if line.startswith("#"):
            continue
        try:
            label, numbers = _parsed(line, num_classes, keypoint_numbers)
        except ValueError as error:
            raise UserError(f"Line {number} of {path} is wrong: {error}.") from error
        rows.append(Row(f"line {number} of {path.name}", label, numbers))
    return rows


def annotation_of(row: Row, size: Size) -> dict[str, Any] | None:
    """As COCO has it, with the box cut to the image. None if it covers nothing."""
    points, scale = np.reshape(row.numbers, (-1, 2)), size[::-1]
    is_box = len(points) == 2
    points = (points[0] + [[-0.5], [0.5]] * points[1] if is_box else points) * scale
    box = enclosing_box(points, size)
    if not all(box[2:]):
        return None
    x, y = points.T
    return {
        "name": row.name,
        "category_id": row.label,
        "bbox": box,
        "area": float(
            box[2] * box[3] if is_box else abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
        ),
        "iscrowd": 0,
        "segmentation": None if is_box else [points.ravel().tolist()],
    }


def look_like_poses(rows: Sequence[Row]) -> bool:
    """Whether polygons of one length nearly all read as a box with keypoints inside it."""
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


def _parsed(line: str, num_classes: int, keypoint_numbers: int) -> tuple[int, tuple[float, ...]]:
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
    poses = "; poses need kpt_shape in data.yaml" * (len(numbers) > 5)
    if len(numbers) < 4 or len(numbers) % 2:
        raise ValueError(
            f"it has {len(numbers)} numbers after its class, where a box has 4 and a polygon 2 for "
            f"each point{poses}"
        )
    spare = _BOX_OVERSHOOT if len(numbers) == 4 else _CORNER_OVERSHOOT
    if wrong := [x for x in numbers if not -spare <= x <= 1 + spare]:
        raise ValueError(f"{wrong[0]:g} is not a fraction of the image's side, from 0 to 1{poses}")
    if len(numbers) == 4 and min(numbers[2:]) < 0:
        raise ValueError("its width or its height is negative")
    return int(label), tuple(numbers)
