"""Prints the log and the progress bars on standard error, so that neither overwrites the other."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich import progress
from rich.console import Console

from vit_jax.io.heartbeat import activity
from vit_jax.names import one_line, safe_message

STDERR = Console(stderr=True)
_make_record = logging.getLogRecordFactory()


def _make_safe_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
    """Cleans this package's messages for every handler, including those of a user's program."""
    record = _make_record(*args, **kwargs)
    if (record.name or "").partition(".")[0] == "vit_jax":
        message = record.getMessage()
        if (safe := safe_message(message)) != message:
            record.msg, record.args = safe, ()
    return record


# A filter on the package's logger would not see the records of its modules' loggers.
logging.setLogRecordFactory(_make_safe_record)


class _ConsoleHandler(logging.Handler):
    """Prints log records as plain text, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        STDERR.out(prefix + record.getMessage(), highlight=False)


@contextlib.contextmanager
def logging_to_console() -> Iterator[None]:
    """Shows the package's log on standard error while the block runs."""
    logger, handler = logging.getLogger("vit_jax"), _ConsoleHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def columns(rows: Sequence[Sequence[str]]) -> str:
    """Returns a table as plain text, with aligned columns."""
    rows = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def hide_echoes_of_failed_saves() -> None:
    """Hides the tracebacks that Orbax's threads print for an error that is also raised.

    This changes the whole process, so only the command line calls it.
    """
    logging.getLogger("absl").addFilter(
        lambda record: record.levelno < logging.ERROR or "orbax" not in record.pathname
    )
    # When one write fails, those beside it fail too, and nothing waits for them.
    logging.getLogger("asyncio").addFilter(lambda record: "orbax" not in str(record.msg))
    report = sys.unraisablehook
    sys.unraisablehook = lambda x: None if str(x.exc_value) == "Event loop is closed" else report(x)


@contextlib.contextmanager
def progress_bar(title: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Shows a bar if standard error is a terminal, and yields the function that advances it."""
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=STDERR,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=300,
        disable=not STDERR.is_terminal,
    ) as bar:
        task = bar.add_task(one_line(title), total=total, completed=done)
        with activity(lambda: f"{title}: {bar.tasks[0].completed:.0f} of {total} batches."):
            yield lambda: bar.advance(task)
