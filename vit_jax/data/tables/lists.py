"""Plain lists such as `train.txt`. A line is an image's path, and a class's number or name."""

import re
from pathlib import Path

import numpy as np

from vit_jax.data import listing
from vit_jax.data.folder_names import is_packaging
from vit_jax.data.tables.sheet import Sheet, reading, text_of
from vit_jax.errors import UserError

FOLDER = "folder"

_ENDINGS = "|".join(map(re.escape, sorted(listing.SUFFIXES)))
_UP_TO_ENDING = re.compile(rf'"?(.*?(?:{_ENDINGS}))"?(?:[\s,;]+(.*))?', re.IGNORECASE)
_UP_TO_LAST_GAP = re.compile(r'"?(.*?)"?(?:\s+([^\s/]+))?')
_BEFORE_BOX = re.compile(r"([^\d\t][^\t]*)(?:\t\d+){4}")  # As in Tiny ImageNet.
_NUMBERED = re.compile(r"(\d{1,9})[\s:,]+(.+)")


def read(path: Path) -> Sheet:
    """Its columns are `image` and, if any line has one, `label`, or else the images' `folder`."""
    images, labels, numbers = [], [], []
    with reading(path), path.open(encoding="utf-8-sig") as stream:
        for number, line in enumerate(map(str.strip, stream), 1):
            if line and (match := _UP_TO_ENDING.fullmatch(line) or _UP_TO_LAST_GAP.fullmatch(line)):
                images.append(match[1])
                label = (match[2] or "").strip('"')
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


def class_names(*folders: Path) -> list[str] | None:
    """Those of the first `classes.txt`, by number. A number that it leaves out has ""."""
    files = (x for folder in folders for x in sorted(folder.glob("[cC]*.[tT][xX][tT]")))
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
