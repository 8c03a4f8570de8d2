"""Finding the image files among whatever else a folder holds."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2

from vit_jax.errors import UserError

# A file with one of these endings counts even if it can't be read, so that it gets reported.
_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".gif", ".bmp"}
    | {".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".jp2", ".heic", ".heif", ".jxl"}
)
_WORKDIR_FILES = {"config.json", "metrics.jsonl"}  # A run's curves.png is not data.
_HIDDEN = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")


def entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's own subfolders and image files, sorted, without the hidden ones."""
    subfolders, images = _scan(folder)
    return [folder / name for name in subfolders], [folder / name for name in images]


def images_under(folder: Path, parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The image files at any depth. Links are followed, except back to a folder above."""
    return (folder / name for name in names_under(folder, parents))


def names_under(folder: Path, parents: frozenset[Path] = frozenset()) -> Iterator[str]:
    """`images_under`, as text relative to the folder. A million `Path`s would take a gigabyte."""
    if (real := folder.resolve()) in parents:
        return
    subfolders, images = _scan(folder)
    yield from images
    for sub in subfolders:
        yield from (f"{sub}/{name}" for name in names_under(folder / sub, parents | {real}))


def expand(files_and_folders: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The files as they are given, with each folder replaced by the images under it."""
    files = []
    for path in map(Path, files_and_folders):
        if not path.exists():
            raise UserError(f"There is no file or folder {path}.")
        found = list(images_under(path)) if path.is_dir() else [path]
        if not found:
            raise UserError(f"There are no images under {path}.")
        files += found
    return files


def _scan(folder: Path) -> tuple[list[str], list[str]]:
    try:
        with os.scandir(folder) as scan:
            visible = sorted((e.name, e.is_dir()) for e in scan if not e.name.startswith(_HIDDEN))
    except OSError as error:
        raise UserError(f"Can't list the folder {folder}: {error.strerror}.") from error
    if {name for name, _ in visible} >= _WORKDIR_FILES:
        return [], []
    images = [name for name, is_folder in visible if not is_folder and _is_image(folder, name)]
    return [name for name, is_folder in visible if is_folder], images


def _is_image(folder: Path, name: str) -> bool:
    if name[name.rfind(".") :].lower() in _SUFFIXES:
        return True
    path = folder / name
    return path.is_file() and cv2.haveImageReader(os.fsencode(path))  # type: ignore[arg-type]
