"""Reading a folder's tables, and settling which of them hold the labels of which split."""

import collections
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vit_jax.data.folder_names import is_packaging, split_in
from vit_jax.data.source import Address
from vit_jax.data.tables import columns as choosing
from vit_jax.data.tables import delimited, finding, lists, parquet, tars
from vit_jax.data.tables.columns import Columns
from vit_jax.data.tables.files import MISSING, Files
from vit_jax.data.tables.finding import NoLabelsError
from vit_jax.data.tables.sheet import Sheet, text_of
from vit_jax.errors import UserError, abridged

_LOG = logging.getLogger(__name__)


class Part(NamedTuple):
    """A table, its column of images, and the split that its path names."""

    sheet: Sheet
    image: str
    split: str | None


class Survey(NamedTuple):
    """The tables with labels, the first of which settled the columns, and those without."""

    root: Path
    parts: list[Part]
    unlabelled: list[Part]
    columns: Columns
    files: Files

    def homes(self, sheet: Sheet) -> list[Path]:
        """The folders that a table's paths may start from."""
        return _homes(sheet, self.root, self.files)


def survey(root: Path, paths: Sequence[Path], address: Address) -> Survey:
    """Tables that name no images, such as a list of the classes, are passed over."""
    files, scratch = Files(_image_folder(root, address)), parquet.Scratch()
    parts, others, failures = [], [], []
    for path in paths:
        split = split_in(str(path.relative_to(root)))
        try:
            sheet = _read(path, root, address, scratch)
        except UserError as error:
            if split or not path.name.lower().endswith((".csv", ".tsv")) or is_packaging(path.stem):
                raise
            failures.append(error)
            continue

        def are_files(names: object, sheet: Sheet = sheet, split: str | None = split) -> bool:
            return bool((files.find(names, _homes(sheet, root, files), split) != MISSING).any())

        if len(sheet) and (image := choosing.image_column(sheet, address, are_files)):
            if re.search(r"\d", image) and are_files(text_of([image])):
                raise UserError(f"{path} has no header; add a first line such as image,label.")
            parts.append(Part(sheet, image, split))
        else:
            others.append(sheet)
    if not parts:
        others.sort(key=lambda sheet: split_in(sheet.path.name) != "train")
        raise failures[0] if failures else _no_images(root, others, address)
    for failure in failures:
        _LOG.warning("Passed over: %s", failure)
    for sheet in others:
        if split_in(str(sheet.path.relative_to(root))):
            _LOG.warning("Passed over %s, which names no images that are there.", sheet.path)
    return _settled(root, parts, files, address)


def _settled(root: Path, parts: list[Part], files: Files, address: Address) -> Survey:
    """The training table decides the columns, since one for testing may lack the labels'."""
    order = {"train": 0, None: 1}
    parts.sort(key=lambda part: order.get(part.split, 2))
    columns = None
    failures: list[UserError] = []
    for part in parts:
        if failures and order.get(part.split, 2) > 1:
            break
        try:
            chosen = choosing.choose(part.sheet, part.image, address)
        except UserError as error:
            failures.append(error)
            continue
        if chosen.labels and (not failures or chosen.is_marked):
            columns = chosen
            break
    if columns is None:
        if failures:
            raise failures[0]
        what = "an example needs a .cls, .json or .txt" if parts[0].sheet.stored else "add them"
        raise NoLabelsError(f"{parts[0].sheet.path} has images but no labels; {what}.")
    are_roboflows = all(part.sheet.path.name.lower() == "_classes.csv" for part in parts)
    if are_roboflows and not address.label_column:  # Each may list only its own classes.
        every = (x for part in parts for x in part.sheet.columns if x != part.image)
        columns = columns._replace(labels=tuple(dict.fromkeys(every)))

    labelled = [x for x in parts if any(map(x.sheet.heading, columns.labels))]
    unlabelled = [x for x in parts if x.split not in {part.split for part in labelled}]
    for part in parts:
        if part not in labelled and part not in unlabelled:
            _LOG.warning("Passed over %s, which has no %s.", part.sheet.path, columns.labels[0])
    if any(part.split == "train" for part in labelled):
        for part in (part for part in labelled if part.split is None):
            _LOG.warning("Passed over %s, as there is a table for each split.", part.sheet.path)
        labelled = [part for part in labelled if part.split]
    families: dict[str | None, dict[str, str]] = collections.defaultdict(dict)
    for part in labelled:
        family = re.sub(r"-[0-9a-f]{16}\b|\d+", "", str(part.sheet.path.relative_to(root)).lower())
        families[part.split].setdefault(family, str(part.sheet.path))
    for split, alike in families.items():
        if len(alike) > 1:
            raise UserError(
                f"The labels{f' of {split}' if split else ''} may be in any of "
                f"{abridged([*alike.values()])}; set dataset to one, or move the others."
            )
    return Survey(root, labelled, unlabelled, columns, files)


def _read(path: Path, root: Path, address: Address, scratch: parquet.Scratch) -> Sheet:
    name = path.name.lower()
    if name.endswith((".csv", ".tsv")):
        return delimited.read(path)
    if name.endswith(finding.TABLES):
        return parquet.read(path, address.image_column, scratch)
    sheet = lists.read(path) if name.endswith(".txt") else tars.read(path, address.image_column)
    column = next((x for x in ("cls", "label") if x in sheet.columns), None)
    if column and (names := lists.class_names(path.parent, root)):
        sheet.class_names = {column: names}
    return sheet


def _image_folder(root: Path, address: Address) -> Path:
    if not address.image_folder:
        return root
    given = Path(address.image_folder).expanduser()
    if not (folder := next((x for x in (root / given, given) if x.is_dir()), None)):
        raise UserError(f"The image_folder {given} is not a folder, here or in {root}.")
    return folder


def _homes(sheet: Sheet, root: Path, files: Files) -> list[Path]:
    return [sheet.path.parent, root] if files.root == root else [files.root]


def _starts(folder: str) -> list[str]:
    parts = folder.split("/")
    return ["/".join(parts[:depth]) + "/" for depth in (1, 2)]


def _no_images(root: Path, sheets: Sequence[Sheet], address: Address) -> UserError:
    sheet = sheets[0]
    if not len(sheet):
        return NoLabelsError(f"{sheet.path} lists no images.")
    if address.image_column:
        return choosing.no_such_column(sheet, address.image_column, "image_column")
    return NoLabelsError(
        f"None of the columns of {sheet.path} ({abridged([*sheet.columns], 12)}) names images "
        f"under {root}; set image_column, and image_folder if they are elsewhere."
    )
