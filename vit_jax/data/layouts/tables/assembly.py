"""Joins the selected tables into one data set, and checks every row."""

import bisect
import itertools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vit_jax.data.decode import read_file
from vit_jax.data.layouts.folder_names import ROBOFLOW_MARK, SPELLINGS, split_folder, split_in
from vit_jax.data.layouts.tables import groups, labels, split_columns
from vit_jax.data.layouts.tables.columns import Roles, names_row
from vit_jax.data.layouts.tables.dataset import Images, TableDataset
from vit_jax.data.layouts.tables.image_lookup import MISSING, folder_parts
from vit_jax.data.layouts.tables.selection import Selection
from vit_jax.data.layouts.tables.table import (
    Column,
    Table,
    Text,
    factorize,
    is_missing,
    is_none,
    take_rows,
    to_mask,
)
from vit_jax.data.layouts.tables.targets import Targets
from vit_jax.data.source import Address
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold
from vit_jax.ops.cpu import heap

_LOG = logging.getLogger(__name__)

_RowSplits = tuple[list[str], np.ndarray]  # The splits' names, and each row's index among them.


class _Rows:
    """Several tables end to end, whose rows are numbered together."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables
        self.starts = [0, *itertools.accumulate(map(len, tables))]

    def locate(self, row: int) -> str:
        number = bisect.bisect_right(self.starts, row) - 1
        return self.tables[number].locate(int(row) - self.starts[number])

    def column(self, name: str, default: Callable[[Table], str | None]) -> Column:
        """Returns a column. Where a table lacks it, `default` gives a cell, or None to refuse."""
        pieces = []
        for table in self.tables:
            if heading := table.heading(name):
                pieces.append(table.columns[heading])
            elif (value := default(table)) is not None:
                pieces.append(pa.repeat(value, len(table)))
            else:
                raise UserError(f"{table.path} lacks the column {name!r}, which others have.")
        return Column(name, pa.concat_arrays(pieces), self.locate)

    def images(self) -> Column:
        return Column("image", pa.concat_arrays([x.images for x in self.tables]), self.locate)


def assemble(selected: Selection, address: Address) -> TableDataset:
    """Builds the data set. Rows with no label are left out, and counted in the log."""
    rows, roles, lookup = _Rows(selected.labelled), selected.roles, selected.lookup
    targets = _read_targets(rows, roles.labels, address)
    known = targets.known
    _report_unlabelled(selected, rows, known)
    row_splits = _read_splits(rows, roles.splits, known)
    _release_memory()

    if all(table.read_image for table in rows.tables):
        kept = np.flatnonzero(known)
        images = _images_in_shards(rows, kept)
        folders = factorize(folder_parts(rows.images().text))
    else:
        if address.path.is_dir():
            lookup.walk()
        files = _find_files(selected, rows, row_splits, known)
        kept = _drop_repeats(rows, files, targets, row_splits[1])
        lookup.report_unused(files[kept])
        images = _images_in_files(lookup.root, lookup.paths(files[kept]))
        folders = lookup.folders, lookup.folder_of[files]

    if not (roles.splits or any(table.split for table in rows.tables)):
        row_splits = _splits_from_folders(*folders, known, address) or row_splits
    names, codes = row_splits
    splits = {name: np.flatnonzero(codes[kept] == code) for code, name in enumerate(names)}
    splits = {name: splits[name] for name in (*SPELLINGS, *names) if len(splits.get(name, ()))}
    targets = targets.take(kept)
    targets.check_splits(splits, are_classes=address.problem == "single_label")

    group_names = _read_groups(rows, roles.group, kept, images, splits) if roles.group else None
    possible_groups = {}
    if not address.group_column:
        group_names = _roboflow_sources(images.names) if list(splits) == ["train"] else None
        possible_groups = _possible_groups(roles, rows, kept, targets, codes)
    _release_memory()

    layout = _describe_layout(selected)
    dataset = TableDataset(layout, images, targets, splits, group_names, possible_groups)
    is_training = address.needs_labels and not address.model_classes
    if dataset.holds_out and is_training and not address.split_column:
        split_columns.refuse_doubtful(rows.tables[0], {*roles.labels, *roles.splits, roles.group})
    if others := [name for name in splits if name not in SPELLINGS]:
        _LOG.warning("Only pp.train, pp.test or --split reads the split(s) %s.", abridged(others))
    _release_memory()
    return dataset


def _release_memory() -> None:
    """Makes the allocators give back what a stage has freed. For a million rows that is 100 MB."""
    pa.default_memory_pool().release_unused()
    heap.release_freed_memory()


def _read_targets(rows: _Rows, headings: Sequence[str], address: Address) -> Targets:
    declared = {
        tuple(names): table.path
        for table in rows.tables
        if (names := table.class_names.get(table.heading(headings[0]) or ""))
    }
    if len(declared) > 1:
        first, second, *_ = declared.values()
        raise UserError(f"{first} and {second} give their labels different class names.")
    columns = [rows.column(x, lambda table: "0" if table.is_roboflow else None) for x in headings]
    names = next(iter(declared), None)
    return labels.parse_targets(columns, address.problem, names, address.model_classes or ())


def _report_unlabelled(selected: Selection, rows: _Rows, known: np.ndarray) -> None:
    if not known.any():
        raise UserError(f"No row of {rows.tables[0].path} has a label.")
    if tables := selected.unlabelled():
        message = "There is no column %s in %s, so those images are never trained on or scored."
        _LOG.warning(message, selected.roles.labels[0], abridged([str(x.path) for x in tables], 3))
    if not known.all():
        message = "%d row(s) have no label, such as %s, so they are never trained on or scored."
        _LOG.warning(message, np.sum(~known), rows.locate(int(known.argmin())))


def _read_splits(rows: _Rows, headings: Sequence[str], known: np.ndarray) -> _RowSplits:
    """Returns each row's split, from the columns for it or else from its table's name."""
    if not split_columns.are_flags(rows.tables[0], headings):
        column = rows.column(headings[0], lambda table: table.split or "train")
    else:
        text = pa.concat_arrays([pa.repeat(x.split or "train", len(x)) for x in rows.tables])
        if headings:  # Flags divide only the rows that would otherwise train.
            trains = pc.equal(text, "train")
            spare = "validation" if any(table.split == "test" for table in rows.tables) else "test"
            flags = [rows.column(heading, lambda _: "") for heading in headings]
            flagged = split_columns.names_from_flags(flags, known & to_mask(trains), spare)
            text = pc.if_else(trains, flagged, text)
        column = Column("split", text, rows.locate)
    values, codes = factorize(column.text)
    spelled = [
        "" if is_blank and not is_none(value) else split_columns.split_name(value)
        for value, is_blank in zip(values, is_missing(pa.array(values)), strict=True)
    ]
    names, indices = np.unique(spelled, return_inverse=True)
    codes = indices.astype(np.int32)[codes]
    column.refuse((names == "")[codes] & known, "is blank, in a labelled row")
    return names.tolist(), codes


def _splits_from_folders(
    folders: list[str], folder_of: np.ndarray, known: np.ndarray, address: Address
) -> _RowSplits | None:
    """Returns the rows' splits, if one table's images lie in `train/`, `test/` and so on."""
    splits = [split_in(folder) or "" for folder in folders]
    used = {folders[index]: splits[index] for index in np.unique(folder_of[known])}
    used_splits = set(used.values())
    if "" not in used_splits and ("train" in used_splits or len(used_splits) > 1):
        names, codes = np.unique(splits, return_inverse=True)
        return names.tolist(), codes[folder_of]
    scored = [x for x in used if {"test", "validation"} & set(map(split_folder, x.split("/")))]
    if 0 < len(scored) < len(used) and not is_none(address.split_column):
        raise UserError(
            f"Some labelled images lie in {scored[0]}, which is named like a split, and others in "
            f"{min(used.keys() - scored) or 'no folder'}. Add a split column to the table, or set "
            "split_column=none to pool them."
        )
    return None


def _find_files(
    selected: Selection, rows: _Rows, row_splits: _RowSplits, known: np.ndarray
) -> np.ndarray:
    """Returns each labelled row's file number, and refuses a row whose image is missing."""
    (names, codes), first, headings = row_splits, rows.tables[0], selected.roles.splits
    # Rows look in the folders of their own split, but flagged rows in those of their table's.
    by_row = headings and not (split_columns.are_flags(first, headings) and first.split)
    files = np.full(len(known), MISSING, np.int32)
    for table, start in zip(rows.tables, rows.starts, strict=False):
        if table.read_image:
            raise UserError(f"{table.path} holds its images, and other tables name theirs.")
        labelled = np.flatnonzero(known[start : start + len(table)])
        for code in np.unique(codes[start + labelled]):
            chosen = labelled[codes[start + labelled] == code]
            images, split = take_rows(table.images, chosen), names[code] if by_row else None
            files[start + chosen] = selected.lookup.find(table, images, split)
    missing = known & (files == MISSING)
    if count := missing.sum():
        rest = f", as are {count - 1} more" if count > 1 else ""
        advice = "; set image_folder to where they are" if count == known.sum() else ""
        rows.images().refuse(missing, f"is missing from {selected.lookup.root}{rest}{advice}")
    return files


