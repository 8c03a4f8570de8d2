"""Reads CSV, TSV, JSON Lines and plain lists. Cells stay text, so an id keeps its leading zeros."""

import collections
import csv
import functools
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import pyarrow.csv

from vit_jax.data.layouts import listing
from vit_jax.data.layouts.folder_names import is_packaging
from vit_jax.data.layouts.tables.groups import names_group
from vit_jax.data.layouts.tables.table import FOLDER, LIST_ITEM, Table, Text, reading, to_text
from vit_jax.errors import UserError
from vit_jax.names import fold, printable

_DELIMITERS = "\t,;|"
_SAMPLED_ROWS = 50

_ENDINGS = "|".join(map(re.escape, sorted(listing.SUFFIXES)))
_IMAGE_AND_LABEL = re.compile(rf'"?(.*?(?:{_ENDINGS}))"?(?:[\s,;]+(.*))?', re.IGNORECASE)
_LABEL_AND_BOX = re.compile(r"([^\d\t][^\t]*)(?:\t\d+){4}")  # As in Tiny ImageNet.
_NUMBER_AND_NAME = re.compile(r"(\d{1,9})[\s:,]+(.+)")

_Row = tuple[int, list[str]]  # The line that a row starts on, and its cells.


def read_csv(path: Path) -> Table:
    """Reads a CSV or TSV file, without its blank rows and any titles above its header."""
    with reading(path):
        delimiter, (first_line, cells) = _find_delimiter_and_first_row(path)
        columns = _read_columns(path, delimiter, first_line, len(cells))
    has_header = not any(map(listing.has_image_ending, cells))
    if has_header:
        headings = [cell or f"Unnamed: {number}" for number, cell in enumerate(cells)]
        columns, first_line = [column[1:] for column in columns], first_line + 1
    else:
        headings = [f"column {number + 1}" for number in range(len(cells))]
    for heading, count in collections.Counter(map(fold, headings)).items():
        if count > 1:
            raise UserError(f"{path} has two columns called {heading!r}; rename one.")

    def locate(row: int) -> str:
        lines = (line for line, _ in _csv_rows(path, delimiter) if line >= first_line)
        return f"line {next(itertools.islice(lines, row, None), '?')} of {path}"

    return Table(path, dict(zip(headings, columns, strict=True)), locate)


def _find_delimiter_and_first_row(path: Path) -> tuple[str, _Row]:
    """Returns the delimiter that gives the most rows one width, and the first row after titles."""
    samples = {x: list(itertools.islice(_csv_rows(path, x), _SAMPLED_ROWS)) for x in _DELIMITERS}
    widths = {
        delimiter: collections.Counter(len(cells) for _, cells in rows if len(cells) > 1)
        for delimiter, rows in samples.items()
    }
    delimiter = max(_DELIMITERS, key=lambda x: max(widths[x].values(), default=0))
    if not samples[delimiter]:
        raise UserError(f"{path} is empty.")
    width = max(widths[delimiter], key=widths[delimiter].__getitem__, default=1)
    for line, cells in samples[delimiter]:
        is_title = sum(map(bool, cells)) < max(2, width / 2)
        if not is_title or cells[:-1] == [""]:  # pandas leaves the heading of its index blank.
            return delimiter, (line, cells)
    return delimiter, samples[delimiter][0]


def _read_columns(path: Path, delimiter: str, first_line: int, width: int) -> list[Text]:
    """Reads the columns with Arrow, which is fast. Python's reader finds the line of an error."""

    def skip_if_blank(row: Any) -> str:
        return "error" if row.text.strip(f'{delimiter}" \t') else "skip"

    names = [str(number) for number in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(
                use_threads=False, skip_rows=first_line - 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, invalid_row_handler=skip_if_blank
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, "string")),
        )
    except pyarrow.ArrowInvalid as error:
        for line, cells in _csv_rows(path, delimiter):
            if line > first_line and len(cells) != width:
                raise UserError(
                    f"Line {line} of {path} has {len(cells)} cell(s), and line {first_line} has "
                    f"{width}; a cell that holds {delimiter!r} needs quotes around it."
                ) from error
        raise
    columns = [to_text(column) for column in table.columns]
    if any(pc.any(pc.match_substring_regex(column, "[\r\n]")).as_py() for column in columns):
        for _ in _csv_rows(path, delimiter, strict=True):
            pass  # Arrow lets an open quote swallow the rest of the file, and this refuses it.
    filled = functools.reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
    return columns if filled.false_count == 0 else [column.filter(filled) for column in columns]


