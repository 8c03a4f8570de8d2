"""Finds Pascal VOC's folders, and reads its lists of images and its XML files."""

import math
import re
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from vit_jax.data import open_file_limit
from vit_jax.data.dense import boxes
from vit_jax.data.dense.canvas import Size
from vit_jax.data.dense.source import Annotation
from vit_jax.data.layouts import find_files
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold

IMAGE_FOLDERS = ("jpegimages", "images", "pngimages")


def find_root(folder: Path) -> Path:
    """Returns the data set's own folder: `folder`, or one below it as in `VOCdevkit/VOC2012`."""
    subfolders = find_files.subfolders(folder)
    if subfolders.keys() & {*IMAGE_FOLDERS, "annotations", "segmentationclass"}:
        return folder
    below = [subfolders[x] for x in subfolders if re.match(r"voc(devkit|trainval|\d{4})", x)]
    if len(below) > 1:
        raise UserError(f"{abridged([*map(str, below)])} are separate data sets; name one of them.")
    return find_root(below[0]) if below and folder.resolve() != below[0].resolve() else folder


def find_image_lists(root: Path, kind: str) -> dict[str, Path]:
    """Finds each split's list of images, in `ImageSets/KIND` or in `ImageSets`."""
    if not (folder := find_files.subfolders(root).get("imagesets")):
        return {}
    lists = find_files.files_by_name(find_files.subfolders(folder).get(kind, folder), ".txt")
    return {name.removesuffix(".txt"): x for name, x in lists.items() if not _is_class_list(x)}


def read_image_list(path: Path, known: Container[str]) -> list[str]:
    """Reads a list's images as stems. A `#` starts a comment, unless it is in a `known` stem."""
    stems = []
    for line in find_files.read_lines(path).values():
        whole = fold(line.replace("\\", "/"))
        bare = _strip_comment(whole)
        spellings = whole, bare, find_files.stem_of(whole)
        stems.append(next((x for x in spellings if x in known), find_files.stem_of(bare)))
    return [*dict.fromkeys(filter(None, stems))]


def _strip_comment(line: str) -> str:
    return re.split(r"(?:^|\s)#", line, maxsplit=1)[0].strip()


def _is_class_list(path: Path) -> bool:
    """Returns whether a list is one like `cat_train.txt`, which marks images with 1, 0 or -1."""
    if "_" not in path.stem:
        return False
    lines = filter(None, map(_strip_comment, find_files.read_lines(path).values()))
    return all(re.search(r"\s(-?1|0)$", line) for line in lines)


class VocXml(NamedTuple):
    """An image's stated name and size, if any, and its objects, whose `label` is a class name."""

    file_name: str
    size: Size | None
    objects: list[Annotation]


class _NoDoctype(ElementTree.TreeBuilder):
    def doctype(self, *_: object) -> None:
        """Refuses a DOCTYPE, whose entities could fill the memory or read other files."""
        raise ValueError("it has a DOCTYPE")


def read_xml(path: Path) -> VocXml:
    """Reads one image's XML file."""
    try:
        root = ElementTree.parse(path, ElementTree.XMLParser(target=_NoDoctype())).getroot()
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()  # Without any XML namespace.
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>, not <annotation>")
        height, width = (int(float(_text(root, f"size/{x}") or 0)) for x in ("height", "width"))
        objects = [_parse_object(x, f"object {n}") for n, x in enumerate(root.iter("object"), 1)]
        # A part, such as a person's hand, is not an object in VOC's detection task.
        num_parts = len(root.findall(".//object//part/bndbox"))
        if len(root.findall(".//bndbox")) != len(objects) + num_parts:
            raise ValueError("each <bndbox> must be in an <object> of its own")
    except (ElementTree.ParseError, OSError, ValueError, LookupError, OverflowError) as error:
        open_file_limit.raise_if_exhausted(error)
        raise UserError(f"{path} is not in VOC's format: {error}.") from error
    size = (height, width) if min(height, width) > 0 else None
    return VocXml(_text(root, "filename"), size, objects)


def _parse_object(element: ElementTree.Element, name: str) -> Annotation:
    """Converts an object to COCO's form. VOC's corners count from 1, and both are in the box."""
    corners = [f"bndbox/{tag}" for tag in ("xmin", "ymin", "xmax", "ymax")]
    if absent := [tag for tag in ("name", *corners) if not _text(element, tag)]:
        raise ValueError(f"{name} has no {absent[0]}")
    left, top, right, bottom = box = [float(_text(element, tag)) for tag in corners]
    if not all(map(math.isfinite, box)) or right < left or bottom < top:
        raise ValueError(f"{name} has the corners {box}")
    if max(box) <= 1 and not all(x.is_integer() for x in box):
        raise ValueError(f"{name} has the corners {box}, which must be in pixels")
    extra = {_text(x, "name"): _text(x, "value") for x in element.iterfind("attributes/attribute")}
    crowd_flags = [extra.get(tag) or _text(element, tag) for tag in ("iscrowd", "is_crowd")]
    is_crowd = any(map(boxes.is_true, crowd_flags))
    flag = _text(element, "difficult").lower()
    if flag not in ("", "0", "1", "false", "true", "unspecified"):
        raise ValueError(f"{name} has {flag!r} for difficult, not 0 or 1")
    x, y, is_difficult = max(left - 1, 0.0), max(top - 1, 0.0), flag in ("1", "true")
    return {
        "name": name,
        "label": _text(element, "name"),
        "bbox": [x, y, right - x, bottom - y],
        "area": (right - x) * (bottom - y),
        "iscrowd": int(is_difficult or is_crowd),
        "difficult": is_difficult and not is_crowd,
        "rotation": boxes.parse_rotation(extra.get("rotation") or _text(element, "rotation"), name),
    }


def _text(element: ElementTree.Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()