def _drop_repeats(
    rows: _Rows, files: np.ndarray, targets: Targets, split_codes: np.ndarray
) -> np.ndarray:
    """Returns the first labelled row of each file. Later ones must have its label and its split."""
    known = np.flatnonzero(targets.known)
    first_row_of = np.full(files.max() + 1, len(files))
    np.minimum.at(first_row_of, files[known], known)
    is_first = first_row_of[files[known]] == known
    repeats = known[~is_first]
    if len(repeats):
        firsts = first_row_of[files[repeats]]
        for what, values in (("splits", split_codes), ("labels", targets.values)):
            differs = (values[repeats] != values[firsts]).reshape(len(repeats), -1).any(axis=1)
            if differs.any():
                first, repeat = firsts[differs.argmax()], repeats[differs.argmax()]
                raise UserError(
                    f"The image {rows.images().text[repeat].as_py()!r} has two {what}, on "
                    f"{rows.locate(first)} and {rows.locate(repeat)}; keep one."
                )
        message = "%d row(s) repeat an earlier one, such as %s, and are left out."
        _LOG.warning(message, len(repeats), rows.locate(repeats[0]))
    return known[is_first]


def _images_in_files(root: Path, paths: Text) -> Images:
    def file(row: int) -> Path:
        return root / str(paths[row].as_py())

    return Images(paths, lambda row: (read_file(path := file(row)), str(path)), file)


