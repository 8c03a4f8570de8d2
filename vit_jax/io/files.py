"""Locks folders, writes files and folders whole or not at all, and reads and writes JSON."""

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vit_jax.errors import UserError
from vit_jax.io.bucket_path import BucketPath
from vit_jax.io.lease import Lease
from vit_jax.io.storage import Location, write_whole

_MAX_JSON_DEPTH = 64


def cache_folder() -> Path:
    """Returns the folder for downloads and compiled programs."""
    return Path(os.environ.get("VIT_JAX_CACHE") or "~/.cache/vit_jax").expanduser()


@contextlib.contextmanager
def locked(folder: Location, refusal: str) -> Iterator[Lease]:
    """Holds a folder's lock, or raises `refusal` as a `UserError` if another process has it.

    `flock` answers at once, but Lustre may lack it, and on a mounted bucket it holds only within
    one machine. So a `Lease` is always taken too. Both are freed however the process ends.
    """
    with contextlib.ExitStack() as stack:
        flocked = None
        if not isinstance(folder, BucketPath):
            file = stack.enter_context((folder / ".lock").open("a"))
            with contextlib.suppress(OSError):
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise UserError(refusal) from None
                flocked = os.fstat(file.fileno())
        yield stack.enter_context(Lease(folder, refusal, flocked))


@contextlib.contextmanager
def replacing(path: Location, scratch_name: str | None = None) -> Iterator[Path]:
    """Yields a local scratch path, which takes the place of `path` unless the block fails.

    Under a lock, a fixed `scratch_name` lets the next writer reuse what a killed one left.
    """
    if isinstance(path, BucketPath):
        with tempfile.TemporaryDirectory(prefix="vit_jax-") as staging:
            scratch = Path(staging, f"new{path.suffix}")
            yield scratch
            path.upload(scratch)
        return
    scratch = path.with_name(scratch_name or f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def filling(folder: Location) -> Iterator[Path]:
    """Yields a path for a scratch folder. Afterwards all its files move into `folder`, or none do.

    `folder` itself is not renamed, since it may be a mount point or a shell's working directory.
    """
    if isinstance(folder, BucketPath):
        with tempfile.TemporaryDirectory(prefix="vit_jax-") as staging:
            yield (new := Path(staging, "new"))
            _fill_bucket(folder, list(new.iterdir()))
        return
    is_new = not folder.is_dir()
    scratch = folder / f".{uuid.uuid4().hex}"
    new, old, names = scratch / "new", scratch / "old", []
    try:
        old.mkdir(parents=True)
        yield new
        names = [path.name for path in new.iterdir()]
        for source, target in ((folder, old), (new, folder)):  # Old and new are never mixed.
            for name in names:
                if os.path.lexists(source / name):
                    (source / name).replace(target / name)
    except BaseException:
        for name in names:  # Undo the moves.
            if not (new / name).exists():
                (folder / name).unlink()
            if os.path.lexists(old / name):
                (old / name).replace(folder / name)
        shutil.rmtree(scratch, ignore_errors=True)  # Not reached if an old file is still in it.
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise
    shutil.rmtree(scratch)


def _fill_bucket(folder: BucketPath, files: Sequence[Path]) -> None:
    """Moves files into a bucket, which always holds all the old ones or all the new ones."""
    staged = folder / f".{uuid.uuid4().hex}"
    try:
        for file in files:
            (staged / file.name).upload(file)
    except BaseException:
        with contextlib.suppress(OSError):
            staged.rmtree(missing_ok=True)
        raise
    try:
        for file in files:
            (folder / file.name).unlink(missing_ok=True)
        for file in files:
            (folder / file.name).copy_from(staged / file.name)
    except OSError as error:
        raise UserError(f"{error} All the new files are in {staged}.") from error
    staged.rmtree()


def write_json(path: Location, contents: Mapping[str, Any]) -> None:
    """Writes a dict as JSON, whole or not at all."""
    write_whole(path, f"{json.dumps(contents, indent=2)}\n".encode())


def read_json(path: Location) -> dict[str, Any]:
    """Returns the dict in a JSON file, or raises a `UserError`."""
    try:
        return json_object(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not a JSON object ({error}).") from error


def json_object(text: bytes) -> dict[str, Any]:
    """Parses a JSON dict that is shallow enough for recursive code, or raises a `ValueError`."""
    too_deep = ValueError(f"it is nested more than {_MAX_JSON_DEPTH} deep")
    try:
        whole = json.loads(text)
    except RecursionError:
        raise too_deep from None
    if not isinstance(whole, dict):
        raise ValueError(f"it is a {type(whole).__name__}")
    level: list[Any] = [whole]
    for _ in range(_MAX_JSON_DEPTH):
        members = (x for part in level for x in (part.values() if isinstance(part, dict) else part))
        if not (level := [x for x in members if isinstance(x, dict | list)]):
            return whole
    raise too_deep
