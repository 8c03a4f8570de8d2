"""From columns of text to classes, sets of classes, or numbers."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vit_jax.data.layouts.folder_names import lookalike_key
from vit_jax.data.layouts.list_files import MAX_CLASSES
from vit_jax.data.layouts.tables.sheet import (
    ITEM,
    MISSING_MARKS,
    MISSING_WORDS,
    Sheet,
    Text,
    distinct,
    is_missing,
    mask,
)
from vit_jax.data.layouts.tables.targets import Targets
from vit_jax.errors import UserError
from vit_jax.names import fold

_NUMBER = r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?"
_WHOLE = re.compile(r"([-+]?\d{1,18})(?:[.,]0+)?")
_NO_NUMBER = MISSING_MARKS | MISSING_WORDS
# Among names, these may be a class or a missing value. Only pandas' `None` has a capital.
_DOUBTFUL = MISSING_WORDS - {"none"} | {"-", "--", ".", "?", "unlabeled", "unlabelled"}
_HEADING = re.compile(
    r"(label|class|target|category|tag)(e?s)?(name|id|index|idx)?s?|categories|cls|diagnosis|dx|y"
)
_BITS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}


class Cells(NamedTuple):
    """A column, and from a row to its place in a file."""

    name: str
    text: Text
    place: Callable[[int], str]

    def refuse(self, bad: np.ndarray, complaint: str) -> None:
        """Names the first row that is `bad`, if any is."""
        if bad.any():
            row = int(bad.argmax())
            value = self.text[row].as_py().replace(ITEM, " ").strip()[:80]
            raise UserError(f"The {self.name} {value!r} on {self.place(row)} {complaint}.")


def names_labels(heading: str) -> bool:
    """Returns whether a heading says that its column holds labels, as `class_name` does."""
    return bool(_HEADING.fullmatch(re.sub(r"[\W_]", "", fold(heading))))


def flags_of(column: Text) -> np.ndarray:
    """Returns 1 for a true cell, 0 for a false one, -1 for a blank, and 2 for anything else."""
    values, codes = distinct(column)
    return np.asarray(np.array([*map(_bit, values)], np.int8)[codes])


def is_binary(column: Text) -> bool:
    """Whether it holds only 0 and 1, in any spelling, or no label."""
    values = column.unique()
    return len(values) < 20 and {_bit(x) for x in values.to_pylist()} <= {0, 1, -1}


def is_numeric(column: Text) -> bool:
    """Whether most of its cells that have anything are numbers."""
    return bool(_are_numbers(column).sum() > (~is_missing(column)).sum() / 2)


def are_among(sheet: Sheet, column: str, classes: Sequence[str]) -> bool:
    """Whether a column's values are all among a model's classes."""
    values = sheet.class_names.get(column) or sheet.columns[column].unique().to_pylist()
    return {*map(fold, values)} <= {"", "-1", *map(fold, classes)}


def targets_of(
    columns: Sequence[Cells],
    problem: str | None,
    names: Sequence[str] | None,
    model_classes: Sequence[str] | None,
) -> Targets:
    """`names` are what the numbers in a single column stand for."""
    if problem == "regression":
        measured = np.stack([*map(_numbers, columns)], axis=1)
        known = _whole_rows(columns, np.isnan(measured), "is blank, unlike the row's other targets")
        return Targets(problem, tuple(x.name for x in columns), measured, known, True)
    cells = columns[0]
    is_flag = problem == "multi_label" and not names and is_binary(cells.text)
    if len(columns) > 1 or (is_flag and len(model_classes or ()) < 2):
        return _from_flags(columns, problem)
    values, codes = distinct(cells.text)
    values = ["" if fold(value) in MISSING_MARKS else value for value in values]
    if problem != "single_label":
        _refuse_doubtful(cells, values, codes, [*(names or ()), *(model_classes or ())], problem)
    if any(value.startswith(ITEM) for value in values):
        problem = problem or "multi_label"
    if problem == "multi_label":
        return _from_tags(cells, values, codes, names, model_classes)
    lists = [_split(value, ITEM) if value.startswith(ITEM) else [value] for value in values]
    cells.refuse(np.array([len(x) != 1 for x in lists])[codes], "is not one class")
    values = [x[0] for x in lists]
    if problem is None and not names:
        _require_classes(cells, values, codes)
    classes, numbers = _classes(cells, values, names, lambda x: codes == values.index(x))
    labels = np.array([numbers.get(value, -1) for value in values], np.int32)[codes]
    return Targets("single_label", classes, labels, labels >= 0, bool(names))


def _refuse_doubtful(
    cells: Cells, values: list[str], codes: np.ndarray, classes: Sequence[str], problem: str | None
) -> None:
    """Refuses a cell such as NA unless it is a known class. Among numbers it is plainly a blank."""
    blanks = [fold(x) in _NO_NUMBER for x in values]
    are_numbers = not all(blanks) and all(
        is_blank or re.fullmatch(_NUMBER, x) for x, is_blank in zip(values, blanks, strict=True)
    )
    known = {*classes}
    doubtful = [(fold(x) in _DOUBTFUL or x in ("None", "NaT")) and x not in known for x in values]
    advice = "write [] for no tags, or rename the tag" if problem else "set problem=single_label"
    cells.refuse(
        np.array(doubtful)[codes] & (not are_numbers),
        f"may be a missing value or a class. Leave it blank if it is missing; if not, {advice}",
    )


def _from_flags(columns: Sequence[Cells], problem: str | None) -> Targets:
    seen: dict[str, str] = {}
    for name in (cells.name for cells in columns):
        if (twin := seen.setdefault(lookalike_key(name), name)) != name:
            raise UserError(
                f"The columns {twin!r} and {name!r} may be one class or two; merge or rename them."
            )
    flags = np.empty((len(columns[0].text), len(columns)), np.int8)
    for number, cells in enumerate(columns):
        flags[:, number] = flags_of(cells.text)
        cells.refuse(flags[:, number] > 1, "is not 0 or 1; for numbers, set problem=regression")
    if not (flags == 0).any():  # They are 1 and -1, as in CelebA.
        flags[
            np.stack(
                [mask(pc.match_substring_regex(x.text, r"^-1([.,]0+)?$")) for x in columns], axis=1
            )
        ] = 0
    known = _whole_rows(columns, flags < 0, "is not 0 or 1, unlike the row's other labels")
    classes = tuple(cells.name for cells in columns)
    if len(classes) > 1 and "Unlabeled" in classes:  # Roboflow marks such images with a column.
        place = classes.index("Unlabeled")
        known &= flags[:, place] != 1
        flags, classes = np.delete(flags, place, 1), classes[:place] + classes[place + 1 :]
    if problem != "single_label":
        return Targets("multi_label", classes, np.packbits(flags > 0, axis=1), known, True)
    if (bad := known & (flags.sum(axis=1) != 1)).any():
        raise UserError(
            f"With problem=single_label each row needs one 1, and {columns[0].place(bad.argmax())} "
            f"has {flags[bad.argmax()].sum()}."
        )
    return Targets(problem, classes, flags.argmax(axis=1).astype(np.int32), known, True)


def _from_tags(
    cells: Cells,
    values: list[str],
    codes: np.ndarray,
    names: Sequence[str] | None,
    model_classes: Sequence[str] | None,
) -> Targets:
    separator = next((x for x in (ITEM, *"|;,") if any(x in value for value in values)), None)
    if separator is None and {*values} <= {"", *(model_classes or ())}:
        separator = ITEM  # They are whole names, with any spaces.
    lists = [_split(value, separator) for value in values]
    tags = sorted({tag for x in lists for tag in x})
    if {*map(_whole, tags)} <= {0, 1}:
        widths = {len(x) for x in lists if x}
        if len(widths) == 1 and (width := widths.pop()) > 1:  # A flag for each class, in order.
            flags = [pa.array([x[i] if x else "" for x in lists]).take(codes) for i in range(width)]
            titles = names if names and len(names) == width else map(str, range(width))
            columns = [Cells(*x, cells.place) for x in zip(titles, flags, strict=True)]
            return _from_flags(columns, "multi_label")
        repeats = np.array([len({*x}) < len(x) for x in lists])[codes]
        cells.refuse(repeats, "is flags, and not as many as other rows have")
    classes, numbers = _classes(
        cells, tags, names, lambda tag: np.array([tag in x for x in lists])[codes]
    )
    packed = np.zeros((len(values), -(-len(classes) // 8)), np.uint8)
    for row, tags in zip(packed, lists, strict=True):
        for number in (numbers[tag] for tag in tags if tag in numbers):
            row[number // 8] |= 128 >> number % 8
    is_empty_list = np.array([value in (ITEM, "[]") for value in values])
    known = (packed.any(axis=1) | is_empty_list)[codes]
    return Targets("multi_label", classes, packed[codes], known, bool(names))


def _split(value: str, separator: str | None) -> list[str]:
    if value[:1] + value[-1:] == "[]":  # As pandas writes a list.
        return [x for part in value[1:-1].split(separator) if (x := part.strip(" '\""))]
    return [x for part in value.split(separator) if (x := part.strip())]


def _classes(
    cells: Cells,
    values: Iterable[str],
    names: Sequence[str] | None,
    rows_with: Callable[[str], np.ndarray],
) -> tuple[tuple[str, ...], dict[str, int]]:
    """The classes in order, and the number of each value that is a label."""
    values = sorted(x for x in values if fold(x) not in MISSING_MARKS)
    if names or {*map(_whole, values)} != {-1, 1}:
        values = [x for x in values if _whole(x) != -1]
    wholes = {x: number for x in values if (number := _whole(x)) is not None}
    if wholes and all(x in wholes or fold(x) in _NO_NUMBER for x in values):
        if names:
            return _named(cells, wholes, names, rows_with)
        spelt = {number: re.split("[.,]", x)[0] for x, number in wholes.items()}
        meant = {x: spelt[number] for x, number in wholes.items()}
        classes = tuple(spelt[number] for number in sorted(spelt))
    else:
        meant = {x: unicodedata.normalize("NFC", x) for x in values}
        classes, seen = tuple(sorted({*meant.values()})), dict[str, str]()
        for value, name in meant.items():
            if (twin := seen.setdefault(lookalike_key(name.replace(ITEM, " ")), name)) != name:
                complaint = f"and {twin!r} may be one class or two; merge or rename them"
                cells.refuse(rows_with(value), complaint)
    if len(classes) > MAX_CLASSES:
        raise UserError(f"The column {cells.name} has over the limit of {MAX_CLASSES:,} classes.")
    places = {name: number for number, name in enumerate(classes)}
    return classes, {value: places[name] for value, name in meant.items()}


def _named(
    cells: Cells,
    numbers: dict[str, int],
    names: Sequence[str],
    rows_with: Callable[[str], np.ndarray],
) -> tuple[tuple[str, ...], dict[str, int]]:
    first = 0 if names[0] else 1
    listed = names[first:]
    for value, number in numbers.items():
        if not first <= number < len(names):
            complaint = f"has no name: the {len(listed)} classes are numbered from {first}"
            cells.refuse(rows_with(value), complaint)
    seen: dict[str, int] = {}  # ImageNet has two classes called crane.
    classes = [x if seen.setdefault(x, i) == i else f"{x} ({i})" for i, x in enumerate(listed)]
    return tuple(classes), {value: number - first for value, number in numbers.items()}


def _require_classes(cells: Cells, values: list[str], codes: np.ndarray) -> None:
    """Measurements, tags and captions would each become a class."""

    def refuse(bad: Iterable[bool], what: str, problem: str) -> None:
        advice = f"set problem={problem}, or problem=single_label if it is a class"
        cells.refuse(np.array([*bad], bool)[codes], f"looks like {what}; {advice}")

    if numeric := is_numeric(cells.text):
        fractions = (bool(re.fullmatch(_NUMBER, x)) and _whole(x) is None for x in values)
        refuse(fractions, "a measurement", "regression")
    alone = set(values)
    refuse(("|" in x or ";" in x or x[:1] + x[-1:] == "[]" for x in values), "tags", "multi_label")
    for separator in (",", None):
        lists = [_split(value, separator) for value in values]
        are_few = len({tag for x in lists for tag in x}) < len(alone - {""})
        are_few |= fold(cells.name) == "tags"
        known = ([tag in alone or "".join(x).isdecimal() for tag in x] for x in lists)
        refuse((len(x) > 1 and (are_few or sum(x) > 1) for x in known), "tags", "multi_label")
    if len(values) > max(20, len(codes) / 2):
        what = f"no class, as {len(codes)} rows have {len(values)} values"
        refuse(map(bool, values), what, "regression" if numeric else "multi_label")


def _numbers(cells: Cells) -> np.ndarray:
    """NaN where a cell is blank."""
    text, blank = cells.text, is_missing(cells.text)
    cells.refuse(~(blank | _are_numbers(text)), "is not a number")
    commas = mask(pc.match_substring(text, ","))
    if commas.any():
        thousands = mask(pc.match_substring_regex(text, r"^[-+]?[1-9]\d{0,2},\d{3}$"))
        if (commas == thousands).all() or mask(pc.match_substring(text, ".")).any():
            cells.refuse(commas, "may have a decimal comma or one for thousands; write 1234.5")
        text = pc.replace_substring(text, ",", ".")
    values = pc.if_else(blank, "nan", pc.utf8_ltrim(text, "+")).cast(pa.float64()).to_numpy()
    cells.refuse(np.abs(values) > np.finfo(np.float32).max, "is too large")
    return np.asarray(values, np.float32) + 0  # Without -0.


def _whole_rows(columns: Sequence[Cells], blank: np.ndarray, complaint: str) -> np.ndarray:
    """The rows that have labels. It is an error to have only some."""
    known = np.asarray(~blank.all(axis=1))
    for cells, gaps in zip(columns, blank.T, strict=True):
        cells.refuse(gaps & known, complaint)
    return known


def _are_numbers(text: Text) -> np.ndarray:
    return mask(pc.match_substring_regex(text, f"^{_NUMBER}$"))


def _whole(value: str) -> int | None:
    return int(match[1]) if (match := _WHOLE.fullmatch(value)) else None


def _bit(value: str) -> int:
    """-1 for no label, and 2 for what is neither that nor a flag."""
    if fold(value) in _NO_NUMBER or _whole(value) == -1:
        return -1
    return _BITS.get(fold(value) if _whole(value) is None else str(_whole(value)), 2)
