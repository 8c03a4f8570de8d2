"""Keeps growing files, such as a log, in a local folder, and copies them to a bucket.

A bucket can't append to a file, so it gets the whole of each file that has changed.
"""

import contextlib
import logging
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from vit_jax.errors import UserError
from vit_jax.io import storage
from vit_jax.io.storage import Location

_LOG = logging.getLogger(__name__)

PERIOD_SECONDS = 15.0


class Mirror(NamedTuple):
    """A folder to write in, and a function that brings its files to their real place."""

    local: Path
    flush: Callable[[], None]


@contextlib.contextmanager
def mirrored(
    folder: Location, continued: Sequence[str] = (), check: Callable[[], None] = lambda: None
) -> Iterator[Mirror]:
    """Yields a `Mirror` that is flushed in the background and at the end.

    A local `folder` is its own mirror. A bucket's starts with the files that match a pattern in
    `continued`. `check` is called before each upload, and may raise an error to prevent it.
    """
    if not storage.is_bucket(folder):
        yield Mirror(folder, lambda: None)
        return
    with tempfile.TemporaryDirectory(prefix="vit_jax-") as scratch:
        for path in {path for pattern in continued for path in folder.glob(pattern)}:
            Path(scratch, path.name).write_bytes(path.read_bytes())
        uploader, has_ended = _Uploader(Path(scratch), folder, check), threading.Event()

        def keep_flushing() -> None:
            while not has_ended.wait(PERIOD_SECONDS):
                uploader.try_to_flush()

        thread = threading.Thread(target=keep_flushing, name="mirror", daemon=True)
        thread.start()
        try:
            yield Mirror(Path(scratch), uploader.flush)
        finally:
            has_ended.set()
            thread.join()
            uploader.try_to_flush()


class _Uploader:
    def __init__(self, local: Path, folder: Location, check: Callable[[], None]) -> None:
        self._local, self._folder, self._check = local, folder, check
        self._sent, self._lock = self._versions(), threading.Lock()

    def _versions(self) -> dict[Path, tuple[int, ...]]:
        """Returns each file's inode, size and time. Hidden files are unfinished, and left out."""
        stats = {path: path.stat() for path in self._local.rglob("[!.]*") if path.is_file()}
        return {path: (x.st_ino, x.st_size, x.st_mtime_ns) for path, x in stats.items()}

    def flush(self) -> None:
        with self._lock:
            if changed := sorted(self._versions().items() - self._sent.items()):
                self._check()
            for path, version in changed:
                storage.write_whole(self._folder / path.relative_to(self._local), path.read_bytes())
                self._sent[path] = version

    def try_to_flush(self) -> None:
        try:
            self.flush()
        except (OSError, UserError) as error:
            _LOG.warning("Some files in %s are out of date. %s", self._folder, error)
