"""Takes splits and groups from tables that don't give the labels.

Examples are a `splits.csv` beside `labels.csv`, and a `test.txt` or a `metadata.csv` with a
`patient_id` beside class folders. Their rows are matched to the labelled ones by their files.
"""

import collections
import dataclasses
import logging
import os

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vit_jax.data.layouts.class_folders import folders
from vit_jax.data.layouts.tables import assembly, columns, groups, split_columns
from vit_jax.data.layouts.tables.files import MISSING
from vit_jax.data.layouts.tables.lists import FOLDER
from vit_jax.data.layouts.tables.sheet import Sheet, Text, is_none, mask, text_of
from vit_jax.data.layouts.tables.survey import Part, Survey, Tables
from vit_jax.data.source import Address, Dataset
from vit_jax.errors import UserError
from vit_jax.names import fold, printable

_LOG = logging.getLogger(__name__)

_SCORED = ("test", "validation")
_LISTED_IN = "split"  # The heading that is given to the splits that the tables' names say.


def joined(seen: Survey, address: Address) -> Survey:
    """Returns the survey with the splits and groups that its side tables have for its images."""
    first = seen.parts[0]
    needs_splits = not (seen.columns.splits or any(x.split in _SCORED for x in seen.parts))
    offers = collections.defaultdict(list)
    for side in () if first.sheet.stored else seen.sides:
        offered = _offered(side, address, needs_splits, first.split is None)
        if offered := {x: text for x, text in offered.items() if not first.sheet.heading(x)}:
            files = _files_of(seen, side)
            for heading, text in offered.items():
                offers[heading].append((side, files, text))
    if offers:
        own = [_files_of(seen, part) for part in seen.parts]
        added = {heading: _column(seen, heading, offers[heading], own) for heading in offers}
        parts = []
        for number, part in enumerate(seen.parts):
            new = {heading: texts[number] for heading, texts in added.items() if texts}
            sheet = dataclasses.replace(part.sheet, columns=part.sheet.columns | new)
            parts.append(part._replace(sheet=sheet))
        seen = seen._replace(parts=parts)
        if added.get(_LISTED_IN) and is_none(address.split_column):
            address = address._replace(split_column=_LISTED_IN)
    return seen._replace(columns=columns.with_keys(seen.parts[0].sheet, seen.columns, address))


def class_folders_with(tables: Tables, address: Address) -> Dataset | None:
    """Returns class folders with their side tables' splits and groups, or None if they add none."""
    has_keys = any((address.label_column, address.split_column, address.group_column))
    if not (has_keys or any(_offered(x, address, True, True) for x in tables.parts)):
        return None
    found = folders.find_images(tables.root)
    classes, numbers = folders.number_classes(found)
    parts = []
    for split, files in found.items():
        places = {folder: folder.relative_to(tables.root) for folder in files}
        paths = (f"{places[x]}/{os.fsdecode(name)}" for x in files for name in files[x].tolist())
        images = text_of([*map(printable, paths)])
        labels = np.repeat([numbers[x] for x in files], [*map(len, files.values())])
        named = {"": images, FOLDER: text_of(pa.array(labels))}
        sheet = Sheet(tables.root / FOLDER, named, lambda row, x=images: x[row].as_py())  # type: ignore[misc]
        sheet.class_names = {FOLDER: classes}
        is_whole = len(found) == 1 and len(min(places.values()).parts) == 1
        parts.append(Part(sheet, "", None if is_whole else split))
    roles = columns.Columns("", (FOLDER,), (), None, True)
    seen = joined(Survey(tables.root, parts, [], tables.parts, roles, tables.files), address)
    if not has_keys and len(seen.parts[0].sheet.columns) == len(parts[0].sheet.columns):
        return None
    dataset = assembly.assemble(seen, address._replace(problem="single_label"))
    dataset.layout, dataset.ordered = folders.FolderDataset.layout, folders.FolderDataset.ordered
    return dataset


def _offered(side: Part, address: Address, needs_splits: bool, is_whole: bool) -> dict[str, Text]:
    """Returns a side table's columns that may hold groups or, if those are needed, splits.

    Unless the labelled table `is_whole`, it is for training, and a `test.csv` is of other images.
    """
    sheet, keys = side.sheet, {fold(x or "") for x in (address.group_column, address.split_column)}
    headings = [x for x in sheet.columns if fold(x) in keys]
    if not address.group_column:
        others = [x for x in sheet.columns if x != side.image]
        headings += [x for x in others if groups.may_be_groups(x, sheet.columns[x])]
    if needs_splits:
        if splits := split_columns.choose(sheet, address):
            headings += splits
        elif side.split and (is_whole or side.split == "validation"):
            listed = pa.repeat(side.split, len(sheet))
            return {x: sheet.columns[x] for x in headings} | {_LISTED_IN: listed}
        elif not address.split_column:
            headings += split_columns.doubtful(sheet)
    return {heading: sheet.columns[heading] for heading in headings}


def _files_of(seen: Survey, part: Part) -> np.ndarray:
    return seen.files.find(part.sheet.columns[part.image], seen.homes(part.sheet), part.split)


def _column(
    seen: Survey, heading: str, offers: list[tuple[Part, np.ndarray, Text]], own: list[np.ndarray]
) -> list[Text]:
    """Returns a side column for each labelled table, or none if it says nothing of their images."""
    files = np.concatenate([files for _, files, _ in offers])
    text = pa.concat_arrays([*(text for _, _, text in offers), text_of([""])])
    row_of = np.full(len(seen.files.names) + 1, len(files))  # The last place is for `MISSING`.
    row_of[files] = np.arange(len(files))
    row_of[MISSING] = len(files)
    differs = mask(pc.not_equal(text.take(row_of[files]), text[:-1]))
    differs &= np.isin(files, np.concatenate(own)) & (files != MISSING)
    source = offers[0][0].sheet
    if differs.any() and (groups.names_group(heading) or not groups.may_be_groups(heading, text)):
        image = seen.files.paths(files[differs][:1])[0].as_py()
        tables = " and ".join(str(side.sheet.path) for side, _, _ in offers[:3])
        raise UserError(f"The image {image} has more than one {heading} in {tables}; keep one.")
    texts = [text.take(row_of[x]) for x in own]
    values = {value for x in texts for value in x.unique().to_pylist()}
    if not source.heading(heading):  # The tables' own names gave the splits.
        if values.isdisjoint(_SCORED):
            return []
        rest = "unlisted" if "train" in values else "train"
        texts = [pc.if_else(pc.equal(x, ""), rest, x) for x in texts]
    elif values == {""}:
        return []
    _LOG.info("Each image's %s is taken from %s.", heading, source.path)
    return texts
