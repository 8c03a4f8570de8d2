"""Parses columns of text into classes, sets of classes, or regression targets."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vit_jax.data.layouts.folder_names import find_lookalikes
from vit_jax.data.layouts.list_files import MAX_CLASSES
from vit_jax.data.layouts.tables.table import (
    LIST_ITEM,
    MISSING_MARKS,
    MISSING_WORDS,
    Column,
    Text,
    factorize,
    is_missing,
    iter_cells,
    to_mask,
    to_text,
)
from vit_jax.data.layouts.tables.targets import Targets
from vit_jax.errors import UserError
from vit_jax.names import fold

_NUMBER = r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?"
_FRACTION = re.compile(r"[-+]?(\d*[.,]\d+([eE][-+]?\d+)?|\d+[eE][-+]\d+)")
_INTEGER = re.compile(r"([-+]?\d{1,18})(?:[.,]0+)?")
_MISSING = MISSING_MARKS | MISSING_WORDS
# Among names, these may be a class or a missing value. Only pandas' `None` has a capital.
_DOUBTFUL = MISSING_WORDS - {"none"} | {"-", "--", ".", "?", "unlabeled", "unlabelled"}
_LABEL_HEADING = re.compile(
    r"(label|class|target|category|tag)(e?s)?(name|id|index|idx)?s?|categories|cls|diagnosis|dx|y"
)
_FLAGS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}


def parse_targets(
    columns: Sequence[Column],
    problem: str | None,
    class_names: Sequence[str] | None,
    model_classes: Sequence[str],
) -> Targets:
    """Returns the label of every row.

    Args:
      columns: the columns of labels.
      problem: the config key. If it is unset, the cells decide, and doubtful ones are refused.
      class_names: the classes that the numbers in a single column stand for, if the data says.
      model_classes: the classes of the model that is to be scored, if there is one.
    """
    if problem == "regression":
        numbers = np.stack([_parse_numbers(column) for column in columns], axis=1)
        complaint = "is blank, unlike the row's other targets"
        known = _labelled_rows(columns, np.isnan(numbers), complaint)
        return Targets(problem, tuple(column.name for column in columns), numbers, known, True)
    name, text, locate = columns[0]
    is_one_flag = problem == "multi_label" and not class_names and is_binary(text)
    if len(columns) > 1 or (is_one_flag and len(model_classes) < 2):
        return _from_flags(columns, problem)

    # Each distinct value is parsed once. An error names the first row that has it.
    values, codes = factorize(text)
    distinct = Column(name, to_text(values), lambda code: locate(int(np.argmax(codes == code))))
    values = ["" if fold(value) in MISSING_MARKS else value for value in values]
    if problem != "single_label":
        _refuse_doubtful(distinct, values, {*(class_names or ()), *model_classes}, problem)
    has_lists = any(value.startswith(LIST_ITEM) for value in values)
    if problem == "multi_label" or (problem is None and has_lists):
        return _from_tags(distinct, values, class_names, model_classes).take(codes)
    if problem is None and not class_names:
        _require_classes(distinct, values, len(codes))
    items = [_split_tags(x, LIST_ITEM) if x.startswith(LIST_ITEM) else [x] for x in values]
    distinct.refuse([len(cell) != 1 for cell in items], "is not one class")
    classes, number_of = _number_classes(distinct, items, class_names)
    labels = np.array([number_of.get(value, -1) for [value] in items], np.int32)
    return Targets("single_label", classes, labels, labels >= 0, bool(class_names)).take(codes)


def names_labels(heading: str) -> bool:
    """Returns whether a heading says that its column holds labels, as `class_name` does."""
    return bool(_LABEL_HEADING.fullmatch(re.sub(r"[\W_]", "", fold(heading))))


def parse_flags(column: Text) -> np.ndarray:
    """Returns 1 for a true cell, 0 for a false one, -1 for a blank, and 2 for anything else."""
    values, codes = factorize(column)
    return np.asarray(np.array([_parse_flag(value) for value in values], np.int8)[codes])


def is_binary(column: Text) -> bool:
    """Returns whether every cell is true, false or blank, in any spelling."""
    return all(_parse_flag(value) < 2 for value in iter_cells(column.unique()))


def are_numbers(column: Text) -> np.ndarray:
    """Returns which cells are numbers."""
    return to_mask(pc.match_substring_regex(column, f"^{_NUMBER}$"))


def is_numeric(column: Text) -> bool:
    """Returns whether a column has numbers, and otherwise only missing values."""
    numbers = are_numbers(column)
    return bool(numbers.any() and (numbers | is_missing(column)).all())


def _refuse_doubtful(
    column: Column, values: list[str], known_classes: set[str], problem: str | None
) -> None:
    """Refuses a cell such as NA unless it is a known class. Among numbers it is plainly a blank."""
    if is_numeric(column.text):
        return
    advice = "write [] for no tags, or rename the tag" if problem else "set problem=single_label"
    column.refuse(
        [(fold(x) in _DOUBTFUL or x in ("None", "NaT")) and x not in known_classes for x in values],
        f"may be a missing value or a class. Leave it blank if it is missing; if not, {advice}",
    )


def _require_classes(column: Column, values: list[str], num_rows: int) -> None:
    """Asks for `problem` if the distinct values look like measurements, tags or captions."""

    def refuse(is_bad: list[bool], what: str, problem: str) -> None:
        advice = f"set problem={problem}, or problem=single_label if it is a class"
        column.refuse(is_bad, f"looks like {what}; {advice}")

    are_fractions = [bool(_FRACTION.fullmatch(x)) and _parse_integer(x) is None for x in values]
    refuse(are_fractions, "a measurement", "regression")
    refuse(["|" in x or ";" in x or _is_bracketed(x) for x in values], "tags", "multi_label")
    whole_values = set(values) - {""}
    for separator in (",", None):
        # Class names may have commas and spaces too, but their parts are not themselves labels.
        cells = [_split_tags(value, separator) for value in values]
        parts = {part for cell in cells for part in cell}
        are_tags = len(parts) < len(whole_values) or fold(column.name) == "tags"
        is_bad = [
            len(cell) > 1
            and (are_tags or "".join(cell).isdecimal() or sum(x in whole_values for x in cell) > 1)
            for cell in cells
        ]
        refuse(is_bad, "tags", "multi_label")
    if len(values) > max(20, num_rows / 2):
        what = f"no class, as {num_rows} rows have {len(values)} values"
        problem = "regression" if is_numeric(column.text) else "multi_label"
        refuse([bool(value) for value in values], what, problem)


def _from_flags(columns: Sequence[Column], problem: str | None) -> Targets:
    """Parses a column of 0 and 1 for each class."""
    classes = tuple(column.name for column in columns)
    if twins := find_lookalikes(classes):
        raise UserError(
            f"The columns {twins[0]!r} and {twins[1]!r} may be one class or two; merge or rename "
            "them."
        )
    flags = np.empty((len(columns[0].text), len(columns)), np.int8)
    for number, column in enumerate(columns):
        flags[:, number] = parse_flags(column.text)
        column.refuse(flags[:, number] > 1, "is not 0 or 1; for numbers, set problem=regression")
    if not (flags == 0).any():  # They are 1 and -1, as in CelebA.
        for number, column in enumerate(columns):
            flags[to_mask(pc.match_substring_regex(column.text, r"^-1([.,]0+)?$")), number] = 0
    known = _labelled_rows(columns, flags < 0, "is not 0 or 1, unlike the row's other labels")
    if len(classes) > 1 and "Unlabeled" in classes:  # Roboflow marks such images with a column.
        index = classes.index("Unlabeled")
        known &= flags[:, index] != 1
        flags, classes = np.delete(flags, index, 1), classes[:index] + classes[index + 1 :]
    if problem != "single_label":
        return Targets("multi_label", classes, np.packbits(flags > 0, axis=1), known, True)
    if (bad := known & (flags.sum(axis=1) != 1)).any():
        raise UserError(
            f"With problem=single_label each row needs one 1, and "
            f"{columns[0].locate(bad.argmax())} has {flags[bad.argmax()].sum()}."
        )
    return Targets(problem, classes, flags.argmax(axis=1).astype(np.int32), known, True)


def _from_tags(
    column: Column, values: list[str], names: Sequence[str] | None, model_classes: Sequence[str]
) -> Targets:
    """Parses cells that each list several classes, or that have a flag for every class."""
    separator = next((x for x in (LIST_ITEM, *"|;,") if any(x in value for value in values)), None)
    if separator is None and set(values) <= {"", *model_classes}:
        separator = LIST_ITEM  # They are whole names, with any spaces.
    cells = [_split_tags(value, separator) for value in values]
    if all(_parse_integer(tag) in (0, 1) for cell in cells for tag in cell):
        widths = {len(cell) for cell in cells if cell}
        if len(widths) == 1 and (width := widths.pop()) > 1:
            titles = names if names and len(names) == width else map(str, range(width))
            flags = [
                Column(title, to_text([cell[i] if cell else "" for cell in cells]), column.locate)
                for i, title in enumerate(titles)
            ]
            return _from_flags(flags, "multi_label")
        repeats = [len(set(cell)) < len(cell) for cell in cells]
        column.refuse(repeats, "is flags, and not as many as other rows have")
    classes, number_of = _number_classes(column, cells, names)
    packed = np.zeros((len(values), (len(classes) + 7) // 8), np.uint8)
    for bits, cell in zip(packed, cells, strict=True):
        for number in (number_of[tag] for tag in cell if tag in number_of):
            bits[number // 8] |= 128 >> number % 8
    known = packed.any(axis=1) | np.array([value in (LIST_ITEM, "[]") for value in values])
    return Targets("multi_label", classes, packed, known, bool(names))


def _number_classes(
    column: Column, cells: list[list[str]], names: Sequence[str] | None
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Returns the classes in order, and the number of each item of `cells` that is a label."""
    values = sorted({x for cell in cells for x in cell if fold(x) not in MISSING_MARKS})
    if names or set(map(_parse_integer, values)) != {-1, 1}:  # Otherwise -1 means "no label".
        values = [value for value in values if _parse_integer(value) != -1]
    integers = {x: number for x in values if (number := _parse_integer(x)) is not None}
    are_integers = integers and all(x in integers or fold(x) in _MISSING for x in values)
    if are_integers and names:
        first = 0 if names[0] else 1
        column.refuse(
            [any(not first <= integers.get(x, first) < len(names) for x in cell) for cell in cells],
            f"has no name: the {len(names) - first} classes are numbered from {first}",
        )
        seen: dict[str, int] = {}  # ImageNet has two classes called crane.
        listed = enumerate(names[first:])
        classes = tuple(x if seen.setdefault(x, i) == i else f"{x} ({i})" for i, x in listed)
        return classes, {value: number - first for value, number in integers.items()}
    if are_integers:
        spelling = {number: re.split("[.,]", value)[0] for value, number in integers.items()}
        class_of = {value: spelling[number] for value, number in integers.items()}
        classes = tuple(spelling[number] for number in sorted(spelling))
    else:
        class_of = {value: unicodedata.normalize("NFC", value) for value in values}
        classes = tuple(sorted(set(class_of.values())))
        if twins := find_lookalikes(classes):
            complaint = f"and {twins[0]!r} may be one class or two; merge or rename them"
            column.refuse([twins[1] in map(class_of.get, cell) for cell in cells], complaint)
    if len(classes) > MAX_CLASSES:
        raise UserError(f"The column {column.name} has over the limit of {MAX_CLASSES:,} classes.")
    number_of = {name: number for number, name in enumerate(classes)}
    return classes, {value: number_of[name] for value, name in class_of.items()}


