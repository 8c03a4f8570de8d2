"""A place for files that grow, such as a log. A bucket can't append, so it gets copies of them."""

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
    """Whatever is in the folder `local` has reached its real place once `flush` returns."""

    local: Path
    flush: Callable[[], None]


@contextlib.contextmanager
def mirrored(
    folder: Location, continued: Sequence[str] = (), check: Callable[[], None] = lambda: None
) -> Iterator[Mirror]:
    """A local folder is its own mirror. A bucket's is flushed in the background, and at the end.

    It starts with the files that match a pattern in `continued`. `check` may forbid an upload.
    """
    if not storage.is_bucket(folder):
        yield Mirror(folder, lambda: None)
        return
    with tempfile.TemporaryDirectory(prefix="vit_jax-") as scratch:
        for path in {path for pattern in continued for path in folder.glob(pattern)}:
            Path(scratch, path.name).write_bytes(path.read_bytes())
        uploads, has_ended = _Uploads(Path(scratch), folder, check), threading.Event()

        def keep_flushing() -> None:
            while not has_ended.wait(PERIOD_SECONDS):
                uploads.try_to_flush()

        thread = threading.Thread(target=keep_flushing, name="mirror", daemon=True)
        thread.start()
        try:
            yield Mirror(Path(scratch), uploads.flush)
        finally:
            has_ended.set()
            thread.join()
            uploads.try_to_flush()


class _Uploads:
    def __init__(self, local: Path, folder: Location, check: Callable[[], None]) -> None:
        self._local, self._folder, self._check = local, folder, check
        self._sent, self._lock = self._versions(), threading.Lock()

    def _versions(self) -> dict[Path, tuple[int, ...]]:
        """A hidden file is one that is about to be renamed."""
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
