"""One result of `predict` as text, or as rows of a table.

A model's `kind` is a classifier's problem, or else `objects` or `pixels`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vit_jax.names import one_line

Result = Mapping[str, Any]

_CORNERS = ("x1", "y1", "x2", "y2")


def as_text(result: Result) -> str:
    """The file, and a line for each thing that was found in it."""
    lines = [result["file"]]
    for key, share in (
        ("predictions", "probability"),
        ("detections", "score"),
        ("classes", "fraction"),
    ):
        for found in result.get(key, ()):
            box = f"  {[round(x) for x in found['box']]}" if "box" in found else ""
            number = f"{found['value']:11.6g}" if "value" in found else f"{found[share]:6.1%}"
            lines.append(f"  {number}  {found['label']}{box}")
    return "\n".join(map(one_line, lines))


def heading(result: Result, kind: str) -> list[str]:
    """The names of the columns, from any one result."""
    if kind == "objects":
        return ["file", "label", "score", *_CORNERS]
    if kind == "pixels":
        return ["file", "label", "fraction"]
    if kind == "single_label":
        ranks = ["", *(f"_{n}" for n in range(2, len(result["predictions"]) + 1))]
        return ["file", *(name + rank for rank in ranks for name in ("label", "probability"))]
    return ["file", *(found["label"] for found in _by_index(result))]


def rows(result: Result, kind: str) -> list[list[object]]:
    """A classifier has one for an image, and a dense model one for each object or class."""
    cells: list[list[object]]
    if kind == "objects":
        cells = [[x["label"], *map(_short, (x["score"], *x["box"]))] for x in result["detections"]]
        cells = cells or [[""] * (2 + len(_CORNERS))]
    elif kind == "pixels":
        cells = [[x["label"], _short(x["fraction"])] for x in result["classes"]]
    elif kind == "single_label":
        cells = [[y for x in result["predictions"] for y in (x["label"], _short(x["probability"]))]]
    else:
        key = "value" if kind == "regression" else "probability"
        cells = [[_short(found[key]) for found in _by_index(result)]]
    return [[result["file"], *row] for row in cells]


def _by_index(result: Result) -> list[Result]:
    return sorted(result["predictions"], key=lambda found: found["index"])


def _short(number: float) -> float:
    """With no more digits than a model's float32 has."""
    return float(str(np.float32(number)))
