"""Finding a layout's folders and text files, in any letter case."""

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
    """By their names in lower case."""
    return {path.name.lower(): path for path in listing.entries(folder)[0]}


def all_files(folder: Path, *endings: str) -> list[Path]:
    """Those with one of the endings that are not hidden, sorted."""
    with os.scandir(folder) as scan:
        names = sorted(x.name for x in scan if x.name.lower().endswith(endings) and not x.is_dir())
    return [folder / name for name in names if not name.startswith(".")]


def files(folder: Path, *endings: str) -> dict[str, Path]:
    """`all_files`, by their names in lower case."""
    return {path.name.lower(): path for path in all_files(folder, *endings)}


def files_under(folder: Path, ending: str) -> dict[str, Path]:
    """Returns the files with an ending at any depth, by their names within the folder."""
    below = (place for place, _ in listing.walk(folder))
    return {place + x.name: x for place in below for x in all_files(folder / place, ending)}


def first_of(found: Mapping[str, T], names: Iterable[str]) -> T | None:
    """What the first of the names that is there stands for."""
    return next((found[name] for name in names if name in found), None)


def is_split(name: str) -> bool:
    """Whether a name in lower case is one that splits have."""
    return name.startswith(("train", "val", "test"))


def with_train(splits: Mapping[str, T]) -> dict[str, T]:
    """A lone split with another name, such as CVAT's `default`, is `train` too."""
    if len(splits) == 1 and not is_split(name := next(iter(splits))):
        return {name: splits[name], "train": splits[name]}
    return dict(splits)


def unsplit(everything: T) -> dict[str, T]:
    """The splits of a set that names none."""
    return with_train({"all": everything})


def only_split(splits: Mapping[str, T]) -> str | None:
    """The name of a lone split that is not meant for training alone, which `eval` may score."""
    others = [name for name in splits if name != "train"]
    is_lone = len(others) == 1 and splits[others[0]] is splits.get("train")
    return others[0] if is_lone else None


def images_in(folder: Path) -> dict[str, Path]:
    """At any depth, by their names within it."""
    return {name: folder / name for name in listing.names_under(folder)}


def stem_of(name: str) -> str:
    """What a file shares with those that annotate it."""
    return fold(re.sub(r"\.[^./]*$", "", name))


def by_stem(paths: Mapping[str, Path]) -> dict[str, Path]:
    """It is an error if two names differ only in their endings."""
    found: dict[str, Path] = {}
    for name, path in paths.items():
        if (other := found.setdefault(stem_of(name), path)) != path:
            raise UserError(f"{other} and {path} have one name; remove one of them.")
    return found


def text_of(path: Path) -> str:
    """A file in UTF-8."""
    try:
        if "\0" not in (text := path.read_text("utf-8-sig")):
            return text
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        pass
    raise UserError(f"{path} is not UTF-8 text; save it as that.")


def lines_of(path: Path) -> dict[int, str]:
    """Those that are not blank, by their numbers."""
    lines = enumerate(map(str.strip, text_of(path).split("\n")), 1)
    return {number: line for number, line in lines if line}


def names_in(path: Path) -> tuple[str, ...]:
    """Returns the class name on each line. A line that starts with `#` and a word is a comment."""
    names = tuple(x for x in lines_of(path).values() if not re.match(r"#+(\s|[^\W\d])", x))
    if not names:
        raise UserError(f"{path} must have a different class name on each line, in UTF-8.")
    require_distinct(dict(enumerate(names)), path)
    return names
