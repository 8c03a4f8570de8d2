"""Joining the tables of a survey into one data set, with every row checked."""

import bisect
import itertools
import logging
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vit_jax.data.decode import read_file
from vit_jax.data.folder_names import SPELLINGS, SPLIT_NAMES
from vit_jax.data.source import Address
from vit_jax.data.tables import groups, labels
from vit_jax.data.tables.columns import names_row
from vit_jax.data.tables.dataset import Images, TableDataset
from vit_jax.data.tables.files import MISSING
from vit_jax.data.tables.labels import Cells
from vit_jax.data.tables.sheet import Text, distinct, taken
from vit_jax.data.tables.survey import Part, Survey
from vit_jax.data.tables.targets import Targets
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold
from vit_jax.ops import heap

_LOG = logging.getLogger(__name__)


class _Rows:
    """Tables end to end."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.starts = [0, *itertools.accumulate(len(part.sheet) for part in parts)]

    def place(self, row: int) -> str:
        number = bisect.bisect_right(self.starts, row) - 1
        return self.parts[number].sheet.place(int(row) - self.starts[number])

    def cells(self, name: str, otherwise: Callable[[Part], str | None] = lambda _: None) -> Cells:
        """A column. `otherwise` fills it in a table that lacks it."""
        pieces = []
        for part in self.parts:
            if heading := part.sheet.heading(name):
                pieces.append(part.sheet.columns[heading])
            elif (value := otherwise(part)) is not None:
                pieces.append(pa.repeat(value, len(part.sheet)))
            else:
                raise UserError(f"{part.sheet.path} lacks the column {name!r}, which others have.")
        return Cells(name, pa.concat_arrays(pieces), self.place)

    def images(self) -> Cells:
        pieces = [part.sheet.columns[part.image] for part in self.parts]
        return Cells("image", pa.concat_arrays(pieces), self.place)


def assemble(seen: Survey, address: Address) -> TableDataset:
    """Rows with no label are left out, and counted in the log."""
    rows, columns = _Rows(seen.parts), seen.columns
    targets = _targets(rows, columns.labels, address)
    if not targets.known.any():
        raise UserError(f"No row of {seen.parts[0].sheet.path} has a label.")
    _report_unlabelled(seen, rows, targets)
    names, codes = _splits(rows, columns.split, targets.known)
    _give_back_memory()
    if all(part.sheet.stored for part in seen.parts):
        kept = np.flatnonzero(targets.known)
        images = _stored(rows, kept)
    else:
        if address.path.is_dir():
            seen.files.walk()
        found = _find(seen, rows, names, codes, targets.known)
        if not (columns.split or any(part.split for part in seen.parts)):
            names, codes = _splits_of_folders(seen, found, targets.known) or (names, codes)
        kept = _without_repeats(rows, found, targets, names, codes)
        seen.files.report_unused(found[kept])
        images = _in_files(seen.files.root, seen.files.paths(found[kept]))
    splits = {name: np.flatnonzero(codes[kept] == code) for code, name in enumerate(names)}
    splits = {name: splits[name] for name in (*SPELLINGS, *names) if len(splits.get(name, ()))}
    targets = targets.take(kept)
    targets.compare(splits)
    given = _given_groups(rows, columns.group, kept, images, splits) if columns.group else None
    possible = {} if address.group_column else _possible_groups(seen, rows, kept, targets, codes)
    _give_back_memory()
    dataset = TableDataset(_layout(seen), images, targets, splits, given, possible)
    if others := [name for name in splits if name not in SPELLINGS]:
        _LOG.warning("Only pp.train, pp.test or --split reads the split(s) %s.", abridged(others))
    _give_back_memory()
    return dataset


def _given_groups(
    rows: _Rows, heading: str, kept: np.ndarray, images: Images, splits: dict[str, np.ndarray]
) -> Text:
    """Returns the name of each kept row's group. A row with a blank group stands alone."""
    cells = rows.cells(heading, lambda part: None if part.split in (None, "train") else "")
    text = cells.text.take(kept)
    numbers = groups.number_values(text)
    if (numbers < 0).any():  # Two splits may each have an image called 0.jpg.
        prefixes = np.full(len(kept), "", object)
        for name in splits.keys() - {"train"}:
            prefixes[splits[name]] = f"{name}:"
        alone = pc.binary_join_element_wise(pa.array(prefixes, pa.string()), images.names, "")
        return pc.if_else(numbers < 0, alone, text.take(numbers.clip(0)))
    return text.take(numbers)


