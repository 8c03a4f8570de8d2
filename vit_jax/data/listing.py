"""Finding the image files among whatever else a folder holds."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import cv2

from vit_jax.errors import UserError

# A file with one of these endings counts even if it can't be read, so that it gets reported.
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".gif", ".bmp"}
    | {".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".jp2", ".heic", ".heif", ".jxl"}
)
WORKDIR_FILES = {"config.json", "metrics.jsonl"}  # A run's curves.png is not data.
_HIDDEN = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")


def entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's own subfolders and image files, sorted, without the hidden ones."""
    inner, images = scan(folder)
    return [folder / name for name in inner], [folder / name for name in images]


def images_under(folder: Path, parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The image files at any depth. Links are followed, except back to a folder above."""
    return (folder / name for name in names_under(folder, parents))


def names_under(
    folder: Path,
    parents: frozenset[Path] = frozenset(),
    is_barred: Callable[[Path], bool] | None = None,
) -> Iterator[str]:
    """`images_under`, as text relative to the folder. A million `Path`s would take a gigabyte."""
    for place, images in walk(folder, parents, is_barred):
        yield from (place + name for name in images)


def walk(
    folder: Path,
    parents: frozenset[Path] = frozenset(),
    is_barred: Callable[[Path], bool] | None = None,
) -> Iterator[tuple[str, list[str]]]:
    """Each folder, as "" or "a/b/", and its images. `is_barred` is asked of links to folders."""
    real = folder.resolve()
    if any(parent.is_relative_to(real) for parent in parents):
        return
    inner, images = scan(folder)
    yield "", images
    for sub in inner:
        if not (is_barred and (folder / sub).is_symlink() and is_barred(folder / sub)):
            below = walk(folder / sub, parents | {real}, is_barred)
            yield from ((f"{sub}/{place}", names) for place, names in below)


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


def subfolders(folder: Path) -> list[Path]:
    """Sorted, without the hidden ones."""
    return sorted(folder / entry.name for entry in visible(folder) if is_folder(entry))


def visible(folder: Path) -> Iterator[os.DirEntry[str]]:
    """What a folder holds that is not hidden, in any order."""
    try:
        with os.scandir(folder) as found:
            yield from (entry for entry in found if not entry.name.startswith(_HIDDEN))
    except OSError as error:
        raise UserError(f"Can't list the folder {folder}: {error.strerror}.") from error


def is_folder(entry: os.DirEntry[str]) -> bool:
    """A link that leads only to itself is none."""
    try:
        return entry.is_dir()
    except OSError:
        return False


def scan(folder: Path) -> tuple[list[str], list[str]]:
    """`entries`, as names."""
    folders: list[str] = []
    files: list[str] = []
    for entry in visible(folder):
        (folders if is_folder(entry) else files).append(entry.name)
    if all(name in files for name in WORKDIR_FILES):
        return [], []
    return sorted(folders), sorted(name for name in files if _is_image(folder, name))


def has_image_ending(name: str) -> bool:
    """In any letter case."""
    return name[name.rfind(".") :].lower() in SUFFIXES


def _is_image(folder: Path, name: str) -> bool:
    if has_image_ending(name):
        return True
    path = folder / name
    return path.is_file() and cv2.haveImageReader(os.fsencode(path))  # type: ignore[arg-type]
