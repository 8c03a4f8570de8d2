"""Finding Pascal VOC's folders and its lists of images."""

import re
from collections.abc import Container
from pathlib import Path

from vit_jax.data.layouts import find_files
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold

IMAGE_FOLDERS = ("jpegimages", "images", "pngimages")


def root_of(folder: Path) -> Path:
    """The folder itself, or the one below it as in `VOCdevkit/VOC2012`."""
    top = find_files.subfolders(folder)
    if top.keys() & {*IMAGE_FOLDERS, "annotations", "segmentationclass"}:
        return folder
    below = [path for name, path in top.items() if re.match(r"voc(devkit|trainval|\d{4})", name)]
    if len(below) > 1:
        raise UserError(f"{abridged([*map(str, below)])} are sets of their own; name one of them.")
    return root_of(below[0]) if below and folder.resolve() != below[0].resolve() else folder


def image_sets(root: Path, kind: str) -> dict[str, Path]:
    """The list of each split, in `ImageSets/KIND` or in `ImageSets`."""
    if not (folder := find_files.subfolders(root).get("imagesets")):
        return {}
    lists = find_files.files(find_files.subfolders(folder).get(kind, folder), ".txt")
    return {name.removesuffix(".txt"): x for name, x in lists.items() if not _is_of_a_class(x)}


def stems_in(path: Path, known: Container[str]) -> list[str]:
    """Returns the images of a list, by their names without endings.

    A `#` starts a comment, unless it is part of a name that is `known`.
    """
    stems = []
    for line in find_files.lines_of(path).values():
        whole = fold(line.replace("\\", "/"))
        bare = _without_comment(whole)
        spellings = whole, bare, find_files.stem_of(whole)
        stems.append(next((x for x in spellings if x in known), find_files.stem_of(bare)))
    return [*dict.fromkeys(filter(None, stems))]


def _without_comment(line: str) -> str:
    return re.split(r"(?:^|\s)#", line, maxsplit=1)[0].strip()


def _is_of_a_class(path: Path) -> bool:
    """`cat_train.txt` marks each image with 1, 0 or -1."""
    if "_" not in path.stem:
        return False
    lines = filter(None, map(_without_comment, find_files.lines_of(path).values()))
    return all(re.search(r"\s(-?1|0)$", line) for line in lines)