def _possible_groups(
    seen: Survey, rows: _Rows, kept: np.ndarray, targets: Targets, split_codes: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns the kept rows' group numbers, for each unused column that looks like groups."""
    used = {*seen.columns.labels, seen.columns.split or "", *(x.image for x in seen.parts)}
    headings = {fold(x): x for part in reversed(seen.parts) for x in part.sheet.columns}
    classes = targets.values if targets.problem == "single_label" else None
    found = {}
    for heading in (headings[x] for x in sorted(headings.keys() - {*map(fold, used)})):
        column = taken(rows.cells(heading, lambda _: "").text, kept)
        if (numbers := groups.group_numbers(heading, column, classes)) is None:
            continue
        if names_row(heading):  # A row's own id may start again in each table and each split.
            places = np.searchsorted(rows.starts, kept, "right") * (split_codes.max() + 1)
            keys = ((places + split_codes[kept]) * len(kept) + numbers)[numbers >= 0]
            if len(np.unique(keys)) == len(keys):
                continue
        found[heading] = numbers
    return found


def _give_back_memory() -> None:
    """The allocators would keep what each stage frees, which for a million rows is 100 MB."""
    pa.default_memory_pool().release_unused()
    heap.release_freed_memory()


def _targets(rows: _Rows, headings: Sequence[str], address: Address) -> Targets:
    def absent(part: Part) -> str | None:
        return "0" if part.sheet.path.name.lower() == "_classes.csv" else None

    declared = {
        tuple(names): part.sheet.path
        for part in rows.parts
        if (names := part.sheet.class_names.get(part.sheet.heading(headings[0]) or ""))
    }
    if len(declared) > 1:
        first, second, *_ = declared.values()
        raise UserError(f"{first} and {second} give their labels different class names.")
    columns = [rows.cells(name, absent) for name in headings]
    names = next(iter(declared), None)
    return labels.targets_of(columns, address.problem, names, address.model_classes)


def _splits(rows: _Rows, column: str | None, known: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The splits' names, and each row's place among them."""
    cells = rows.cells(column or "split", lambda part: part.split or "train")
    values, codes = distinct(cells.text)
    meant = [
        "_".join(re.findall(r"[\w-]+", fold(unicodedata.normalize("NFKC", x)))) for x in values
    ]
    meant = [SPLIT_NAMES.get(name, name) for name in meant]
    cells.refuse(np.array([not x for x in meant])[codes] & known, "is blank, in a labelled row")
    names = sorted({*meant})
    places = {name: number for number, name in enumerate(names)}
    return names, np.array([places[name] for name in meant], np.int32)[codes]


def _splits_of_folders(
    seen: Survey, found: np.ndarray, known: np.ndarray
) -> tuple[list[str], np.ndarray] | None:
    """For one table over folders such as `train/` and `test/`."""
    names, codes = distinct(pa.array(seen.files.splits(found), pa.string()))
    used = {names[code] for code in np.unique(codes[known])}
    return (names, codes) if "train" in used and "" not in used else None


def _find(
    seen: Survey, rows: _Rows, names: list[str], codes: np.ndarray, known: np.ndarray
) -> np.ndarray:
    found = np.full(len(known), MISSING, np.int32)
    for (sheet, image, split), start in zip(rows.parts, rows.starts, strict=False):
        if sheet.stored:
            raise UserError(f"{sheet.path} holds its images, and other tables name theirs.")
        ours = np.flatnonzero(known[start : start + len(sheet)])
        for code in np.unique(codes[start + ours]):
            chosen = ours[codes[start + ours] == code]
            hint = names[code] if seen.columns.split else split
            found[start + chosen] = seen.files.find(
                taken(sheet.columns[image], chosen), seen.homes(sheet), hint
            )
    missing = known & (found == MISSING)
    rest = f", as are {missing.sum() - 1} more" if missing.sum() > 1 else ""
    advice = "; image_folder says where to look" if missing.sum() == known.sum() else ""
    if missing.any():
        rows.images().refuse(missing, f"is missing from {seen.files.root}{rest}{advice}")
    return found


def _without_repeats(
    rows: _Rows, found: np.ndarray, targets: Targets, names: list[str], codes: np.ndarray
) -> np.ndarray:
    """The first labelled row of each file. The others must say the same."""
    known = np.flatnonzero(targets.known)
    first_of = np.full(found.max() + 1, len(found))
    np.minimum.at(first_of, found[known], known)
    is_first = first_of[found[known]] == known
    again = known[~is_first]
    if len(again):
        twins = first_of[found[again]]
        differ = (targets.values[again] != targets.values[twins]).reshape(len(again), -1)
        for bad, what in ((codes[again] != codes[twins], "splits"), (differ.any(axis=1), "labels")):
            if bad.any():
                row, twin = again[bad.argmax()], twins[bad.argmax()]
                raise UserError(
                    f"The image {rows.images().text[row].as_py()!r} has two {what}, on "
                    f"{rows.place(twin)} and {rows.place(row)}; keep one."
                )
        message = "%d row(s) repeat an earlier one, such as %s, and are left out."
        _LOG.warning(message, len(again), rows.place(again[0]))
    return known[is_first]


def _in_files(root: Path, paths: Text) -> Images:
    def file(row: int) -> Path:
        return root / str(paths[row].as_py())

    return Images(paths, lambda row: (read_file(path := file(row)), str(path)), file)


def _stored(rows: _Rows, kept: np.ndarray) -> Images:
    starts, sources = rows.starts, [(x.sheet.path, x.sheet.stored) for x in rows.parts]
    names = rows.images().text.take(kept)

    def source(row: int) -> int:
        return bisect.bisect_right(starts, kept[row]) - 1

    def read(row: int) -> tuple[bytes, str]:
        path, stored = sources[source(row)]
        assert stored
        return stored.read(int(kept[row]) - starts[source(row)]), f"{names[row]} in {path}"

    def stored_at(chosen: np.ndarray) -> np.ndarray:
        return np.stack([np.searchsorted(starts, kept[chosen], "right") - 1, kept[chosen]], axis=1)

    return Images(names, read, lambda row: sources[source(row)][0], stored_at)


def _report_unlabelled(seen: Survey, rows: _Rows, targets: Targets) -> None:
    if seen.unlabelled:
        _LOG.warning(
            "There is no column %s in %s, so those images are never trained on or scored.",
            seen.columns.labels[0],
            abridged([str(part.sheet.path) for part in seen.unlabelled], 3),
        )
    if count := int((~targets.known).sum()):
        _LOG.warning(
            "%d row(s) have no label, such as %s, so they are never trained on or scored.",
            count,
            rows.place(int(targets.known.argmin())),
        )


def _layout(seen: Survey) -> str:
    files = abridged([str(x.sheet.path.relative_to(seen.root)) for x in seen.parts], 3)
    columns = seen.columns
    roles = {"images": columns.image, "labels": abridged(columns.labels)}
    roles |= {"splits": columns.split or "", "groups": columns.group or ""}
    return f"{files} ({'; '.join(f'{role} in {name}' for role, name in roles.items() if name)})"
