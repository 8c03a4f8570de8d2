"""What each format is read into: columns of text."""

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

Text = Any  # An Arrow array of strings, with no nulls.

# A cell that was a list has this before each item, and alone if it was empty.
ITEM = "\x00"

# How programs write a missing value, in small letters: pandas' `na_values`, spreadsheets' errors,
# and the marks of databases and Weka. None of these could be the name of a class.
MISSING_MARKS = frozenset(
    {"", "#n/a", "#n/a n/a", "#na", "<na>", "<null>", "(null)", "\\n", "-nan"}
    | {"1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan", "#value!", "#ref!", "#div/0!", "#name?"}
    | {"#num!", "#null!", "#spill!", "#calc!", "#error!", "#nv"}
)
# These also mean a missing value, but among names they could be a class.
MISSING_WORDS = frozenset({"na", "n/a", "n.a.", "nan", "null", "none"})


class Stored(NamedTuple):
    """Images that lie in the file itself. `read` takes a row, and threads call it at once."""

    column: str
    read: Callable[[int], bytes]


@dataclasses.dataclass(eq=False)
class Sheet:
    """One file's rows. A blank cell is "".

    Attributes:
      place: from a row to words such as "line 3 of train.csv".
      class_names: for a column of numbers, what the file says that they stand for.
    """

    path: Path
    columns: dict[str, Text]
    place: Callable[[int], str]
    class_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    stored: Stored | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def heading(self, name: str) -> str | None:
        """The column of that name, in any letter case."""
        if name in self.columns:
            return name
        return self._by_folded.get(fold(name))

    @functools.cached_property
    def _by_folded(self) -> dict[str, str]:
        return {fold(heading): heading for heading in reversed(self.columns)}


def is_roboflows(sheet: Sheet) -> bool:
    """Returns whether a table is Roboflow's, in which every column but the image's is a class."""
    return sheet.path.name.lower() == "_classes.csv"


def text_of(values: Any) -> Text:
    """Any plain Arrow array, or a list of strings, as trimmed text."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    values = values if isinstance(values, pa.Array) else pa.array(values, pa.string())
    return pc.utf8_trim_whitespace(values.cast(pa.string()).fill_null(""))


def mask(values: Any) -> np.ndarray:
    """Arrow's booleans as numpy's."""
    return np.array(values.to_numpy(zero_copy_only=False), bool)


def is_none(key: str | None) -> bool:
    """Returns whether a key such as `group_column` says that the table has no such column."""
    return fold(key or "") == "none"


def is_missing(column: Text) -> np.ndarray:
    """Returns which cells are blank or spell a missing value, in a column of numbers or ids."""
    return mask(pc.is_in(pc.utf8_lower(column), pa.array([*MISSING_MARKS, *MISSING_WORDS])))


def distinct(column: Text) -> tuple[list[str], np.ndarray]:
    """A column's values, and which of them each row has."""
    encoded = column.dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def each(column: Text) -> Iterator[str]:
    """The cells, without holding them all as Python's strings."""
    for start in range(0, len(column), 65536):
        yield from column[start : start + 65536].to_pylist()


def hashes(column: Text) -> np.ndarray:
    """64 bits for each cell, valid in this process. Arrow's own tables take 150 bytes for each."""
    return np.fromiter(map(hash, each(column)), np.int64, len(column))


def taken(column: Text, rows: np.ndarray) -> Text:
    """Some rows, which are in order. All of them are not copied."""
    return column if len(rows) == len(column) else column.take(rows)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in whatever goes wrong."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it in that encoding.") from error
    except (OSError, pa.ArrowException) as error:
        open_file_limit.raise_if_exhausted(error)
        if isinstance(error, OSError) and error.errno:  # Arrow gives damaged bytes no number.
            raise UnreachableError(path, error) from error
        if "invalid UTF8" in str(error):
            raise UserError(f"{path} is not UTF-8 text; save it in that encoding.") from error
        raise UserError(f"Can't read {path}: {str(error)[:300].rstrip('.')}.") from error
