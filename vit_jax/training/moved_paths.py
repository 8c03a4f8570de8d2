"""Decides whether a path in a run's config still means what it did, after a folder has moved."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vit_jax.io.files import read_json, write_json
from vit_jax.io.storage import Location, as_path, is_bucket

_RECORD = ".place.json"
# A resume compares the data's fingerprints and classes. It never reads the first weights again.
_SPLITS = ("pp.train", "pp.test", "pp.validation")  # COCO's may be named by their files.
_DATA = ("dataset", "class_table", "unlabelled", *_SPLITS)
# These are recorded in one spelling.
KEYS = ("dataset", "class_table", "unlabelled", "pretrained", "pretrained_dir")


def resolve_path(path: str) -> Location:
    """Returns the absolute form of a path or a bucket's address."""
    return as_path(path).resolve()


def record_place(workdir: Location) -> None:
    """Writes down where a workdir is, so that a later run can tell that it has moved."""
    write_json(workdir / _RECORD, {"workdir": str(workdir.resolve())})


def unchanged_keys(
    before: Mapping[str, Any], now: Mapping[str, Any], workdir: Location
) -> set[str]:
    """Returns the keys whose paths are the same in two configs, or have moved with the workdir.

    Data may also move alone. But while the old data is still there, another folder is taken to be
    other data, since a fingerprint knows files by their names.
    """
    both = [x for x in (*KEYS, *_SPLITS) if before[x] and now[x] and isinstance(before[x], str)]
    paths = {key: (resolve_path(before[key]), resolve_path(now[key])) for key in both}
    same = {key for key, (old, new) in paths.items() if old == new}
    local = {}
    for key, (old, new) in paths.items():
        if key in same or not as_path(before[key]).is_absolute():
            continue
        if not any(map(is_bucket, (old, new, workdir))):
            local[key] = old, new
        elif key in _DATA and not old.exists() and new.exists():  # Only data moves to a bucket.
            same.add(key)
    origins = {key: _origin(old, new, workdir.resolve()) for key, (old, new) in local.items()}
    note = workdir / _RECORD
    was_at = read_json(note).get("workdir") if local and note.exists() else None
    for key, (old, new) in local.items():
        origin, is_gone = origins[key], not os.path.lexists(old)
        if was_at:
            has_followed = origin == Path(str(was_at))
        else:  # Older runs did not record their place, so weights need a second sign.
            signs = (key in _DATA, is_gone, origin == origins.get("dataset"))
            has_followed = origin is not None and any(signs)
        if has_followed or (key in _DATA and is_gone and new.exists()):
            same.add(key)
    return same


def _origin(old: Path, new: Path, workdir: Path) -> Path | None:
    """Returns where the workdir was, if it came along when `old` moved to `new`."""
    shared = next((x for x in (new, *new.parents) if workdir.is_relative_to(x)), None)
    if shared is None:  # Another drive.
        return None
    rest = new.relative_to(shared).parts
    start = len(old.parts) - len(rest)
    if old.parts[start:] != rest:
        return None
    return Path(*old.parts[:start], workdir.relative_to(shared))
