"""The cache's place, having a folder to oneself, and writing all of a file or none of it."""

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

_DEEPEST_JSON = 64


def cache_folder() -> Path:
    """Where downloads and compiled programs are kept."""
    return Path(os.environ.get("VIT_JAX_CACHE") or "~/.cache/vit_jax").expanduser()


@contextlib.contextmanager
def locked(folder: Location, refusal: str) -> Iterator[Lease]:
    """Holds a folder's lock, which is freed however the process ends.

    `flock` answers at once, but Lustre may lack it, and a mounted bucket's stays on one machine.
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

    It may become a folder, if `path` is local, and absent or an empty folder.
    Under a lock, a fixed `scratch_name` lets the next writer reuse what a killed one left.
    """
    if isinstance(path, BucketPath):
        with tempfile.TemporaryDirectory(prefix="vit_jax-") as staging:
            yield (scratch := Path(staging, f"new{path.suffix}"))
            path.upload(scratch)
        return
    scratch = path.with_name(scratch_name or f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def filling(folder: Location) -> Iterator[Path]:
    """Yields a path for a scratch folder, whose files all move into `folder`, or none.

    No folder is renamed: it may be a mount point, a shell's place, or in a mounted bucket.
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
        for name in names:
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
    """All the old files or all the new ones are always there, and never under mixed names."""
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
    """Writes an object, whole or not at all."""
    write_whole(path, f"{json.dumps(contents, indent=2)}\n".encode())


def read_json(path: Location) -> dict[str, Any]:
    """The object in a file."""
    try:
        return json_object(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not a JSON object ({error}).") from error


def json_object(text: bytes) -> dict[str, Any]:
    """Parses an object that is shallow enough for recursive code, or raises a `ValueError`."""
    too_deep = ValueError(f"it is nested more than {_DEEPEST_JSON} deep")
    try:
        whole = json.loads(text)
    except RecursionError:
        raise too_deep from None
    if not isinstance(whole, dict):
        raise ValueError(f"it is a {type(whole).__name__}")
    level: list[Any] = [whole]
    for _ in range(_DEEPEST_JSON):
        members = (x for part in level for x in (part.values() if isinstance(part, dict) else part))
        if not (level := [x for x in members if isinstance(x, dict | list)]):
            return whole
    raise too_deep
