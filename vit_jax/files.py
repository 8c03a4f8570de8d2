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


def write_json(path: Path, contents: Mapping[str, Any]) -> None:
    """Writes an object, whole or not at all."""
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(contents, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise UserError(f"{path} is not a JSON object ({error}).") from error
