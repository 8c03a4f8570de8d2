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
from vit_jax.data.layouts.folder_names import (
    ROBOFLOW_MARK,
    SPELLINGS,
    SPLIT_NAMES,
    split_folder,
    split_in,
)
from vit_jax.data.layouts.tables import groups, labels, split_columns
from vit_jax.data.layouts.tables.columns import names_row
from vit_jax.data.layouts.tables.dataset import Images, TableDataset
from vit_jax.data.layouts.tables.files import MISSING, folder_parts
from vit_jax.data.layouts.tables.labels import Cells
from vit_jax.data.layouts.tables.sheet import (
    Text,
    distinct,
    is_missing,
    is_none,
    is_roboflows,
    mask,
    taken,
)
from vit_jax.data.layouts.tables.survey import Part, Survey
from vit_jax.data.layouts.tables.targets import Targets
from vit_jax.data.source import Address
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold
from vit_jax.ops.cpu import heap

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
    names, codes = _splits(rows, columns.splits, targets.known)
    is_divided = columns.splits or any(x.split for x in seen.parts)
    _give_back_memory()
    if all(part.sheet.stored for part in seen.parts):
        kept = np.flatnonzero(targets.known)
        images = _stored(rows, kept)
        if not is_divided:
            places = distinct(folder_parts(rows.images().text))
            names, codes = _splits_of_folders(*places, targets.known, address) or (names, codes)
    else:
        if address.path.is_dir():
            seen.files.walk()
        found = _find(seen, rows, names, codes, targets.known)
        if not is_divided:
            places = seen.files.folders, seen.files.folder_of[found]
            names, codes = _splits_of_folders(*places, targets.known, address) or (names, codes)
        kept = _without_repeats(rows, found, targets, names, codes)
        seen.files.report_unused(found[kept])
        images = _in_files(seen.files.root, seen.files.paths(found[kept]))
    splits = {name: np.flatnonzero(codes[kept] == code) for code, name in enumerate(names)}
    splits = {name: splits[name] for name in (*SPELLINGS, *names) if len(splits.get(name, ()))}
    targets = targets.take(kept)
    targets.compare(splits, are_classes=address.problem == "single_label")
    given = _given_groups(rows, columns.group, kept, images, splits) if columns.group else None
    if not address.group_column and [*splits] == ["train"]:
        given = _roboflow_sources(images.names)
    possible = {} if address.group_column else _possible_groups(seen, rows, kept, targets, codes)
    _give_back_memory()
    dataset = TableDataset(_layout(seen), images, targets, splits, given, possible)
    trains = address.needs_labels and not address.model_classes
    if dataset.holds_out and trains and not address.split_column:
        _refuse_doubtful_splits(seen)
    if others := [name for name in splits if name not in SPELLINGS]:
        _LOG.warning("Only pp.train, pp.test or --split reads the split(s) %s.", abridged(others))
    _give_back_memory()
    return dataset


def _refuse_doubtful_splits(seen: Survey) -> None:
    """Asks what a column such as `fold` means, before a hold-out is drawn across it."""
    sheet, columns = seen.parts[0].sheet, seen.columns
    for name in split_columns.doubtful(sheet):
        if name not in (*columns.labels, *columns.splits, columns.group):
            values = sorted(x for x in sheet.columns[name].unique().to_pylist() if x)
            first, *rest = [*map(_split_name, values)]
            how = f" with, for example, pp.test={first} and pp.train={'+'.join(rest)}"
            raise UserError(
                f"The column {name} of {sheet.path} may divide the images into splits. To use it, "
                f"set split_column={name}{'' if split_columns.are_flags(sheet, [name]) else how}. "
                "To hold out a tenth of the images instead, set split_column=none."
            )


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


def _roboflow_sources(names: Text) -> Text | None:
    """Returns each image's source, if some are Roboflow's augmented versions of the same one."""
    if not pc.any(pc.match_substring(names, ROBOFLOW_MARK)).as_py():
        return None
    sources = pc.list_element(pc.split_pattern(names, ROBOFLOW_MARK, max_splits=1), 0)
    return sources if len(sources.unique()) < len(sources) else None


