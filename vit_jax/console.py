"""Standard error, shared by the log and the progress bars so that neither overwrites the other."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Sequence

from rich import progress
from rich.console import Console

from vit_jax.names import printable

STDERR = Console(stderr=True)


class ConsoleHandler(logging.Handler):
    """Prints log records as plain text, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        """Prints one record."""
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        STDERR.out(prefix + printable(record.getMessage()), highlight=False)


@contextlib.contextmanager
def logging_to_console() -> Iterator[None]:
    """Shows the package's log for a while."""
    logger, handler = logging.getLogger("vit_jax"), ConsoleHandler()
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
    """A table as plain text."""
    rows = [[" ".join(printable(cell).splitlines()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def hide_echoes_of_failed_saves() -> None:
    """Orbax's threads each print a traceback for an error that is also raised, even at exit.

    This changes the whole process, so only the command's own `main` calls it.
    """
    logging.getLogger("absl").addFilter(lambda record: "_SignalingThread" not in str(record.msg))
    # When one write fails, those beside it fail too, and nothing waits for them.
    logging.getLogger("asyncio").addFilter(lambda record: "orbax" not in str(record.msg))
    report = sys.unraisablehook
    sys.unraisablehook = lambda x: None if str(x.exc_value) == "Event loop is closed" else report(x)


@contextlib.contextmanager
def progress_bar(title: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Shows a bar if standard error is a terminal, and yields the function that advances it."""
    with progress.Progress(
        progress.TextColumn(title),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=STDERR,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=300,
        disable=not STDERR.is_terminal,
    ) as bar:
        task = bar.add_task(title, total=total, completed=done)
        yield lambda: bar.advance(task)
