"""One of Pascal VOC's XML files."""

import math
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from vit_jax.data import open_file_limit
from vit_jax.data.dense import boxes
from vit_jax.data.dense.source import Size
from vit_jax.errors import UserError


class Sheet(NamedTuple):
    """An image's stated name and size, if any, and its objects, whose `label` is a name."""

    file_name: str
    size: Size | None
    objects: list[dict[str, Any]]


class _PlainTree(ElementTree.TreeBuilder):
    def doctype(self, *_: object) -> None:
        """Without a DOCTYPE there are no entities, which could swell or name other files."""
        raise ValueError("it has a DOCTYPE")


def read_sheet(path: Path) -> Sheet:
    """Corners count from 1, and the last row and column are inside the box."""
    try:
        root = ElementTree.parse(path, ElementTree.XMLParser(target=_PlainTree())).getroot()
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()  # Without any XML namespace.
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>, not <annotation>")
        height, width = (int(float(_text(root, f"size/{x}") or 0)) for x in ("height", "width"))
        objects = [_object(x, number) for number, x in enumerate(root.iter("object"), 1)]
        # A part, such as a person's hand, is no object in VOC's detection task.
        if len(root.findall(".//bndbox")) != len(objects) + len(
            root.findall(".//object//part/bndbox")
        ):
            raise ValueError("each <bndbox> must be in an <object> of its own")
    except (ElementTree.ParseError, OSError, ValueError, LookupError, OverflowError) as error:
        open_file_limit.raise_if_exhausted(error)
        raise UserError(f"{path} is not in VOC's format: {error}.") from error
    size = (height, width) if min(height, width) > 0 else None
    return Sheet(_text(root, "filename"), size, objects)


def _object(element: ElementTree.Element, number: int) -> dict[str, Any]:
    corners = [f"bndbox/{name}" for name in ("xmin", "ymin", "xmax", "ymax")]
    if absent := [tag for tag in ("name", *corners) if not _text(element, tag)]:
        raise ValueError(f"object {number} has no {absent[0]}")
    left, top, right, bottom = box = [float(_text(element, tag)) for tag in corners]
    if not all(map(math.isfinite, box)) or right < left or bottom < top:
        raise ValueError(f"object {number} has the corners {box}")
    if max(box) <= 1 and not all(x.is_integer() for x in box):
        raise ValueError(f"object {number} has the corners {box}, which must be in pixels")
    said = {_text(x, "name"): _text(x, "value") for x in element.iterfind("attributes/attribute")}
    is_crowd = any(boxes.is_true(said.get(x) or _text(element, x)) for x in ("iscrowd", "is_crowd"))
    flag = _text(element, "difficult").lower()
    if flag not in ("", "0", "1", "false", "true", "unspecified"):
        raise ValueError(f"object {number} has {flag!r} for difficult, not 0 or 1")
    x, y, is_difficult = max(left - 1, 0.0), max(top - 1, 0.0), flag in ("1", "true")
    return {
        "name": f"object {number}",
        "label": _text(element, "name"),
        "bbox": [x, y, right - x, bottom - y],
        "area": (right - x) * (bottom - y),
        "iscrowd": int(is_difficult or is_crowd),
        "difficult": is_difficult and not is_crowd,
        "rotation": boxes.rotation_of(
            said.get("rotation") or _text(element, "rotation"), f"object {number}"
        ),
    }


def _text(element: ElementTree.Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()
