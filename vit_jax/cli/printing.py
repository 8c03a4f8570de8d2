"""Formats one result of `predict` as text, or as rows of a table.

A model's `kind` is `single_label`, `multi_label`, `regression`, `objects` or `pixels`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vit_jax.names import one_line

Result = Mapping[str, Any]

_CORNERS = ("x1", "y1", "x2", "y2")


def format_text(result: Result) -> str:
    """Returns the file's name, and a line for each class or object that was found in it."""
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
    if "closest" in result:
        lines.append("  Nothing passed --min_score." + _format_closest(result["closest"]))
    return "\n".join(map(one_line, lines))


def format_heading(result: Result, kind: str) -> list[str]:
    """Returns the names of the table's columns, given any one result."""
    if kind == "objects":
        return ["file", "label", "score", *_CORNERS]
    if kind == "pixels":
        return ["file", "label", "fraction"]
    if kind == "single_label":
        ranks = ["", *(f"_{n}" for n in range(2, len(result["predictions"]) + 1))]
        return ["file", *(name + rank for rank in ranks for name in ("label", "probability"))]
    return ["file", *(found["label"] for found in _in_class_order(result))]


def format_rows(result: Result, kind: str) -> list[list[object]]:
    """Returns an image's rows: one from a classifier, or one for each object or class of pixels."""
    cells: list[list[object]]
    if kind == "objects":
        cells = [[x["label"], *map(_round, (x["score"], *x["box"]))] for x in result["detections"]]
        cells = cells or [[""] * (2 + len(_CORNERS))]
    elif kind == "pixels":
        cells = [[x["label"], _round(x["fraction"])] for x in result["classes"]]
    elif kind == "single_label":
        pairs = [(found["label"], _round(found["probability"])) for found in result["predictions"]]
        cells = [[cell for pair in pairs for cell in pair]]
    else:
        key = "value" if kind == "regression" else "probability"
        cells = [[_round(found[key]) for found in _in_class_order(result)]]
    return [[result["file"], *row] for row in cells]


def _format_closest(found: Result | None) -> str:
    if not found:
        return " No object passed the model's own score_threshold either."
    box = [round(x) for x in found["box"]]
    return f" The closest was {found['label']}, with {found['score']:.1%}, at {box}."


def _in_class_order(result: Result) -> list[Result]:
    return sorted(result["predictions"], key=lambda found: found["index"])


def _round(number: float) -> float:
    """Returns a number with no more digits than a float32 has."""
    return float(str(np.float32(number)))
