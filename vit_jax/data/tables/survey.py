"""Reading a folder's tables, and settling which of them hold the labels of which split."""

import collections
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vit_jax.data.folder_names import is_packaging, split_in
from vit_jax.data.listing import has_image_ending
from vit_jax.data.source import Address
from vit_jax.data.tables import columns as choosing
from vit_jax.data.tables import delimited, finding, lists, parquet, records, tars
from vit_jax.data.tables.columns import Columns
from vit_jax.data.tables.files import MISSING, Files
from vit_jax.data.tables.finding import NoLabelsError
from vit_jax.data.tables.sheet import Sheet, text_of
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold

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

        try:
            image = choosing.image_column(sheet, address, are_files) if len(sheet) else None
        except UserError as error:
            if split != "test":
                raise
            failures.append(error)
            continue
        if image:
            is_bare = not has_image_ending(sheet.columns[image][0].as_py())
            if is_bare and re.search(r"\d", image) and are_files(text_of([image])):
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
    parts.sort(key=_rank)
    columns = _columns(parts, address)
    if (
        all(map(_is_roboflows, parts)) and not address.label_column
    ):  # Each may list only its own classes.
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
    _require_one_series(root, labelled)
    return Survey(root, labelled, unlabelled, columns, files)


def _rank(part: Part) -> int:
    return {"train": 0, None: 1}.get(part.split, 2)


def _columns(parts: list[Part], address: Address) -> Columns:
    """The training table decides, since one for testing may lack the labels."""
    failures: list[UserError] = []
    offers: dict[tuple[bool, int, bool], dict[str, tuple[Columns, str]]] = {}
    for part in sorted(parts, key=lambda x: (_rank(x), -len(x.sheet))):
        is_settled = offers and min(offers) < (False, _rank(part))
        if is_settled or (_rank(part) > 1 and failures):
            break
        try:
            chosen = choosing.choose(part.sheet, part.image, address)
        except UserError as error:
            failures.append(error)
            continue
        if chosen.labels:
            standing = chosen.labels == (lists.FOLDER,), _rank(part), not chosen.is_marked
            name = "" if _is_roboflows(part) else repr(sorted(map(fold, chosen.labels)))
            offers.setdefault(standing, {}).setdefault(name, (chosen, str(part.sheet.path)))
    if not offers and not failures:
        what = "an example needs a .cls, .json or .txt" if parts[0].sheet.stored else "add them"
        raise NoLabelsError(f"{parts[0].sheet.path} has images but no labels; {what}.")
    best = [*offers[min(offers)].values()] if offers else []
    if failures and not (best and best[0][0].is_marked):
        raise failures[0]
    if len(best) > 1:
        places = abridged([f"{abridged(x.labels, 2)} of {path}" for x, path in best])
        raise UserError(f"The labels may be in any of {places}; set label_column.")
    return best[0][0]


def _is_roboflows(part: Part) -> bool:
    return part.sheet.path.name.lower() == "_classes.csv"


def _require_one_series(root: Path, parts: list[Part]) -> None:
    """A split's tables differ only in their numbers. Shards also share their folder and count."""
    series: dict[str | None, dict[str, list[Path]]] = collections.defaultdict(dict)
    for sheet, _, split in parts:
        path = str(sheet.path.relative_to(root)).lower()
        numbers = r"(?<!of-)(?<!\d)\d+(?!.*/)" if sheet.stored else r"\d+"
        name = re.sub(rf"-[0-9a-f]{{16}}\b|{numbers}", "", path)
        series[split].setdefault(name, []).append(sheet.path)
    for split, alike in series.items():
        if len(alike) > 1:
            raise UserError(
                f"The labels{f' of {split}' if split else ''} may be in any of "
                f"{abridged([str(x[0]) for x in alike.values()])}; set dataset to one, or move "
                "the others."
            )
        [paths] = alike.values()
        if (count := re.search(r"-of-(\d+)", paths[0].name)) and int(count[1]) > len(paths):
            _LOG.warning("Only %d of the shards of %s are read.", len(paths), paths[0])


def _read(path: Path, root: Path, address: Address, scratch: parquet.Scratch) -> Sheet:
    name = path.name.lower()
    if name.endswith((".csv", ".tsv")):
        return delimited.read(path)
    if name.endswith(".jsonl"):
        return records.read(path)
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