def _csv_rows(path: Path, delimiter: str, *, strict: bool = False) -> Iterator[_Row]:
    """Yields the rows that are not blank."""
    with path.open(encoding="utf-8-sig", newline="") as stream:
        reader, line = csv.reader(stream, delimiter=delimiter, strict=strict), 1
        try:
            for cells in reader:
                if any(stripped := [cell.strip() for cell in cells]):
                    yield line, stripped
                line = reader.line_num + 1
        except csv.Error as error:  # The cause may also be a cell of over 128 KB.
            if strict:
                message = f"Line {line} of {path} opens a quote and leaves it open."
                raise UserError(message) from error


def read_json_lines(path: Path) -> Table:
    """Reads a file with a JSON object on each line, such as Hugging Face's `metadata.jsonl`."""
    rows, numbers = [], []
    for number, line in _numbered_lines(path):
        try:
            rows.append(dict(json_cells("value", json.loads(line))))
        except (ValueError, RecursionError) as error:
            raise UserError(f"Line {number} of {path} is not JSON: {error}.") from error
        numbers.append(number)
    headings = dict.fromkeys(heading for row in rows for heading in row)
    columns = {heading: to_text([row.get(heading, "") for row in rows]) for heading in headings}
    return _table_of_lines(path, columns, np.array(numbers))


def json_cells(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yields a heading and a cell for each field of an object. Any other value is called `name`.

    Of a nested object, only the fields that name a group are kept, as in `meta.patient_id`.
    """
    for key, cell in value.items() if isinstance(value, dict) else [(name, value)]:
        if isinstance(cell, list):
            yield key, printable(LIST_ITEM + LIST_ITEM.join(map(str, cell)))
        elif isinstance(cell, dict):
            nested = json_cells(key, {f"{key}.{field}": inner for field, inner in cell.items()})
            yield from ((heading, text) for heading, text in nested if names_group(heading))
        elif cell is not None:
            yield key, printable(str(cell))


def read_list(path: Path) -> Table:
    """Reads a list such as `train.txt` into the columns `image` and `label`.

    If no line has a label, as in Food-101, a column of the images' folders takes its place.
    """
    images, labels, numbers = [], [], []
    for number, line in _numbered_lines(path):
        image, label = _split_line(line)
        with_box = _LABEL_AND_BOX.fullmatch(label)
        images.append(image)
        labels.append(with_box[1] if with_box else label)
        numbers.append(number)
    columns = {"image": to_text(images)}
    if any(labels):
        columns["label"] = to_text(labels)
    else:
        folders = [re.split(r"[/\\]", f"/{image}")[-2] for image in images]
        names = set(folders)
        if len(names) > 1 and all(names) and not all(map(is_packaging, names)):
            columns[FOLDER] = to_text(folders)
    return _table_of_lines(path, columns, np.array(numbers))


def _split_line(line: str) -> tuple[str, str]:
    """Divides a line after the image's ending or, if it has none, before its last word."""
    if match := _IMAGE_AND_LABEL.fullmatch(line):
        return match[1], (match[2] or "").strip('"')
    *start, last = line.rsplit(maxsplit=1)
    if not start or "/" in last or (line[0] == line[-1] == '"' and line.count('"') == 2):
        return line.strip('"'), ""
    return start[0].strip('"'), last.strip('"')


def read_class_names(*folders: Path) -> list[str] | None:
    """Reads the folders' first `classes.txt`. If its numbers start from 1, class 0 is ""."""
    files = (x for folder in folders for x in sorted(map(Path, listing.visible_entries(folder))))
    path = next((file for file in files if file.name.lower() == "classes.txt"), None)
    if path is None:
        return None
    lines = [line for _, line in _numbered_lines(path)]
    if not lines:
        raise UserError(f"{path} names no classes.")
    matches = filter(None, map(_NUMBER_AND_NAME.fullmatch, lines))
    numbered = {int(match[1]): match[2] for match in matches}
    if sorted(numbered) in (list(range(len(lines))), list(range(1, len(lines) + 1))):
        return [numbered.get(number, "") for number in range(max(numbered) + 1)]
    return lines


def _numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields each line that is not blank, after its number."""
    with reading(path), path.open(encoding="utf-8-sig") as stream:
        yield from ((number, line) for number, line in enumerate(map(str.strip, stream), 1) if line)


def _table_of_lines(path: Path, columns: dict[str, Text], line_numbers: np.ndarray) -> Table:
    return Table(path, columns, lambda row: f"line {line_numbers[row]} of {path}")
