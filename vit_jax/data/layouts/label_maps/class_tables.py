"""Reads the files that name the classes of label maps, and give each a value or a colour."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vit_jax.data.dense.class_names import require_distinct
from vit_jax.data.layouts import find_files
from vit_jax.errors import UserError

Colour = tuple[int, ...]

ADE20K = "objectinfo150.txt"
LISTS = ("classes.txt", ADE20K)
# As Roboflow, CVAT, CamVid's copies and labelme name them.
OF_TOOLS = (
    *("_classes.csv", "labelmap.txt", "class_dict.csv", "class_dict_seg.csv"),
    *("label_colors.txt", "class_names.txt"),
)

_NAME_COLUMNS = ("name", "class", "classname", "classnames", "label", "labelname", "category")
_VALUE_COLUMNS = ("pixelvalue", "value", "id", "index", "classid", "labelid")


class ClassTable(NamedTuple):
    """A table's columns. A plain list has only `names`; otherwise each row has a value."""

    path: Path
    names: tuple[str, ...]
    values: tuple[int, ...] = ()
    colours: tuple[Colour, ...] = ()


class _Row(NamedTuple):
    name: str
    value: int | None = None
    colour: Colour | None = None


def read_table(path: Path) -> ClassTable:
    """Reads a CSV with a header, lines of `name:R,G,B::` or `R G B name`, or a list of names."""
    if path.name.lower() == ADE20K:
        _, *lines = find_files.read_class_names(path)
        return ClassTable(path, tuple(line.split("\t")[-1] for line in lines))
    read_rows = _read_csv if path.suffix.lower() in (".csv", ".tsv") else _read_colour_lines
    try:
        rows = list(read_rows(path))
    except csv.Error as error:
        raise UserError(f"Can't read the table {path}: {error}.") from error
    if not rows:
        names = find_files.read_class_names(path)
        return ClassTable(path, tuple(x for x in names if x != "__ignore__"))  # labelme adds it.
    rows = [x._replace(value=n) if x.value is None else x for n, x in enumerate(rows)]
    names, values, colours = zip(*sorted(rows, key=lambda row: row.value or 0), strict=True)
    colours = tuple(filter(None, colours))
    for kind, column in {"value": values, "colour": colours}.items():
        if len(set(column)) < len(column):
            twice = next(x for x in column if column.count(x) > 1)
            raise UserError(f"{path} gives two classes the {kind} {twice!r}.")
    require_distinct(dict(zip(values, names, strict=True)), path)
    return ClassTable(path, names, values, colours)


def _read_csv(path: Path) -> Iterator[_Row]:
    text = find_files.read_text(path)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    lines = [(reader.line_num, [x.strip() for x in row]) for row in reader if "".join(row).strip()]
    titles = lines[0][1] if lines else []
    header = {re.sub(r"[\W_]", "", title.lower()): n for n, title in enumerate(titles)}
    name, value = (find_files.first_of(header, x) for x in (_NAME_COLUMNS, _VALUE_COLUMNS))
    channels = [find_files.first_of(header, (x, x[0])) for x in ("red", "green", "blue")]
    colour = [] if None in channels else [x or 0 for x in channels]
    if name is None or (value is None and not colour) or len(lines) < 2:
        raise UserError(
            f"{path} must start with the header `name,r,g,b` or `Pixel Value,Class`, and then have "
            "a row for each class."
        )
    for number, cells in lines[1:]:
        cells += [""] * (len(titles) - len(cells))
        if not cells[name]:
            raise UserError(f"Line {number} of {path} has no class name.")
        yield _Row(
            cells[name],
            None if value is None else _parse_int(cells[value], 65535, number, path),
            tuple(_parse_int(cells[n], 255, number, path) for n in colour) or None,
        )


def _read_colour_lines(path: Path) -> Iterator[_Row]:
    """Yields CVAT's `name:R,G,B::` or CamVid's `R G B name`, and nothing for a plain list."""
    lines = {n: x for n, x in find_files.read_lines(path).items() if not x.startswith("#")}
    is_cvats = any(line.count(":") == 3 for line in lines.values())
    if is_cvats and all(re.fullmatch(r"[^:,]+::.*", line) for line in lines.values()):
        yield from (_Row(line.partition(":")[0].strip()) for line in lines.values())
        return
    for form in (
        r"(?P<name>[^:]+):\s*(?P<r>\d+)\s*,\s*(?P<g>\d+)\s*,\s*(?P<b>\d+)\s*(:.*)?",
        r"(?P<r>\d+)\s+(?P<g>\d+)\s+(?P<b>\d+)\s+(?P<name>.+)",
    ):
        found = {number: re.fullmatch(form, line) for number, line in lines.items()}
        if not (is_cvats or any(found.values())):
            continue
        for number, match in found.items():
            if not match:
                wanted = "name:R,G,B::" if is_cvats else "a name and a colour, as the others are"
                raise UserError(f"Line {number} of {path} is not {wanted}.")
            colour = tuple(_parse_int(match[x], 255, number, path) for x in "rgb")
            yield _Row(match["name"].strip(), colour=colour)
        return


def _parse_int(text: str, most: int, line: int, path: Path) -> int:
    if not re.fullmatch(r"\d{1,9}(\.0*)?", text) or float(text) > most:
        raise UserError(f"Line {line} of {path} has {text!r} for a number from 0 to {most}.")
    return int(float(text))