def _parse_numbers(column: Column) -> np.ndarray:
    """Returns a column as float32, with NaN for a blank cell."""
    text, blank = column.text, is_missing(column.text)
    column.refuse(~(blank | are_numbers(text)), "is not a number; mend it, or set label_column")
    commas = to_mask(pc.match_substring(text, ","))
    if commas.any():
        thousands = to_mask(pc.match_substring_regex(text, r"^[-+]?[1-9]\d{0,2},\d{3}$"))
        if (commas == thousands).all() or to_mask(pc.match_substring(text, ".")).any():
            column.refuse(commas, "may have a decimal comma or one for thousands; write 1234.5")
        text = pc.replace_substring(text, ",", ".")
    values = pc.if_else(blank, "nan", pc.utf8_ltrim(text, "+")).cast(pa.float64()).to_numpy()
    column.refuse(np.abs(values) > np.finfo(np.float32).max, "is too large")
    return np.asarray(values, np.float32) + 0  # Adding 0 turns -0 into 0.


def _labelled_rows(columns: Sequence[Column], blank: np.ndarray, complaint: str) -> np.ndarray:
    """Returns which rows have labels, and refuses a row that has only some of them."""
    known = np.asarray(~blank.all(axis=1))
    for column, gaps in zip(columns, blank.T, strict=True):
        column.refuse(gaps & known, complaint)
    return known


def _split_tags(value: str, separator: str | None) -> list[str]:
    if _is_bracketed(value):
        return [tag for part in value[1:-1].split(separator) if (tag := part.strip(" '\""))]
    return [tag for part in value.split(separator) if (tag := part.strip())]


def _is_bracketed(value: str) -> bool:
    return value.startswith("[") and value.endswith("]")  # As pandas writes a list.


def _parse_integer(value: str) -> int | None:
    return int(match[1]) if (match := _INTEGER.fullmatch(value)) else None


def _parse_flag(value: str) -> int:
    number = _parse_integer(value)
    if fold(value) in _MISSING or number == -1:
        return -1
    return _FLAGS.get(fold(value) if number is None else str(number), 2)
