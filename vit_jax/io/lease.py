"""A lock on a folder that needs no `flock`, so that it works in buckets and between machines.

It is our own because lock libraries such as filelock need a local path, with `flock` or an
exclusive create. This needs only to write, list and delete files, as a `gs://` address can.

A process writes a file of its own and only then looks for others', so of two that start together
at least one sees the other. It keeps rewriting its file. The next process marks a file that has
stopped changing as broken, which also tells an owner that was only paused that it has lost.
"""

import contextlib
import itertools
import json
import logging
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Self

from vit_jax.errors import UserError
from vit_jax.io import storage
from vit_jax.io.storage import Location

_LOG = logging.getLogger(__name__)

RENEWAL_SECONDS = 5.0
EXPIRY_SECONDS = 60.0

_PREFIX, _BROKEN = ".lock-", ".broken"


class Lease:
    """A context manager that holds a folder, or raises `refusal` if a living process has it.

    `flocked` identifies a file whose `flock` this process holds for as long as the lease.
    """

    def __init__(self, folder: Location, refusal: str, flocked: os.stat_result | None) -> None:
        self._folder, self._refusal = folder, refusal
        self._flock = flocked and f"{_boot_id()} {flocked.st_dev} {flocked.st_ino}"
        self._path = folder / f"{_PREFIX}{uuid.uuid4().hex}"
        self._count, self._is_broken = itertools.count(), False
        self._has_ended = threading.Event()
        self._renewing = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)

    def __enter__(self) -> Self:
        self._renew()
        self._renewing.start()
        try:
            found: list[Location] = list(self._folder.glob(f"{_PREFIX}*"))
            for other in (path for path in found if path != self._path):
                if not other.suffix and other.with_suffix(_BROKEN) not in found:
                    with contextlib.suppress(FileNotFoundError):  # Its owner has left.
                        self._wait_and_break(other)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._renewing.join()
        with contextlib.suppress(OSError):  # Then it expires.
            self._path.unlink()

    def require(self, *, ask: bool = True) -> None:
        """Raises if another process has taken over. Without `ask`, it trusts the last renewal."""
        self._is_broken = self._is_broken or (ask and self._path.with_suffix(_BROKEN).exists())
        if self._is_broken:
            raise UserError(
                f"Another process took over {self._folder} while this one was paused or cut off, "
                "so this one has stopped."
            )

    def _renew(self) -> None:
        owner = {"machine": _pid_namespace(), "pid": os.getpid(), "flock": self._flock}
        storage.write_whole(self._path, json.dumps(owner | {"renewal": next(self._count)}).encode())

    def _keep_renewing(self) -> None:
        while not (self._has_ended.wait(RENEWAL_SECONDS) or self._is_broken):
            with contextlib.suppress(OSError, UserError):
                self.require()
                self._renew()

    def _wait_and_break(self, other: Location) -> None:
        """Removes another lease once it has expired, or raises if its owner renews it."""
        seen = other.read_bytes()
        if not _has_died_here(seen, self._flock):
            # Both times are the storage's, so the machines' clocks need not agree.
            left = EXPIRY_SECONDS - max(
                storage.modification_time(self._path) - storage.modification_time(other), 0
            )
            if left > 0:
                _LOG.warning(
                    "%s is locked; waiting up to %.0f s for that to expire.", other.parent, left
                )
            deadline = time.monotonic() + left
            while time.monotonic() < deadline:
                time.sleep(RENEWAL_SECONDS / 5)
                if other.read_bytes() != seen:
                    raise UserError(self._refusal)
            storage.write_whole(other.with_suffix(_BROKEN), b"")
        other.unlink()


def _boot_id() -> str:
    """Returns an ID that all of a machine's containers share, as they do a file's `flock`."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def _pid_namespace() -> str:
    """Returns an ID that is the same wherever process IDs mean the same."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()} {_boot_id()} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def _has_died_here(lease: bytes, own_flock: str | None) -> bool:
    """Returns whether a lease's owner ran on this machine and has ended."""
    try:
        owner = json.loads(lease)
        if own_flock and owner["flock"] == own_flock:  # Its `flock` has passed to this process.
            return True
        if owner["machine"] == _pid_namespace():
            os.kill(owner["pid"], 0)  # Signal 0 only asks whether the process exists.
    except ProcessLookupError:
        return True
    except (PermissionError, ValueError, LookupError, TypeError):  # Another user's, or damaged.
        pass
    return False
