"""Writes CSV tables in which a spreadsheet will not take a name for a formula."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

from vit_jax.io.files import replacing
from vit_jax.names import escape_controls


def write_rows(stream: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Writes rows as CSV. Pass numbers as numbers, or a negative one is marked as text."""
    csv.writer(stream).writerows(map(_as_text, row) for row in rows)


def write_table(path: Path, heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Writes a CSV file, whole or not at all."""
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as stream:
        write_rows(stream, [heading])
        write_rows(stream, rows)


def _as_text(cell: object) -> object:
    """Escapes control characters, and puts an apostrophe before what looks like a formula."""
    if not isinstance(cell, str):
        return cell
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return escape_controls(f"'{cell}" if is_formula else cell)
