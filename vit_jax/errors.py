"""Errors that a user can put right, and helpers for wording their messages."""

import difflib
from collections.abc import Iterable, Sequence
from pathlib import Path

from vit_jax.names import one_line, safe_message

NOT_IMPORTED = "One of your own is known once its file is imported, with --import=FILE_OR_MODULE."


class UserError(ValueError):
    """Input that the user can correct. The command line prints the message with no traceback."""

    def __str__(self) -> str:
        """Returns the message, safe to show whatever names and addresses were put into it."""
        return safe_message(super().__str__())


class DamagedFileError(UserError):
    """A file of weights can't be parsed."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(
            f"{path.name} is cut off, damaged or not a checkpoint ({cause}); get it again."
        )


class DivergedError(UserError):
    """A run's loss is no longer finite."""


class NotFiniteOutputError(UserError):
    """A model's outputs hold NaN or infinity."""

    def __init__(self) -> None:
        super().__init__("The model's outputs are not finite, so it has no result.")


class MissingExtraError(UserError):
    """An optional dependency is needed, and not installed."""

    def __init__(self, task: str, extra: str) -> None:
        super().__init__(f"{task} needs the {extra} extra: pip install 'vit_jax[{extra}]'.")


class StoppedError(Exception):
    """A run has saved and stopped, because it was sent SIGTERM."""


def suggestion(name: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean ...?" if one of `choices` is close to `name`, and "" otherwise."""
    by_folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[close[0]]}?" if close else ""


def abridged(items: Sequence[str], limit: int = 6) -> str:
    """Joins the first `limit` items with commas, and says how many more there are."""
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(map(one_line, items[:limit])) + rest
