"""Writes a command's outputs without ever replacing a file of the user's own.

Outputs are written to a scratch folder and then published. A hidden record beside them holds each
file's checksum and the command that wrote it. A file is replaced or removed only if the record
shows that the same command wrote it and that it has not changed since, or if the user asks.
"""

import base64
import collections
import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vit_jax.errors import UserError
from vit_jax.io import storage
from vit_jax.io.bucket_path import BucketPath
from vit_jax.io.files import filling, read_json, replacing, write_json
from vit_jax.io.storage import Location

# The record's name in a folder that holds only outputs. Listings of data skip such a folder.
MARKER = ".vit_jax_outputs.json"
# The record's name anywhere else, such as beside a user's own files.
RECORD = ".vit_jax_written.json"

_SYSTEM_FILES = ("lost+found", "thumbs.db", "desktop.ini")


class OutputFolder:
    """A folder that one command writes to. `writing_folder` makes it and explains its arguments.

    Attributes:
      scratch: the local folder to write the files to, under their final relative names.
    """

    def __init__(
        self,
        folder: Location,
        scratch: Path,
        writer: str,
        overwrite: bool,
        inputs: Sequence[Location],
        hide_from_data: bool,
    ) -> None:
        self.scratch, self._folder, self._writer = scratch, folder, writer
        self._overwrite, self._hide_from_data = overwrite, hide_from_data
        self._input_folders = _spellings(path for path in inputs if path.is_dir())
        self._beside_inputs = _spellings({path.parent for path in inputs if path.is_file()})
        self._unwritten: set[str] = set()

    def claim(self, names: Iterable[str]) -> None:
        """Refuses now, before any slow work, if files of these relative names can't be written.

        If a claimed file is not written after all, this command's earlier one is removed as stale.
        """
        names = list(names)
        self._unwritten.update(names)
        self._check(_by_folder(names))

    def publish(self, *, together: bool = False) -> None:
        """Moves the files that are in `scratch` so far to their places, each whole or not at all.

        With `together`, a folder never holds a mix of old and new files, even after a failure.
        """
        names = [*storage.files_under(self.scratch)]
        groups = _by_folder(names)
        self._check(groups)
        if names:
            groups.setdefault("", [])  # The top folder gets its marker even if it has no files.
        for subfolder, files in groups.items():
            paths = [self.scratch / subfolder / name for name in files]
            self._move(paths, self._folder / subfolder, together)
        self._unwritten.difference_update(names)

    def remove_stale(self) -> None:
        """Removes the command's earlier files that were claimed and not written again."""
        for subfolder, names in _by_folder(self._unwritten).items():
            record = _read_record(folder := self._folder / subfolder)
            for name in record.keys() & names:
                if (folder / name).is_file() and self._is_own(folder / name, record):
                    (folder / name).unlink()

    def _check(self, groups: Mapping[str, Sequence[str]]) -> None:
        for subfolder, names in groups.items():
            folder = self._folder / subfolder
            record = _read_record(folder)
            for name in names:
                self._check_file(folder / name, record)
            spellings = _spellings([folder])
            is_among_inputs = spellings & self._beside_inputs or any(
                self._input_folders & {path, *path.parents} for path in spellings
            )
            if is_among_inputs and not _can_mark(folder, record):
                raise UserError(
                    f"{folder} holds the images themselves or is part of the data, so what is "
                    "written there would be read as data next time. Name a new folder."
                )

    def _check_file(self, path: Location, record: Mapping[str, Any]) -> None:
        if not (path.exists() if isinstance(path, BucketPath) else os.path.lexists(path)):
            return
        if path.is_dir():
            raise UserError(f"{path} is a folder, and a file must go there. Name another path.")
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is a device or a pipe. Name a file or a folder.")
        if self._overwrite or (path.is_file() and self._is_own(path, record)):
            return
        if path.name not in record:
            cause = "exists, and is not an earlier output of this command"
        elif record[path.name].get("writer") != self._writer:
            cause = "is the output of another command or of another model"
        else:
            cause = "has changed since it was written"
        raise UserError(
            f"{path} {cause}. Name another path, or pass --overwrite (overwrite=True in Python) "
            "to replace it."
        )

    def _is_own(self, path: Location, record: Mapping[str, Any]) -> bool:
        entry = record.get(path.name, {})
        return entry.get("writer") == self._writer and _checksum(path) in entry.get("md5", ())

    def _move(self, files: Sequence[Path], folder: Location, together: bool) -> None:
        """Records some scratch files as outputs, and moves them into one folder."""
        before = _read_record(folder)
        is_marked = (folder / MARKER).exists() or (
            self._hide_from_data and _can_mark(folder, before)
        )
        if not (files or is_marked):
            return
        # The record is written first and lists both versions, so a killed command can be repeated.
        record = dict(before)
        for file in files:
            earlier = before.get(file.name, {}).get("md5", [])[:1]
            record[file.name] = {"writer": self._writer, "md5": [_checksum(file), *earlier]}
        folder.mkdir(parents=True, exist_ok=True)
        write_json(record_file := folder / (MARKER if is_marked else RECORD), record)
        if together:
            try:
                with filling(folder) as new:
                    new.mkdir()
                    for file in files:
                        shutil.move(file, new / file.name)
            except BaseException:
                if not isinstance(folder, BucketPath):  # On a disk the old files are back in place.
                    with contextlib.suppress(OSError):
                        write_json(record_file, before) if before else record_file.unlink()
                raise
        else:
            for file in files:
                with replacing(folder / file.name) as new:
                    shutil.move(file, new)
        if is_marked:
            (folder / RECORD).unlink(missing_ok=True)


