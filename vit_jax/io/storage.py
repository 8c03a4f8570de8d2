"""Turns a user's address into a path, and reads and writes on a disk and in a bucket alike.

A `Location` has `/`, `name`, `parent`, `exists`, `is_dir`, `is_file`, `iterdir`, `glob`, `mkdir`,
`open`, `read_bytes`, `read_text`, `resolve` and `unlink`. Write it with `write_whole`. Never pass
one through `pathlib.Path` or `os`, which would take gs://a for a local folder.
"""

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from vit_jax.errors import UserError
from vit_jax.io.bucket_path import BucketPath

Location: TypeAlias = Path | BucketPath

_BUCKET = re.compile(r"gs://[a-z0-9][-\w.]*(/.*)?")


def is_bucket(address: str | os.PathLike[str]) -> bool:
    """Returns whether an address or a path is in Google Cloud Storage."""
    return os.fspath(address).startswith("gs://")


def locate(address: str | os.PathLike[str]) -> Location:
    """Returns a `BucketPath` for a gs:// address, and a `pathlib.Path` for a local one.

    Local paths are not epath's, which would take the folders /gs and /hf for remote stores, and
    can't `stat` a file whose owner has no name, as in many containers.
    """
    text = os.fspath(address)
    if _BUCKET.fullmatch(text) and ".." not in text.split("/"):
        return BucketPath(text)
    if re.match(r"\w\w+:/", text):
        raise UserError(f"{text} is neither a local path nor an address like gs://BUCKET/FOLDER.")
    return Path(text).expanduser()


def as_path(name: str) -> Location:
    """Returns a path as `locate` does, but for any name, such as a model's or a data set's."""
    return locate(name) if is_bucket(name) else Path(name).expanduser()


def write_whole(path: Location, contents: bytes) -> None:
    """Writes a file, so that even after a kill a reader finds the old one or all of the new one.

    The folder must exist. A bucket takes one write a second to each name, and delays the rest.
    """
    if isinstance(path, BucketPath):
        path.write_bytes(contents)
        return
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        scratch.write_bytes(contents)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def read_range(path: Location, start: int, length: int) -> bytes:
    """Returns `length` bytes from `start`, or fewer if the file ends first."""
    if isinstance(path, BucketPath):
        return path.read_range(start, length)
    with path.open("rb") as stream:
        stream.seek(start)
        return stream.read(length)


@contextlib.contextmanager
def fetch_local_copy(path: Location) -> Iterator[Path]:
    """Yields a local path with a file's contents: the file itself, or a temporary copy."""
    if not isinstance(path, BucketPath):
        yield path
        return
    with tempfile.NamedTemporaryFile(prefix="vit_jax-", suffix=path.suffix) as copy:
        copy.writelines(path.chunks())
        copy.flush()
        yield Path(copy.name)


def size(path: Location) -> int:
    """Returns a file's length in bytes."""
    return path.stat().length if isinstance(path, BucketPath) else path.stat().st_size


def modification_time(path: Location) -> float:
    """Returns when a file was last written, in seconds on the clock of whatever stores it."""
    if isinstance(path, BucketPath):
        return float(path.facts()["mtime"].timestamp())
    return path.stat().st_mtime


def files_under(folder: Location) -> dict[str, int]:
    """Returns the size of each file at any depth, by its name relative to `folder`."""
    if isinstance(folder, BucketPath):
        return {name: facts["size"] for name, facts in folder.objects().items()}
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): size(path) for path in files}


def remove(path: Location) -> None:
    """Removes a file, or a folder's files in any order. It need not exist."""
    if isinstance(path, BucketPath):
        path.rmtree(missing_ok=True)
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
