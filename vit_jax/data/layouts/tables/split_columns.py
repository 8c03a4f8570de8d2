"""The columns that give each row's split: by its name, or by flags such as fastai's `is_valid`."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vit_jax.data.layouts.folder_names import SPLIT_NAMES, rarer_split, split_in, words
from vit_jax.data.layouts.tables import labels
from vit_jax.data.layouts.tables.labels import Cells
from vit_jax.data.layouts.tables.sheet import Sheet, Text, is_none, is_roboflows
from vit_jax.data.source import Address
from vit_jax.errors import UserError, abridged

_NAMED = re.compile(r"(data)?(set|subset|split)|partition|usage|phase")
_FLAG = re.compile(
    r"(is|in|for|used?(?:for|in))?"
    rf"({'|'.join(SPLIT_NAMES)}|dev|eval|evaluation|holdout|heldout)"
    r"(set|split|data|image|img|sample|flag)?"
)
_DIVIDING = re.compile(
    r"(data|train|test|val|valid|cv|k|stratified|official|eval|group){0,3}"
    r"(folds?|splits?|partition|subset|cv|train(or)?(test|val|valid))(id|idx|index|no|num|number)?"
)
_MOST_SPLITS = 20


def choose(sheet: Sheet, address: Address, label_columns: Sequence[str] = ()) -> tuple[str, ...]:
    """Returns the heading of the column of splits, or those of the flags, or none."""
    if key := address.split_column:
        return () if is_none(key) else tuple(filter(None, [sheet.heading(key)]))
    if is_roboflows(sheet):
        return ()
    if heading := sheet.heading("split"):
        return (heading,)
    free = [name for name in sheet.columns if name not in label_columns]
    named = [name for name in free if _holds_split_names(name, sheet.columns[name])]
    if len(named) > 1:
        raise UserError(
            f"In {sheet.path}, the splits may be in any of {abridged(named, 12)}; set split_column."
        )
    return tuple(named) or _plain_flags(sheet, free)


def doubtful(sheet: Sheet) -> list[str]:
    """Returns the columns that may divide the rows but don't say how, as `fold` and `set` do."""

    def may_divide(name: str) -> bool:
        column, letters = sheet.columns[name], "".join(words(name))
        is_named = (
            _DIVIDING.fullmatch(letters)
            or (letters in ("set", "dataset") and labels.is_numeric(column))
            or (_flagged_split(name) and labels.is_binary(column))
        )
        return bool(is_named) and 1 < len(column.unique()) <= _MOST_SPLITS

    return [*filter(may_divide, sheet.columns)]


def are_flags(sheet: Sheet, headings: Sequence[str]) -> bool:
    """Returns whether the chosen columns are flags, and not one column of the splits' names."""
    return all(_flagged_split(x) and labels.is_binary(sheet.columns[x]) for x in headings)


def names_from_flags(columns: Sequence[Cells], has_label: np.ndarray, spare: str) -> Text:
    """Returns each row's split.

    Args:
      columns: the flags, each of which is true for the rows of the split in its heading.
      has_label: which rows are used, and so must have a split.
      spare: the split of the rows that a lone `is_train` leaves out.
    """
    splits = [_flagged_split(cells.name) for cells in columns]
    rest = "train" if "train" not in splits else spare if len(splits) == 1 else "unused"
    chosen = np.full(len(has_label), len(splits))
    for number, cells in enumerate(columns):
        flags = labels.flags_of(cells.text)
        cells.refuse(has_label & (flags != 0) & (flags != 1), "is neither true nor false")
        cells.refuse(has_label & (flags == 1) & (chosen < number), "puts its image in two splits")
        chosen[flags == 1] = number
    return pa.array([*splits, rest]).take(chosen)


def _flagged_split(heading: str) -> str | None:
    match = _FLAG.fullmatch("".join(words(heading)))
    return match and (split_in(match[2]) or rarer_split(match[2], ()))


def _plain_flags(sheet: Sheet, headings: Sequence[str]) -> tuple[str, ...]:
    """Returns flags such as `is_test`. A bare `train` or `valid` may be a class or a verdict."""
    matches = {x: _FLAG.fullmatch("".join(words(x))) for x in headings}
    flags = {x: m for x, m in matches.items() if m and labels.is_binary(sheet.columns[x])}
    if len(flags) == 1 and not any(match[1] or match[3] for match in flags.values()):
        return ()
    for name, match in flags.items():
        values = labels.flags_of(sheet.columns[name])
        is_verdict = match[2] == "valid" and (values == 1).sum() > (values == 0).sum()
        peers = (x for x in sheet.columns if x not in flags and words(x)[:1] == ["is"])
        is_class = match[2] == "train" and len(flags) == 1 and len([*peers]) > 1
        if (is_verdict and not split_in(sheet.path.stem)) or is_class:
            raise UserError(
                f"In {sheet.path}, {name} may mark a split, or describe the images. Set "
                f"split_column={name} if it marks a split, and otherwise split_column=none."
            )
    return tuple(flags)


def _holds_split_names(heading: str, column: Text) -> bool:
    pattern = f"(?i)^({'|'.join(SPLIT_NAMES)})$"
    if not pc.any(pc.match_substring_regex(column, pattern)).as_py():
        return False
    if len(values := column.unique()) >= 10:
        return False
    found = {split_in(x) or rarer_split(x, ()) for x in values.to_pylist() if x}
    are_all = found > {"train"} and all(found) and not labels.names_labels(heading)
    return are_all or bool(_NAMED.fullmatch("".join(words(heading))))