@contextlib.contextmanager
def writing_folder(
    folder: Location,
    writer: str,
    *,
    overwrite: bool = False,
    inputs: Sequence[Location] = (),
    hide_from_data: bool = True,
) -> Iterator[OutputFolder]:
    """Yields an `OutputFolder`, whose scratch files are published if the block succeeds.

    Args:
      folder: where the files go, on a disk or in a bucket. It is made if it does not exist.
      writer: the command's name. A command replaces only its own earlier files.
      overwrite: whether any other file of the same name is replaced too.
      inputs: the folders and image files that the command reads. Outputs may go among them only in
        a folder of their own.
      hide_from_data: whether listings of data are to skip the folder, if it holds only outputs.
    """
    if folder.exists() and not folder.is_dir():
        raise UserError(f"Can't write in {folder}, because it is a file. Name another path.")
    try:
        # On the same disk, publishing is a rename, and a read-only place is found out at once.
        beside = None
        if not isinstance(folder, BucketPath):
            beside = next(x for x in (folder, *folder.absolute().parents) if x.exists())
        staging = tempfile.TemporaryDirectory(prefix=".vit_jax-", dir=beside)
    except OSError as error:
        raise UserError(f"Can't write in {folder}: {error.strerror}.") from error
    with staging as scratch:
        output = OutputFolder(folder, Path(scratch), writer, overwrite, inputs, hide_from_data)
        yield output
        output.publish()
        output.remove_stale()


@contextlib.contextmanager
def writing_file(
    path: Location, writer: str, *, overwrite: bool = False, inputs: Sequence[Location] = ()
) -> Iterator[Path]:
    """Yields a local scratch path for one output, as `writing_folder` does. A link is followed."""
    if not isinstance(path, BucketPath) and (path.is_symlink() or path.name in ("", "..")):
        path = path.resolve()
    is_picture = path.suffix.lower() == ".png"
    with writing_folder(
        path.parent, writer, overwrite=overwrite, inputs=inputs, hide_from_data=is_picture
    ) as output:
        output.claim([path.name])
        yield output.scratch / path.name


def written_in(folder: Location) -> set[str]:
    """Returns the names of the files in a folder that are this program's outputs, unchanged."""
    return {
        name
        for name, entry in _read_record(folder).items()
        if (folder / name).is_file() and _checksum(folder / name) in entry.get("md5", ())
    }


def visible_names(folder: Location) -> set[str]:
    """Returns the names in a folder, without hidden files and those that systems leave there."""
    return {x.name for x in folder.glob("[!.]*") if x.name.lower() not in _SYSTEM_FILES}


def _read_record(folder: Location) -> dict[str, Any]:
    """Returns a folder's record. A damaged one counts as empty, so it lets nothing be replaced."""
    record: dict[str, Any] = {}
    for path in (folder / RECORD, folder / MARKER):
        with contextlib.suppress(UserError):
            record |= read_json(path) if path.is_file() else {}
    return {name: entry for name, entry in record.items() if isinstance(entry, dict)}


def _can_mark(folder: Location, record: Mapping[str, Any]) -> bool:
    """Returns whether the folder has the marker already, is new, or holds only outputs."""
    if (folder / MARKER).exists():
        return True
    return all((folder / name / MARKER).exists() for name in visible_names(folder) - record.keys())


def _checksum(path: Location) -> str | None:
    """Returns a file's MD5 in base 64, which a bucket reports without a download."""
    if isinstance(path, BucketPath):
        return path.facts().get("md5Hash")
    with Path(path).open("rb") as stream:
        digest = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False))
    return base64.b64encode(digest.digest()).decode()


def _by_folder(names: Iterable[str]) -> dict[str, list[str]]:
    groups = collections.defaultdict(list)
    for name in names:
        subfolder, _, file = name.rpartition("/")
        groups[subfolder].append(file)
    return groups


def _spellings(paths: Iterable[Location]) -> set[Location]:
    """Returns each path made absolute, both with its links kept and with them followed."""
    found: set[Location] = set()
    for path in paths:
        absolute = path if isinstance(path, BucketPath) else Path(os.path.abspath(path))  # noqa: PTH100
        found |= {absolute, path.resolve()}
    return found
