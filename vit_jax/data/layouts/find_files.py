"""Finds and reads the folders and text files of detection and segmentation data sets."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from vit_jax.data.dense.class_names import require_distinct
from vit_jax.data.layouts import listing
from vit_jax.errors import UserError
from vit_jax.names import fold

T = TypeVar("T")


def subfolders(folder: Path) -> dict[str, Path]:
    """Returns a folder's subfolders, by their names in lower case."""
    return {path.name.lower(): path for path in listing.entries(folder)[0]}


def list_files(folder: Path, *endings: str) -> list[Path]:
    """Returns a folder's visible files that have one of the endings in any letter case, sorted."""
    with os.scandir(folder) as scan:
        names = sorted(x.name for x in scan if x.name.lower().endswith(endings) and not x.is_dir())
    return [folder / name for name in names if not name.startswith(".")]


def files_by_name(folder: Path, *endings: str) -> dict[str, Path]:
    """Returns a folder's files that have one of the endings, by their names in lower case."""
    return {path.name.lower(): path for path in list_files(folder, *endings)}


def files_under(folder: Path, ending: str) -> dict[str, Path]:
    """Returns the files with an ending at any depth, by their paths within the folder."""
    below = (place for place, _ in listing.walk(folder))
    return {place + x.name: x for place in below for x in list_files(folder / place, ending)}


def images_under(folder: Path) -> dict[str, Path]:
    """Returns the images at any depth, by their paths within the folder."""
    return {name: folder / name for name in listing.names_under(folder)}


def first_of(found: Mapping[str, T], names: Iterable[str]) -> T | None:
    """Returns `found[name]` for the first of the names that it has, or else None."""
    return next((found[name] for name in names if name in found), None)


def is_split(name: str) -> bool:
    """Returns whether a name in lower case is a split's, such as `train2017` or `valid`."""
    return name.startswith(("train", "val", "test"))


def with_train_alias(splits: Mapping[str, T]) -> dict[str, T]:
    """Adds the name `train` to a lone split with another name, such as CVAT's `default`."""
    if len(splits) == 1 and not is_split(name := next(iter(splits))):
        return {name: splits[name], "train": splits[name]}
    return dict(splits)


def single_split(everything: T) -> dict[str, T]:
    """Returns the splits of a data set that names none: `all`, which is also called `train`."""
    return with_train_alias({"all": everything})


def aliased_split(splits: Mapping[str, T]) -> str | None:
    """Returns the split for which `train` is only an alias, if any. `eval` may score all of it."""
    others = [name for name in splits if name != "train"]
    is_lone = len(others) == 1 and splits[others[0]] is splits.get("train")
    return others[0] if is_lone else None


def stem_of(name: str) -> str:
    """Returns a file's name without its ending or letter case, which its annotation shares."""
    return fold(re.sub(r"\.[^./]*$", "", name))


def by_stem(paths: Mapping[str, Path]) -> dict[str, Path]:
    """Returns files by the stems of their names, and refuses two files with one stem."""
    found: dict[str, Path] = {}
    for name, path in paths.items():
        if (other := found.setdefault(stem_of(name), path)) != path:
            raise UserError(f"{other} and {path} have one name; remove one of them.")
    return found


def read_text(path: Path) -> str:
    """Reads a UTF-8 text file. It refuses NUL characters, which are a sign of UTF-16."""
    try:
        if "\0" not in (text := path.read_text("utf-8-sig")):
            return text
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        pass
    raise UserError(f"{path} is not UTF-8 text; save it as UTF-8.")


def read_lines(path: Path) -> dict[int, str]:
    """Reads the lines of a text file that are not blank, stripped, by their line numbers."""
    lines = enumerate(map(str.strip, read_text(path).split("\n")), 1)
    return {number: line for number, line in lines if line}


def read_class_names(path: Path) -> tuple[str, ...]:
    """Reads a class name from each line. A line that starts with `#` and a word is a comment."""
    names = tuple(x for x in read_lines(path).values() if not re.match(r"#+(\s|[^\W\d])", x))
    if not names:
        raise UserError(f"{path} is empty; write a class name on each line.")
    require_distinct(dict(enumerate(names)), path)
    return names