def _possible_groups(
    seen: Survey, rows: _Rows, kept: np.ndarray, targets: Targets, split_codes: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns the kept rows' group numbers, for each unused column that looks like groups."""
    used = {*seen.columns.labels, *seen.columns.splits, *(x.image for x in seen.parts)}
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
        return "0" if is_roboflows(part.sheet) else None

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


def _split_name(value: str) -> str:
    """Returns a cell's split in the spelling that `pp.train` and `pp.test` take."""
    name = "_".join(re.findall(r"[\w-]+", fold(unicodedata.normalize("NFKC", value))))
    return SPLIT_NAMES.get(name, name)


def _split_cells(rows: _Rows, headings: Sequence[str], known: np.ndarray) -> Cells:
    """Returns each row's split, from the columns for it or else from its table's name."""
    if headings and not split_columns.are_flags(rows.parts[0].sheet, headings):
        return rows.cells(headings[0], lambda part: part.split or "train")
    text = pa.concat_arrays([pa.repeat(x.split or "train", len(x.sheet)) for x in rows.parts])
    if headings:  # Flags divide only the rows that would otherwise train.
        trains = pc.equal(text, "train")
        spare = "validation" if any(part.split == "test" for part in rows.parts) else "test"
        flags = [rows.cells(name, lambda _: "") for name in headings]
        flagged = split_columns.names_from_flags(flags, known & mask(trains), spare)
        text = pc.if_else(trains, flagged, text)
    return Cells("split", text, rows.place)


def _splits(
    rows: _Rows, headings: Sequence[str], known: np.ndarray
) -> tuple[list[str], np.ndarray]:
    """The splits' names, and each row's place among them."""
    cells = _split_cells(rows, headings, known)
    values, codes = distinct(cells.text)
    blanks = is_missing(pa.array(values))
    meant = [
        "" if blank and not is_none(x) else _split_name(x)
        for x, blank in zip(values, blanks, strict=True)
    ]
    cells.refuse(np.array([not x for x in meant])[codes] & known, "is blank, in a labelled row")
    names = sorted({*meant})
    places = {name: number for number, name in enumerate(names)}
    return names, np.array([places[name] for name in meant], np.int32)[codes]


def _splits_of_folders(
    folders: list[str], folder_of: np.ndarray, known: np.ndarray, address: Address
) -> tuple[list[str], np.ndarray] | None:
    """Returns the rows' splits, if one table's images lie in `train/`, `test/` and so on."""
    splits = [split_in(folder) or "" for folder in folders]
    used = {folders[x]: splits[x] for x in np.unique(folder_of[known])}
    if "" not in used.values() and ("train" in used.values() or len({*used.values()}) > 1):
        names, codes = np.unique(splits, return_inverse=True)
        return names.tolist(), codes[folder_of]
    scored = [x for x in used if {*map(split_folder, x.split("/"))} & {"test", "validation"}]
    if 0 < len(scored) < len(used) and not is_none(address.split_column):
        raise UserError(
            f"Some labelled images lie in {scored[0]}, which is named like a split, and others in "
            f"{min(used.keys() - scored) or 'no folder'}. Add a split column to the table, or set "
            "split_column=none to pool them."
        )
    return None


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
            hint = names[code] if _has_split_names(seen) else split
            found[start + chosen] = seen.files.find(
                taken(sheet.columns[image], chosen), seen.homes(sheet), hint
            )
    missing = known & (found == MISSING)
    rest = f", as are {missing.sum() - 1} more" if missing.sum() > 1 else ""
    advice = "; image_folder says where to look" if missing.sum() == known.sum() else ""
    if missing.any():
        rows.images().refuse(missing, f"is missing from {seen.files.root}{rest}{advice}")
    return found


def _has_split_names(seen: Survey) -> bool:
    """Returns whether a column names the splits. Flagged rows stay in their table's own folders."""
    first = seen.parts[0]
    is_flagged = split_columns.are_flags(first.sheet, seen.columns.splits)
    return bool(seen.columns.splits) and not (is_flagged and first.split)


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
    roles |= {"splits": ", ".join(columns.splits), "groups": columns.group or ""}
    return f"{files} ({'; '.join(f'{role} in {name}' for role, name in roles.items() if name)})"
