"""Takes splits and groups from side tables, which are those that don't give the labels.

Examples are a `splits.csv` beside `labels.csv`, and a `test.txt` or a `metadata.csv` with a
`patient_id` beside class folders. Their rows are matched to the labelled ones by their files.
"""

import collections
import dataclasses
import logging
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vit_jax.data.layouts.class_folders import folders
from vit_jax.data.layouts.tables import assembly, columns, groups, split_columns
from vit_jax.data.layouts.tables.image_lookup import MISSING, ImageLookup
from vit_jax.data.layouts.tables.selection import Selection, Tables
from vit_jax.data.layouts.tables.table import FOLDER, Table, Text, is_none, to_mask, to_text
from vit_jax.data.source import Address, Dataset
from vit_jax.errors import UserError
from vit_jax.names import fold, printable

_LOG = logging.getLogger(__name__)

_SCORED = ("test", "validation")
_SPLIT = "split"  # The heading for splits that come from tables' names, such as `test.txt`.


class _SideColumn(NamedTuple):
    table: Table
    files: np.ndarray  # Each row's file number.
    text: Text


def add_side_columns(selected: Selection, address: Address) -> Selection:
    """Copies the side tables' splits and groups into the labelled tables, and updates the roles."""
    tables, first, lookup = selected.labelled, selected.labelled[0], selected.lookup
    needs_splits = not (selected.roles.splits or any(table.split in _SCORED for table in tables))
    by_heading = collections.defaultdict(list)
    for side in () if first.read_image else selected.sides:
        useful = _useful_columns(side, address, needs_splits, first.split is None)
        if headings := [heading for heading in useful if not first.heading(heading)]:
            files = lookup.find(side)
            for heading in headings:
                by_heading[heading].append(_SideColumn(side, files, useful[heading]))
    labelled_files = [lookup.find(table) for table in tables] if by_heading else []
    for heading, sources in by_heading.items():
        if texts := _join_on_files(heading, sources, labelled_files, lookup):
            tables = [
                dataclasses.replace(table, columns=table.columns | {heading: text})
                for table, text in zip(tables, texts, strict=True)
            ]
            if heading == _SPLIT and is_none(address.split_column):
                address = address._replace(split_column=_SPLIT)
    roles = columns.update_roles(tables[0], selected.roles, address)
    return selected._replace(labelled=tables, roles=roles)


def open_class_folders(tables: Tables, address: Address) -> Dataset | None:
    """Returns class folders with their side tables' splits and groups, or None if they add none."""
    has_keys = any((address.label_column, address.split_column, address.group_column))
    if not (has_keys or any(_useful_columns(x, address, True, True) for x in tables.with_images)):
        return None
    roles = columns.Roles(labels=(FOLDER,), splits=(), group=None, are_explicit=True)
    labelled = _class_folders_as_tables(tables.root)
    selected = Selection(tables.root, tables.lookup, labelled, tables.with_images, roles)
    selected = add_side_columns(selected, address)
    if not has_keys and selected.labelled == labelled:
        return None
    dataset = assembly.assemble(selected, address._replace(problem="single_label"))
    dataset.layout, dataset.ordered = folders.FolderDataset.layout, folders.FolderDataset.ordered
    return dataset


def _class_folders_as_tables(root: Path) -> list[Table]:
    """Returns a table for each split, with the columns `path` and `folder`."""
    splits = folders.find_images(root)
    classes, numbers = folders.number_classes(splits)
    tables = []
    for split, files in splits.items():
        starts = {folder: folder.relative_to(root) for folder in files}
        paths = (f"{starts[x]}/{os.fsdecode(name)}" for x in files for name in files[x].tolist())
        images = to_text([printable(path) for path in paths])
        labels = np.repeat([numbers[x] for x in files], [len(names) for names in files.values()])
        cells = {"path": images, FOLDER: to_text(pa.array(labels))}
        table = Table(root / FOLDER, cells, lambda row, x=images: x[row].as_py(), "path")  # type: ignore[misc]
        table.class_names = {FOLDER: classes}
        table.split = None if len(splits) == 1 and min(files).parent == root else split
        tables.append(table)
    return tables


def _useful_columns(
    side: Table, address: Address, needs_splits: bool, labels_cover_all: bool
) -> dict[str, Text]:
    """Returns a side table's columns that may hold groups or, if those are needed, splits.

    Unless the labels cover all splits, they are for training, and a `test.csv` is of other images.
    """
    keys = {fold(key or "") for key in (address.group_column, address.split_column)}
    headings = [heading for heading in side.columns if fold(heading) in keys]
    if not address.group_column:
        others = [heading for heading in side.columns if heading != side.image_column]
        headings += [x for x in others if groups.may_be_groups(x, side.columns[x])]
    if needs_splits:
        if splits := split_columns.choose(side, address):
            headings += splits
        elif side.split and (labels_cover_all or side.split == "validation"):
            listed = pa.repeat(side.split, len(side))
            return {heading: side.columns[heading] for heading in headings} | {_SPLIT: listed}
        elif not address.split_column:
            headings += split_columns.doubtful(side)
    return {heading: side.columns[heading] for heading in headings}


def _join_on_files(
    heading: str, sources: list[_SideColumn], labelled_files: list[np.ndarray], lookup: ImageLookup
) -> list[Text]:
    """Returns a side column for each labelled table, or [] if it says nothing of their images."""
    files = np.concatenate([source.files for source in sources])
    text = pa.concat_arrays([*(source.text for source in sources), to_text([""])])
    # `MISSING`, and any file that has no row, leads to the blank cell at the end of `text`.
    row_of = np.full(len(lookup.names) + 1, len(files))
    row_of[files] = np.arange(len(files))
    row_of[MISSING] = len(files)
    differs = to_mask(pc.not_equal(text.take(row_of[files]), text[:-1]))
    differs &= np.isin(files, np.concatenate(labelled_files)) & (files != MISSING)
    if differs.any() and (groups.names_group(heading) or not groups.may_be_groups(heading, text)):
        image = lookup.paths(files[differs][:1])[0].as_py()
        tables = " and ".join(str(source.table.path) for source in sources[:3])
        raise UserError(f"The image {image} has more than one {heading} in {tables}; keep one.")
    texts = [text.take(row_of[numbers]) for numbers in labelled_files]
    values = {value for column in texts for value in column.unique().to_pylist()}
    if not sources[0].table.heading(heading):  # The tables' own names gave the splits.
        if values.isdisjoint(_SCORED):
            return []
        rest = "unlisted" if "train" in values else "train"
        texts = [pc.if_else(pc.equal(column, ""), rest, column) for column in texts]
    elif values == {""}:
        return []
    _LOG.info("Each image's %s is taken from %s.", heading, sources[0].table.path)
    return texts
