"""Decides whether the labels come from a table, or from the folders that its images lie in."""

from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from vit_jax.data.damage import UnreachableError
from vit_jax.data.layouts.class_folders.folder_checks import LinkGuard
from vit_jax.data.layouts.folder_names import SPLIT_NAMES, is_packaging, words
from vit_jax.data.layouts.tables import finding
from vit_jax.data.layouts.tables.image_lookup import MISSING
from vit_jax.data.layouts.tables.selection import Selection
from vit_jax.data.layouts.tables.table import Table, factorize, is_missing, to_mask, to_text
from vit_jax.data.source import Address
from vit_jax.errors import UserError
from vit_jax.names import fold, printable


def prefers_table(selected: Selection, folders: list[Path], address: Address) -> bool:
    """Returns whether the table gives the labels, when no key says so.

    1. If the folders can't be the images' classes, the table does.
    2. If the table only describes the images, or says just what the folders say, the folders do.
    3. Otherwise they disagree, and an error asks for `label_column`.
    """
    table, roles = selected.labelled[0], selected.roles
    names = {fold(folder.name) for folder in folders}
    # If a key already points to the table, it is read wherever the folders would do no better.
    has_keys = bool(address.split_column or address.group_column)
    if not finding.may_be_classes(folders):
        return True
    if len(names) < 2:
        columns = [table.columns[x] for x in roles.labels if x in table.columns]
        return has_keys or any(len(column.unique()) > 1 for column in columns)

    pairs = _labels_and_folders(selected, folders)
    labels, used_folders = {label for label, _ in pairs}, {folder for _, folder in pairs}
    if pairs and all(map(is_packaging, used_folders)):
        return True
    names_folders = not names.isdisjoint(labels)
    if not (pairs and roles.are_explicit):
        return False
    if not (names_folders or has_keys or _is_table_of_labels(table.path, roles.labels)):
        return False
    if not names_folders and (len(labels) == 1 or len(used_folders) == 1):
        return has_keys or len(labels) > 1  # One of the two tells no images apart.

    # They agree if labels and folders pair off, and no label is the name of another folder.
    folder_of, label_of = {name: name for name in names}, dict[str, str]()
    for (label, folder), row in pairs.items():
        if names_folders and not folder:
            continue
        expected = label_of.setdefault(folder, label), folder_of.setdefault(label, folder)
        if expected != (label, folder):
            column = ",".join(roles.labels)
            raise UserError(
                f"The column {column} and the images' folders give different classes, as on "
                f"{table.locate(row)}. Set label_column={column} to take the labels from the "
                "table, or label_column=folder to take them from the folders."
            )
    return has_keys


def _labels_and_folders(selected: Selection, folders: list[Path]) -> dict[tuple[str, str], int]:
    """Maps each pair of a label and a class folder's name to a row that has both.

    Rows with no label or no image file are left out. Outside the class folders, the name is "".
    """
    table, lookup = selected.labelled[0], selected.lookup
    if table.read_image:
        return {}
    try:
        files = lookup.find(table)
    except UnreachableError:
        raise
    except UserError:  # The names fit several files, so they say nothing of the folders.
        return {}
    columns = [table.columns[x] for x in selected.roles.labels if x in table.columns]
    labels = pc.binary_join_element_wise(*columns, ",")
    is_blank = is_missing(labels) | to_mask(pc.equal(labels, "-1"))
    rows = np.flatnonzero((files != MISSING) & ~is_blank)

    names = {folder.relative_to(selected.root).parts: fold(folder.name) for folder in folders}
    paths = (tuple(folder.split("/")) for folder in lookup.folders)
    class_of = [names.get(path[:1]) or names.get(path[:2], "") for path in paths]
    (values, codes), folder_of = factorize(labels), lookup.folder_of
    _, firsts = np.unique([codes[rows], folder_of[files[rows]]], axis=1, return_index=True)
    return {
        (fold(values[codes[row]]), class_of[folder_of[files[row]]]): row
        for row in rows[firsts].tolist()
    }


def _is_table_of_labels(path: Path, label_columns: tuple[str, ...]) -> bool:
    """Returns whether a table's name promises labels. In `metadata`, flags and tags are none."""
    if "metadata" in words(path.stem):
        return len(label_columns) == 1 and not fold(label_columns[0]).startswith(("cat", "tag"))
    return finding.is_named_for_labels(path)


def add_class_folders(selected: Selection, folders: list[Path], address: Address) -> Selection:
    """Adds the class folders of the splits that have no table, as Tiny ImageNet's `train`."""
    first, (label, *more) = selected.labelled[0], selected.roles.labels
    covered = {table.split for table in selected.labelled}
    is_single_label = not more and address.problem in (None, "single_label")
    if not is_single_label or covered & {"train", None} or first.read_image or address.image_folder:
        return selected
    splits = {x: SPLIT_NAMES.get(fold(x.parent.name)) for x in folders if x.parent != selected.root}
    classes = {folder.name for folder, split in splits.items() if split == "train"}
    if classes.isdisjoint(first.columns[first.heading(label) or label].unique().to_pylist()):
        return selected
    guard, tables = LinkGuard(selected.root), list(selected.labelled)
    for folder, split in splits.items():
        if split not in covered and folder.name in classes:
            start = folder.relative_to(selected.root)
            paths = [printable(f"{start}/{name}") for name in guard.names_under(folder)]
            columns = {
                "path": to_text(paths),
                label: to_text([printable(folder.name)] * len(paths)),
            }
            tables.append(Table(folder, columns, lambda _, x=folder: str(x), "path", split))  # type: ignore[misc]
    return selected._replace(labelled=tables)
