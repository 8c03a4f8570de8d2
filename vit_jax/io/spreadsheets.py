"""Writing CSV in which users' text stays text."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

from vit_jax.io.files import replacing
from vit_jax.names import escape_controls


def write_rows(stream: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Numbers must be given as numbers, or a negative one is marked as text."""
    csv.writer(stream).writerows(map(_as_text, row) for row in rows)


def write_table(path: Path, heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A whole file, or none."""
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as stream:
        write_rows(stream, [heading])
        write_rows(stream, rows)


def _as_text(cell: object) -> object:
    """An apostrophe keeps a spreadsheet from running a name as a formula.

    Control characters are escaped, because a table is often printed or shown with `cat`.
    """
    if not isinstance(cell, str):
        return cell
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return "'" * is_formula + escape_controls(cell)
