"""The cache's place, having a folder to oneself, and writing all of a file or none of it."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from vit_jax.errors import UserError

_DEEPEST_JSON = 64


def cache_folder() -> Path:
    """Where downloads and compiled programs are kept."""
    return Path(os.environ.get("VIT_JAX_CACHE") or "~/.cache/vit_jax").expanduser()


@contextlib.contextmanager
def locked(folder: Path, refusal: str) -> Iterator[None]:
    """Holds a folder's lock, which the system frees however the process ends."""
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(refusal) from None
    with lock:
        yield


@contextlib.contextmanager
def replacing(path: Path, scratch_name: str | None = None) -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` if the block ends without an error.

    It may become a folder, if `path` is absent or an empty folder.
    Under a lock, a fixed `scratch_name` lets the next writer reuse what a killed one left.
    """
    scratch = path.with_name(scratch_name or f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a path for a scratch folder, whose files all move into `folder`, or none.

    A folder that exists stays itself, since it may be a mount point or a shell's place.
    """
    if not folder.is_dir():
        with replacing(folder) as scratch:
            yield scratch
        return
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
        raise
    shutil.rmtree(scratch)


def write_json(path: Path, contents: Mapping[str, Any]) -> None:
    """Writes an object, whole or not at all."""
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(contents, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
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
