"""Plain lists such as `train.txt`. A line is an image's path, and a class's number or name."""

import os
import re
from pathlib import Path

import numpy as np

from vit_jax.data.layouts import listing
from vit_jax.data.layouts.folder_names import is_packaging
from vit_jax.data.layouts.tables.sheet import Sheet, reading, text_of
from vit_jax.errors import UserError

FOLDER = "folder"

_ENDINGS = "|".join(map(re.escape, sorted(listing.SUFFIXES)))
_UP_TO_ENDING = re.compile(rf'"?(.*?(?:{_ENDINGS}))"?(?:[\s,;]+(.*))?', re.IGNORECASE)
_BEFORE_BOX = re.compile(r"([^\d\t][^\t]*)(?:\t\d+){4}")  # As in Tiny ImageNet.
_NUMBERED = re.compile(r"(\d{1,9})[\s:,]+(.+)")


def read(path: Path) -> Sheet:
    """Its columns are `image` and, if any line has one, `label`, or else the images' `folder`."""
    images, labels, numbers = [], [], []
    with reading(path), path.open(encoding="utf-8-sig") as stream:
        for number, line in enumerate(map(str.strip, stream), 1):
            if line:
                image, label = _image_and_label(line)
                images.append(image)
                labels.append(boxed[1] if (boxed := _BEFORE_BOX.fullmatch(label)) else label)
                numbers.append(number)
    columns = {"image": text_of(images)}
    if any(labels):
        columns["label"] = text_of(labels)
    else:
        folders = [re.split(r"[/\\]", f"/{image}")[-2] for image in images]
        if len(names := {*folders}) > 1 and all(names) and not all(map(is_packaging, names)):
            columns[FOLDER] = text_of(folders)
    lines = np.array(numbers)
    return Sheet(path, columns, lambda row: f"line {lines[row]} of {path}")


def _image_and_label(line: str) -> tuple[str, str]:
    """Divides a line after the image's ending or, if it has none, before its last word."""
    if match := _UP_TO_ENDING.fullmatch(line):
        return match[1], (match[2] or "").strip('"')
    *start, last = line.rsplit(maxsplit=1)
    if not start or "/" in last or (line[0] == line[-1] == '"' and line.count('"') == 2):
        return line.strip('"'), ""
    return start[0].strip('"'), last.strip('"')


def class_names(*folders: Path) -> list[str] | None:
    """Those of the first `classes.txt`, by number. A number that it leaves out has ""."""
    files = (Path(x) for folder in folders for x in sorted(map(os.fspath, listing.visible(folder))))
    if not (path := next((x for x in files if x.name.lower() == "classes.txt"), None)):
        return None
    with reading(path):
        lines = [x.strip() for x in path.read_text(encoding="utf-8-sig").split("\n") if x.strip()]
    numbered = {int(x[1]): x[2] for x in map(_NUMBERED.fullmatch, lines) if x}
    if not lines:
        raise UserError(f"{path} names no classes.")
    if sorted(numbered) in ([*range(len(lines))], [*range(1, len(lines) + 1)]):
        return [numbered.get(number, "") for number in range(max(numbered) + 1)]
    return lines
