"""CSV and TSV. Every cell stays text, so an id keeps its leading zeros."""

import collections
import csv
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import pyarrow.csv

from vit_jax.data.layouts.listing import has_image_ending
from vit_jax.data.layouts.tables.sheet import Sheet, reading, text_of
from vit_jax.errors import UserError
from vit_jax.names import fold

_DELIMITERS = "\t,;|"
_SAMPLE = 50

_Row = tuple[int, list[str]]  # The line that it starts on, and its cells.


def read(path: Path) -> Sheet:
    """Titles above the header and blank rows are passed over. With no header, columns count."""
    with reading(path):
        samples = {x: [*itertools.islice(_rows(path, x), _SAMPLE)] for x in _DELIMITERS}
        delimiter = max(samples, key=lambda x: _usual_width(samples[x])[1])
        if not (sample := samples[delimiter]):
            raise UserError(f"{path} is empty.")
        least = max(2, _usual_width(sample)[0] / 2)
        # pandas leaves the heading of its index blank.
        full = (x for x in sample if sum(map(bool, x[1])) >= least or x[1][:-1] == [""])
        line, cells = next(full, sample[0])
        has_header = not any(map(has_image_ending, cells))
        columns = _columns(path, delimiter, line, len(cells))
    headings = cells if has_header else [f"column {number + 1}" for number in range(len(cells))]
    counts = collections.Counter(fold(name) for name in headings if name)
    if twice := [name for name in counts if counts[name] > 1]:
        raise UserError(f"{path} has two columns called {twice[0]!r}; rename one.")

    def place(row: int) -> str:
        rows = (x for x in _rows(path, delimiter) if x[0] >= line + has_header)
        return f"line {next(itertools.islice(rows, row, None), ('?',))[0]} of {path}"

    named = {x or f"Unnamed: {i}": columns[i][has_header:] for i, x in enumerate(headings)}
    return Sheet(path, named, place)


def _columns(path: Path, delimiter: str, first_line: int, width: int) -> list[Any]:
    def on_uneven(row: Any) -> str:
        return "error" if row.text.strip(f'{delimiter}" \t') else "skip"

    names = [*map(str, range(width))]
    try:
        table = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(
                use_threads=False, skip_rows=first_line - 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, invalid_row_handler=on_uneven
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, "string")),
        )
    except pyarrow.ArrowInvalid as error:
        for line, cells in _rows(path, delimiter):
            if line > first_line and len(cells) != width:
                raise UserError(
                    f"Line {line} of {path} has {len(cells)} cell(s), and line {first_line} has "
                    f"{width}; a cell that holds {delimiter!r} needs quotes around it."
                ) from error
        raise
    columns = [*map(text_of, table.columns)]
    if any(pc.any(pc.match_substring_regex(x, "[\r\n]")).as_py() for x in columns):
        collections.deque(_rows(path, delimiter, strict=True), 0)
    filled = functools.reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
    return columns if filled.false_count == 0 else [column.filter(filled) for column in columns]


def _rows(path: Path, delimiter: str, *, strict: bool = False) -> Iterator[_Row]:
    """Those that are not blank."""
    with path.open(encoding="utf-8-sig", newline="") as stream:
        reader, line = csv.reader(stream, delimiter=delimiter, strict=strict), 1
        try:
            for cells in reader:
                if any(stripped := [cell.strip() for cell in cells]):
                    yield line, stripped
                line = reader.line_num + 1
        except csv.Error as error:  # Or a cell of over 128 KB, which Arrow reads.
            if strict:
                raise UserError(
                    f"Line {line} of {path} opens a quote and leaves it open."
                ) from error


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of cells, if it is over one, and how many rows have it."""
    widths = collections.Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)