def _images_in_shards(rows: _Rows, kept: np.ndarray) -> Images:
    # The functions below hold no table, so its columns are freed and never sent to a worker.
    starts, shards = rows.starts, [(table.path, table.read_image) for table in rows.tables]
    names = rows.images().text.take(kept)

    def shard_of(row: int) -> int:
        return bisect.bisect_right(starts, kept[row]) - 1

    def read(row: int) -> tuple[bytes, str]:
        path, read_image = shards[shard_of(row)]
        assert read_image
        return read_image(int(kept[row]) - starts[shard_of(row)]), f"{names[row]} in {path}"

    def stored_at(chosen: np.ndarray) -> np.ndarray:
        return np.stack([np.searchsorted(starts, kept[chosen], "right") - 1, kept[chosen]], axis=1)

    return Images(names, read, lambda row: shards[shard_of(row)][0], stored_at)


def _read_groups(
    rows: _Rows, heading: str, kept: np.ndarray, images: Images, splits: dict[str, np.ndarray]
) -> Text:
    """Returns the name of each kept row's group. A row with a blank group stands alone."""
    column = rows.column(heading, lambda table: None if table.split in (None, "train") else "")
    text = column.text.take(kept)
    numbers = groups.number_values(text)
    if (numbers >= 0).all():
        return text.take(numbers)
    prefixes = np.full(len(kept), "", object)  # Two splits may each have an image called 0.jpg.
    for name in splits.keys() - {"train"}:
        prefixes[splits[name]] = f"{name}:"
    alone = pc.binary_join_element_wise(pa.array(prefixes, pa.string()), images.names, "")
    return pc.if_else(numbers < 0, alone, text.take(numbers.clip(0)))


def _roboflow_sources(names: Text) -> Text | None:
    """Returns each image's source, if some are Roboflow's augmented versions of the same one."""
    if not pc.any(pc.match_substring(names, ROBOFLOW_MARK)).as_py():
        return None
    sources = pc.list_element(pc.split_pattern(names, ROBOFLOW_MARK, max_splits=1), 0)
    return sources if len(sources.unique()) < len(sources) else None


def _possible_groups(
    roles: Roles, rows: _Rows, kept: np.ndarray, targets: Targets, split_codes: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns the kept rows' group numbers, for each unused column that looks like groups."""
    used = {*roles.labels, *roles.splits, *(table.image_column for table in rows.tables)}
    headings = {fold(x): x for table in reversed(rows.tables) for x in table.columns}
    classes = targets.values if targets.problem == "single_label" else None
    found = {}
    for heading in (headings[x] for x in sorted(headings.keys() - set(map(fold, used)))):
        column = take_rows(rows.column(heading, lambda _: "").text, kept)
        if (numbers := groups.group_numbers(heading, column, classes)) is None:
            continue
        if names_row(heading):  # A row's own id may start again in each table and each split.
            table_offsets = np.searchsorted(rows.starts, kept, "right") * (split_codes.max() + 1)
            keys = ((table_offsets + split_codes[kept]) * len(kept) + numbers)[numbers >= 0]
            if len(np.unique(keys)) == len(keys):
                continue
        found[heading] = numbers
    return found


def _describe_layout(selected: Selection) -> str:
    """Returns words for the log, such as "train.csv (images in id; labels in target)"."""
    tables, roles = selected.labelled, selected.roles
    files = abridged([str(table.path.relative_to(selected.root)) for table in tables], 3)
    columns = {"images": tables[0].image_column, "labels": abridged(roles.labels)}
    columns |= {"splits": ", ".join(roles.splits), "groups": roles.group or ""}
    return f"{files} ({'; '.join(f'{role} in {name}' for role, name in columns.items() if name)})"
