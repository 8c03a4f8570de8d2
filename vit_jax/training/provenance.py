"""Finds out what started a run: the command, the packages, the code's commits and the devices."""

import contextlib
import contextvars
import datetime
import functools
import importlib.metadata
import json
import platform
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from vit_jax.config.schema import as_dict, flatten
from vit_jax.config.settings import Settings
from vit_jax.names import quoted
from vit_jax.ops import hardware

_PACKAGES = (
    *("vit_jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy"),
    *("opencv-python-headless", "pillow"),  # They decide the pixels.
)
_ARGUMENTS = contextvars.ContextVar[Sequence[str]]("arguments", default=())


@contextlib.contextmanager
def started_by(arguments: Sequence[str]) -> Iterator[None]:
    """Has the runs inside record a command line, given what follows `vit-jax` in it.

    Within another such block, the outer one's command stands.
    """
    token = _ARGUMENTS.set(_ARGUMENTS.get() or arguments)
    try:
        yield
    finally:
        _ARGUMENTS.reset(token)


def circumstances(settings: Settings, workdir: object) -> dict[str, Any]:
    """Returns what may differ between the start of a run and each time that it is resumed."""
    return {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "command": _command(settings, workdir),
        "versions": _versions(),
        "code": {"vit_jax": _own_commit(), "user": _users_commits()},
        "devices": {
            "platform": hardware.platform(),
            "kind": hardware.device_kind(),
            "count": jax.device_count(),
            "hosts": jax.process_count(),
        },
    }


def _command(settings: Settings, workdir: object) -> str:
    """Returns the command line or, for a run from Python, the one that has its recipe and keys.

    A script's own arguments are never recorded, since they may hold a secret.
    """
    arguments = _ARGUMENTS.get()
    if not arguments and not settings.recipe:
        return f"python {quoted(Path(sys.argv[0]).name)}"
    if not arguments:
        values = flatten(as_dict(settings))
        chosen = sorted(values.keys() - settings.inherited_keys - {"recipe"})
        arguments = [f"--config={settings.recipe}", f"--workdir={workdir}"]
        arguments += [f"--config.{key}={values[key]}" for key in chosen]
    return " ".join(["vit-jax", *map(quoted, arguments)])


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


@functools.cache  # The code that is running is the code that was imported.
def _own_commit() -> dict[str, Any] | None:
    """Returns this package's commit, from its checkout or from what pip noted when installing."""
    folder = Path(__file__).parent
    if _git(folder, "ls-files", "run.py"):  # An environment may lie inside another project.
        return _commit_in(folder)
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, KeyError):
        noted = importlib.metadata.distribution("vit_jax").read_text("direct_url.json") or "{}"
        return {"commit": json.loads(noted)["vcs_info"]["commit_id"], "modified": False}
    return None


def _users_commits() -> dict[str, Any]:
    """Returns the commit of the current folder, and of each Python file that the command names.

    A file counts as modified if git does not track it, as well as if any tracked file has changed.
    """
    named = (x.rpartition("=")[2].partition(":")[0] for x in _ARGUMENTS.get() or sys.argv[:1])
    files = [Path(name) for name in named if name.endswith(".py") and Path(name).is_file()]
    commits = {".": _commit_in(Path())}
    for file in files:
        if commit := _commit_in(file.parent):
            commit["modified"] |= not _git(file.parent, "ls-files", "--", file.name)
        commits[str(file)] = commit
    return commits


def _commit_in(folder: Path) -> dict[str, Any] | None:
    if not (commit := _git(folder, "rev-parse", "HEAD")):
        return None
    changes = _git(folder, "status", "--porcelain", "--untracked-files=no")
    return {"commit": commit, "modified": bool(changes)}


def _git(folder: Path, *arguments: str) -> str:
    """Returns what git prints, or nothing if it is not installed or this is not a repository."""
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(command, capture_output=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()
