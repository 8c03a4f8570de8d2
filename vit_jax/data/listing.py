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
    try:
        with os.scandir(folder) as scan:
            visible = sorted((e.name, e.is_dir()) for e in scan if not e.name.startswith(_HIDDEN))
    except OSError as error:
        raise UserError(f"Can't list the folder {folder}: {error.strerror}.") from error
    if {name for name, _ in visible} >= _WORKDIR_FILES:
        return [], []
    files = (folder / name for name, is_folder in visible if not is_folder)
    return [folder / name for name, is_folder in visible if is_folder], [*filter(_is_image, files)]


def images_under(folder: Path, parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The image files at any depth. Links are followed, except back to a folder above."""
    if (real := folder.resolve()) in parents:
        return
    subfolders, images = entries(folder)
    yield from images
    for subfolder in subfolders:
        yield from images_under(subfolder, parents | {real})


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


def _is_image(path: Path) -> bool:
    if path.suffix.lower() in _SUFFIXES:
        return True
    return path.is_file() and cv2.haveImageReader(os.fsencode(path))  # type: ignore[arg-type]
