"""Finds the columns that give each row's split, as a name or as a flag such as `is_valid`."""

import re
import unicodedata
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vit_jax.data.layouts.folder_names import SPLIT_NAMES, rarer_split, split_in, words
from vit_jax.data.layouts.tables import labels
from vit_jax.data.layouts.tables.table import Column, Table, Text, is_none
from vit_jax.data.source import Address
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold

# These match the letters of headings, in lower case.
_SPLIT_HEADING = re.compile(r"(data)?(set|subset|split)|partition|usage|phase")
_FLAG_HEADING = re.compile(
    r"(is|in|for|used?(?:for|in))?"
    rf"({'|'.join(SPLIT_NAMES)}|dev|eval|evaluation|holdout|heldout)"
    r"(set|split|data|image|img|sample|flag)?"
)
_FOLD_HEADING = re.compile(
    r"(data|train|test|val|valid|cv|k|stratified|official|eval|group){0,3}"
    r"(folds?|splits?|partition|subset|cv|train(or)?(test|val|valid))(id|idx|index|no|num|number)?"
)


def choose(table: Table, address: Address, label_columns: Sequence[str] = ()) -> tuple[str, ...]:
    """Returns the heading of the column of splits, or those of the flags, or none."""
    if key := address.split_column:
        return () if is_none(key) else tuple(filter(None, [table.heading(key)]))
    if table.is_roboflow:
        return ()
    if heading := table.heading("split"):
        return (heading,)
    free = [name for name in table.columns if name not in label_columns]
    named = [name for name in free if _holds_split_names(name, table.columns[name])]
    if len(named) > 1:
        raise UserError(
            f"In {table.path}, the splits may be in any of {abridged(named, 12)}; set split_column."
        )
    return tuple(named) or _plain_flags(table, free)


def doubtful(table: Table) -> list[str]:
    """Returns the columns that may divide the rows but don't say how, as `fold` and `set` do."""

    def may_divide(name: str) -> bool:
        column, letters = table.columns[name], "".join(words(name))
        is_named = (
            _FOLD_HEADING.fullmatch(letters)
            or (letters in ("set", "dataset") and labels.is_numeric(column))
            or (_flagged_split(name) and labels.is_binary(column))
        )
        return bool(is_named) and len(column.unique()) > 1

    return list(filter(may_divide, table.columns))


def refuse_doubtful(table: Table, used: Collection[str | None]) -> None:
    """Asks what an unused column such as `fold` means, before a hold-out is drawn across it."""
    for name in (heading for heading in doubtful(table) if heading not in used):
        first, *rest = map(
            split_name, sorted(filter(None, table.columns[name].unique().to_pylist()))
        )
        example = f" with, for example, pp.test={first} and pp.train={'+'.join(rest[:19])}"
        raise UserError(
            f"The column {name} of {table.path} may divide the images into splits. To use it, "
            f"set split_column={name}{'' if are_flags(table, [name]) else example}. "
            "To hold out a tenth of the images instead, set split_column=none."
        )


def split_name(cell: str) -> str:
    """Returns a cell's split in the spelling that `pp.train` and `pp.test` take."""
    name = "_".join(re.findall(r"[\w-]+", fold(unicodedata.normalize("NFKC", cell))))
    return SPLIT_NAMES.get(name, name)


def are_flags(table: Table, headings: Sequence[str]) -> bool:
    """Returns whether the chosen columns are flags, and not one column of the splits' names."""
    return all(_flagged_split(x) and labels.is_binary(table.columns[x]) for x in headings)


def names_from_flags(columns: Sequence[Column], has_label: np.ndarray, spare: str) -> Text:
    """Returns each row's split.

    Args:
      columns: the flags, each of which is true for the rows of the split in its heading.
      has_label: which rows are used, and so must have a split.
      spare: the split of the rows that a lone `is_train` leaves out.
    """
    splits = [_flagged_split(column.name) for column in columns]
    rest = "train" if "train" not in splits else spare if len(splits) == 1 else "unused"
    chosen = np.full(len(has_label), len(splits))
    for number, column in enumerate(columns):
        flags = labels.parse_flags(column.text)
        column.refuse(has_label & (flags != 0) & (flags != 1), "is neither true nor false")
        column.refuse(has_label & (flags == 1) & (chosen < number), "puts its image in two splits")
        chosen[flags == 1] = number
    return pa.array([*splits, rest]).take(chosen)


def _flagged_split(heading: str) -> str | None:
    """Returns the split that a heading such as `is_valid` stands for, or None."""
    match = _FLAG_HEADING.fullmatch("".join(words(heading)))
    return match and (split_in(match[2]) or rarer_split(match[2]))


def _plain_flags(table: Table, headings: Sequence[str]) -> tuple[str, ...]:
    """Returns flags such as `is_test`. A bare `train` or `valid` may be a class or a verdict."""
    matches = {x: _FLAG_HEADING.fullmatch("".join(words(x))) for x in headings}
    flags = {x: m for x, m in matches.items() if m and labels.is_binary(table.columns[x])}
    if len(flags) == 1 and not any(match[1] or match[3] for match in flags.values()):
        return ()
    for name, match in flags.items():
        values = labels.parse_flags(table.columns[name])
        is_verdict = match[2] == "valid" and (values == 1).sum() > (values == 0).sum()
        has_peers = any(x not in flags and words(x)[:1] == ["is"] for x in table.columns)
        is_class = match[2] == "train" and len(flags) == 1 and has_peers  # As beside `is_bus`.
        if (is_verdict and not split_in(table.path.stem)) or is_class:
            raise UserError(
                f"In {table.path}, {name} may mark a split, or describe the images. Set "
                f"split_column={name} if it marks a split, and otherwise split_column=none."
            )
    return tuple(flags)


def _holds_split_names(heading: str, column: Text) -> bool:
    """Returns whether a column has only splits' names, or has some under a heading like `set`."""
    pattern = f"(?i)^({'|'.join(SPLIT_NAMES)})$"
    if not pc.any(pc.match_substring_regex(column, pattern)).as_py():
        return False
    found = {split_in(x) or rarer_split(x) for x in column.unique().to_pylist() if x}
    are_all = found > {"train"} and all(found) and not labels.names_labels(heading)
    return are_all or bool(_SPLIT_HEADING.fullmatch("".join(words(heading))))
