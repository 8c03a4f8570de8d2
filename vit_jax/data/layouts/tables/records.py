"""Rows that are JSON objects, as in Hugging Face's `metadata.jsonl` or a tar's examples."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data.layouts.tables.groups import names_group
from vit_jax.data.layouts.tables.sheet import ITEM, Sheet, Text, reading, text_of
from vit_jax.errors import UserError
from vit_jax.names import printable


def read(path: Path) -> Sheet:
    """An object on each line."""
    rows, numbers = [], []
    with reading(path), path.open(encoding="utf-8-sig") as stream:
        for number, line in enumerate(stream, 1):
            if line.strip():
                try:
                    rows.append(dict(cells("value", json.loads(line))))
                except (ValueError, RecursionError) as error:
                    raise UserError(f"Line {number} of {path} is not JSON: {error}.") from error
                numbers.append(number)
    lines = np.array(numbers)
    return Sheet(path, _columns(rows), lambda row: f"line {lines[row]} of {path}")


def cells(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """An object's fields, or else one cell called `name`. Lists keep their items.

    Of an object within it, only the fields that name a group are kept, as in `meta.patient_id`.
    """
    for key, cell in value.items() if isinstance(value, dict) else [(name, value)]:
        if isinstance(cell, list):
            yield key, printable(ITEM + ITEM.join(map(str, cell)))
        elif isinstance(cell, dict):
            inner = cells(key, {f"{key}.{field}": x for field, x in cell.items()})
            yield from ((field, x) for field, x in inner if names_group(field))
        elif cell is not None:
            yield key, printable(str(cell))


def _columns(rows: Sequence[Mapping[str, str]]) -> dict[str, Text]:
    """One for each field that any row has."""
    headings = dict.fromkeys(name for row in rows for name in row)
    return {name: text_of([row.get(name, "") for row in rows]) for name in headings}
