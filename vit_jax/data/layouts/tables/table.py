"""Defines `Table`, the columns of text into which every format is read."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vit_jax.data import open_file_limit
from vit_jax.data.damage import UnreachableError
from vit_jax.errors import UserError
from vit_jax.names import fold

Text = Any  # An Arrow array of strings, with no nulls. A blank cell is "".

# A cell that was a list has this mark before each item. An empty list is the mark alone.
LIST_ITEM = "\x00"
# The heading for labels that are the names of the images' folders, as in `label_column=folder`.
FOLDER = "folder"

# How programs write a missing value, in lower case: pandas' `na_values`, spreadsheets' errors,
# and the marks of databases and Weka. None of these could be the name of a class.
MISSING_MARKS = frozenset(
    {"", "#n/a", "#n/a n/a", "#na", "<na>", "<null>", "(null)", "\\n", "-nan"}
    | {"1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan", "#value!", "#ref!", "#div/0!", "#name?"}
    | {"#num!", "#null!", "#spill!", "#calc!", "#error!", "#nv"}
)
# These also mean a missing value, but among names they could be a class.
MISSING_WORDS = frozenset({"na", "n/a", "n.a.", "nan", "null", "none"})


@dataclasses.dataclass(eq=False)
class Table:
    """The rows of one file.

    Attributes:
      columns: the cells, by heading.
      locate: maps a row to words for a message, such as "line 3 of train.csv".
      image_column: the heading of the images' names, or "" if none is known.
      split: the split that the file's path names, if it names one.
      class_names: for a column of numbers, the classes that the file says they stand for.
      read_image: maps a row to its image's bytes, if the file holds the images. It is thread-safe.
    """

    path: Path
    columns: dict[str, Text]
    locate: Callable[[int], str]
    image_column: str = ""
    split: str | None = None
    class_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    read_image: Callable[[int], bytes] | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    @property
    def images(self) -> Text:
        """The name of each row's image."""
        return self.columns[self.image_column]

    @property
    def is_roboflow(self) -> bool:
        """Whether Roboflow wrote the table, so that every column but the image's is a class."""
        return self.path.name.lower() == "_classes.csv"

    def heading(self, name: str) -> str | None:
        """Returns the heading that matches a name in any letter case, or None."""
        return name if name in self.columns else self._folded_headings.get(fold(name))

    @functools.cached_property
    def _folded_headings(self) -> dict[str, str]:
        return {fold(heading): heading for heading in reversed(self.columns)}


class Column(NamedTuple):
    """A column's heading, its cells, and the `Table.locate` of its rows."""

    name: str
    text: Text
    locate: Callable[[int], str]

    def refuse(self, is_bad: np.ndarray | list[bool], complaint: str) -> None:
        """Raises an error that quotes the first bad cell and its line, if any cell is bad."""
        if np.any(is_bad):
            row = int(np.argmax(is_bad))
            value = self.text[row].as_py().replace(LIST_ITEM, " ").strip()[:80]
            raise UserError(f"The {self.name} {value!r} on {self.locate(row)} {complaint}.")


def to_text(values: Any) -> Text:
    """Converts any flat Arrow array, or a list of strings, to text with no outer spaces."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    values = values if isinstance(values, pa.Array) else pa.array(values, pa.string())
    return pc.utf8_trim_whitespace(values.cast(pa.string()).fill_null(""))


def to_mask(values: Any) -> np.ndarray:
    """Converts Arrow's booleans to NumPy's."""
    return np.array(values.to_numpy(zero_copy_only=False), bool)


def is_none(key: str | None) -> bool:
    """Returns whether a key is the word `none`, as in `group_column=none`. An unset key is not."""
    return fold(key or "") == "none"


def is_missing(column: Text) -> np.ndarray:
    """Returns which cells are blank or spell a missing value, in a column of numbers or ids."""
    return to_mask(pc.is_in(pc.utf8_lower(column), pa.array([*MISSING_MARKS, *MISSING_WORDS])))


def factorize(column: Text) -> tuple[list[str], np.ndarray]:
    """Returns a column's distinct values in order of appearance, and each row's index in them."""
    encoded = column.dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def iter_cells(column: Text) -> Iterator[str]:
    """Yields the cells, without holding them all as Python strings."""
    for start in range(0, len(column), 65536):
        yield from column[start : start + 65536].to_pylist()


def hash_cells(column: Text) -> np.ndarray:
    """Returns an int64 for each cell, valid in this process. Arrow's sets take 150 bytes a cell."""
    return np.fromiter(map(hash, iter_cells(column)), np.int64, len(column))


def take_rows(column: Text, rows: np.ndarray) -> Text:
    """Returns some rows, which must be in order. Taking all of them makes no copy."""
    return column if len(rows) == len(column) else column.take(rows)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns any failure to read or parse a file into a `UserError` that names it."""
    try:
        yield
    except (UnicodeDecodeError, OSError, pa.ArrowException) as error:
        open_file_limit.raise_if_exhausted(error)
        if isinstance(error, OSError) and error.errno:  # Arrow gives damaged bytes no errno.
            raise UnreachableError(path, error) from error
        if isinstance(error, UnicodeDecodeError) or "invalid UTF8" in str(error):
            raise UserError(f"{path} is not UTF-8 text; save it in that encoding.") from error
        raise UserError(f"Can't read {path}: {str(error)[:300].rstrip('.')}.") from error
