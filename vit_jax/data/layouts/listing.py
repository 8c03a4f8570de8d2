"""Lists the image files among whatever else a folder holds."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import cv2

from vit_jax.data.damage import UnreachableError
from vit_jax.errors import UserError
from vit_jax.io import outputs
from vit_jax.io.files import read_json

# A file with one of these endings counts even if it can't be read, so that it gets reported.
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".gif", ".bmp"}
    | {".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".jp2", ".heic", ".heif", ".jxl"}
)
# Images in these formats can't be decoded. Where they are examples, they must not go unnoticed.
UNSUPPORTED_SUFFIXES = (
    *(".dcm", ".dicom", ".nii", ".nii.gz", ".nrrd", ".mha", ".svs", ".ndpi", ".czi", ".nd2"),
    *(".cr2", ".cr3", ".nef", ".arw", ".dng", ".orf", ".raf", ".rw2"),
    *(".fits", ".exr", ".tga", ".pcx", ".dds", ".qoi", ".psd", ".svg"),
)
# A folder that has all the files of one of these sets was written by this program: it holds a
# command's outputs, or is a workdir. Its pictures are not data.
_OUTPUT_MARKS = ({outputs.MARKER}, {".place.json"}, {"config.json", "metrics.jsonl"})
_HIDDEN = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found", "System Volume Information")


def entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """Returns a folder's own subfolders and image files, sorted, without hidden ones."""
    inner, images = scan(folder)
    return [folder / name for name in inner], [folder / name for name in images]


def images_under(folder: Path) -> Iterator[Path]:
    """Yields the image files at any depth. Links are followed, except back to a folder above."""
    return (folder / name for name in names_under(folder))


def names_under(folder: Path) -> Iterator[str]:
    """Yields `images_under` as relative names, because a million `Path`s take a gigabyte."""
    return (subfolder + name for subfolder, images in walk(folder) for name in images)


def walk(
    folder: Path,
    parents: frozenset[Path] = frozenset(),
    is_barred: Callable[[Path], bool] | None = None,
) -> Iterator[tuple[str, list[str]]]:
    """Yields each folder, as "" or "a/b/", with the names of its images.

    Subfolders that this program wrote are skipped, and so are the links to folders for which
    `is_barred` is true. `parents` are the folders that the walk has come through.
    """
    real = folder.resolve()
    if any(parent.is_relative_to(real) for parent in parents):
        return
    inner, files = _names_in(folder)
    if parents and any(marks.issubset(files) for marks in _OUTPUT_MARKS) and holds_outputs(folder):
        return
    yield "", _images_among(folder, files)
    for sub in inner:
        if not (is_barred and (folder / sub).is_symlink() and is_barred(folder / sub)):
            below = walk(folder / sub, parents | {real}, is_barred)
            yield from ((f"{sub}/{place}", names) for place, names in below)


def expand(files_and_folders: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Returns the files as they are given, with each folder replaced by the images under it."""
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
    """Returns the subfolders, sorted, without hidden ones and those that this program wrote."""
    found = (folder / entry.name for entry in visible_entries(folder) if is_folder(entry))
    return sorted(path for path in found if not holds_outputs(path))


def holds_outputs(folder: Path) -> bool:
    """Returns whether a folder is a workdir or holds a command's outputs, and so is not data."""
    if os.path.lexists(folder / outputs.MARKER):
        _require_only_outputs(folder)
    return any(all(os.path.lexists(folder / name) for name in marks) for marks in _OUTPUT_MARKS)


def _require_only_outputs(folder: Path) -> None:
    """Refuses a folder of outputs to which images have been added, since they would be skipped."""
    written = read_json(folder / outputs.MARKER)
    if added := [x for x in _images_among(folder, _names_in(folder)[1]) if x not in written]:
        raise UserError(
            f"{folder} holds this program's outputs, and also other images such as {added[0]}. "
            f"Move one kind out of it. To read it as data, also delete its {outputs.MARKER}."
        )


def visible_entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """Yields what a folder holds that is not hidden, in any order."""
    return (entry for entry in _listed(folder) if not entry.name.startswith(_HIDDEN))


def is_folder(entry: os.DirEntry[str]) -> bool:
    """Returns whether an entry is a folder, or a link to one.

    A broken link is an error, because it may stand for a folder on storage that has gone. One that
    is named as an image is reported when that image is read.
    """
    try:
        if entry.is_symlink() and not has_image_ending(entry.name):
            entry.stat()
        return entry.is_dir()
    except FileNotFoundError as error:
        cause = "it is a link to something that is not there (remove the link if it is stale)"
        raise UnreachableError(Path(entry), cause) from error
    except OSError as error:
        if error.errno == errno.ELOOP:  # A link that leads only to itself hides nothing.
            return False
        raise UnreachableError(Path(entry), error) from error


def scan(folder: Path) -> tuple[list[str], list[str]]:
    """Returns the names of a folder's own subfolders and images, sorted, without hidden ones."""
    inner, files = _names_in(folder)
    return [x for x in inner if not holds_outputs(folder / x)], _images_among(folder, files)


def has_image_ending(name: str) -> bool:
    """Returns whether a name has one of the `SUFFIXES`, in any letter case."""
    return name[name.rfind(".") :].lower() in SUFFIXES


def _listed(folder: Path) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            yield from found
    except OSError as error:
        raise UnreachableError(folder, error) from error


def _names_in(folder: Path) -> tuple[list[str], list[str]]:
    """Returns the sorted names of the visible subfolders, and all the other names."""
    inner: list[str] = []
    others: list[str] = []
    for entry in _listed(folder):
        is_inner = not entry.name.startswith(_HIDDEN) and is_folder(entry)
        (inner if is_inner else others).append(entry.name)
    return sorted(inner), others


def _images_among(folder: Path, names: list[str]) -> list[str]:
    """Returns the images among a folder's files, without any pictures that this program drew."""
    ours = outputs.written_in(folder) if outputs.RECORD in names else ()
    shown = (name for name in names if not name.startswith(_HIDDEN) and name not in ours)
    return sorted(x for x in shown if has_image_ending(x) or _has_image_header(folder / x))


def _has_image_header(path: Path) -> bool:
    """Returns whether a file starts as an image does, whatever its name."""
    try:
        if not path.is_file():
            return False
        if not path.suffix[1:].isalpha():  # OpenCV would call an unreachable file no image.
            with path.open("rb") as stream:
                stream.read(1)
    except OSError as error:
        raise UnreachableError(path, error) from error
    return cv2.haveImageReader(os.fsencode(path))  # type: ignore[arg-type]
