"""Keeps the log from falling silent, so that a slow step or a long compilation shows as alive."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

_LOG = logging.getLogger(__name__)

LONGEST_SILENCE = 25.0  # In seconds.

_activities: list[Callable[[], str]] = []  # Each describes some work in progress, the inner last.


@contextlib.contextmanager
def activity(describe: Callable[[], str]) -> Iterator[None]:
    """Makes `describe` the source of any line that breaks a silence, while the block runs."""
    _activities.append(describe)
    try:
        yield
    finally:
        _activities.remove(describe)


class _SilenceWatch(logging.Handler):
    """Notes when the package last logged a line."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.last_line = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        self.last_line = time.monotonic()


@contextlib.contextmanager
def breaking_silences() -> Iterator[None]:
    """Logs what is in progress whenever nothing has been logged for `LONGEST_SILENCE`."""
    logger, watch, has_ended = logging.getLogger("vit_jax"), _SilenceWatch(), threading.Event()

    def watch_log() -> None:
        while not has_ended.wait(watch.last_line + LONGEST_SILENCE - time.monotonic()):
            if time.monotonic() >= watch.last_line + LONGEST_SILENCE:
                watch.last_line = time.monotonic()
                _LOG.info("%s", next((x() for x in _activities[-1:]), "Still working."))

    thread = threading.Thread(target=watch_log, name="heartbeat", daemon=True)
    logger.addHandler(watch)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
        logger.removeHandler(watch)
