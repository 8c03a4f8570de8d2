"""Reading a folder's tables, and settling which of them hold the labels of which split."""

import collections
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow.compute as pc

from vit_jax.data.damage import UnreachableError
from vit_jax.data.layouts.folder_names import is_packaging, rarer_split, split_in
from vit_jax.data.layouts.listing import has_image_ending
from vit_jax.data.layouts.tables import columns as choosing
from vit_jax.data.layouts.tables import (
    delimited,
    finding,
    groups,
    labels,
    lists,
    parquet,
    records,
    tars,
)
from vit_jax.data.layouts.tables.columns import Columns
from vit_jax.data.layouts.tables.files import MISSING, Files
from vit_jax.data.layouts.tables.finding import NoLabelsError
from vit_jax.data.layouts.tables.sheet import (
    Sheet,
    Text,
    is_missing,
    is_roboflows,
    reading,
    text_of,
)
from vit_jax.data.source import Address
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold

_LOG = logging.getLogger(__name__)


class Part(NamedTuple):
    """A table, its column of images, and the split that its path names."""

    sheet: Sheet
    image: str
    split: str | None


class Tables(NamedTuple):
    """A folder's tables as they were read.

    Attributes:
      parts: those that name images.
      others: those that don't, such as a list of the classes.
      failures: why each of the rest could not be read.
    """

    root: Path
    parts: list[Part]
    others: list[Sheet]
    failures: dict[Path, UserError]
    files: Files


class Survey(NamedTuple):
    """The tables of a data set, by their roles.

    Attributes:
      parts: those with labels, the first of which settled the columns.
      unlabelled: those of the splits that have no labels.
      sides: all that give no labels. They may still give splits or groups.
    """

    root: Path
    parts: list[Part]
    unlabelled: list[Part]
    sides: list[Part]
    columns: Columns
    files: Files

    def homes(self, sheet: Sheet) -> list[Path]:
        """The folders that a table's paths may start from."""
        return _homes(sheet, self.root, self.files)


def read_tables(root: Path, paths: Sequence[Path], address: Address) -> Tables:
    """Reads the files, and finds each one's column of images."""
    tables = Tables(root, [], [], {}, Files(_image_folder(root, address)))
    scratch = parquet.Scratch()
    splits = {path: split_in(str(path.relative_to(root))) for path in paths}
    taken = {*splits.values()}
    for path, split in splits.items():
        if not split and "train" in taken:
            split = rarer_split(str(path.relative_to(root)), taken)
        try:
            sheet = _read(path, root, address, scratch)
            if image := _image_column(tables, sheet, split, address):
                tables.parts.append(Part(sheet, image, split))
            else:
                tables.others.append(sheet)
        except UnreachableError:
            raise
        except UserError as error:
            tables.failures[path] = error
    return tables


def survey(tables: Tables, address: Address) -> Survey:
    """Settles which tables hold the labels of which split."""
    root, parts = tables.root, sorted(tables.parts, key=_rank)
    for path, failure in tables.failures.items():
        is_text = path.name.lower().endswith((".csv", ".tsv"))
        is_named = split_in(str(path.relative_to(root))) or is_packaging(path.stem)
        if is_named or not (is_text and parts):
            raise failure
    if not parts:
        others = sorted(tables.others, key=lambda sheet: split_in(sheet.path.name) != "train")
        raise _no_images(root, others, address)
    pass_over_failures(tables)
    columns = _columns(parts, address)
    if all(is_roboflows(part.sheet) for part in parts) and not address.label_column:
        every: dict[str, str] = {}  # Each file may list only its own classes.
        for sheet, image, _ in parts:
            every |= {fold(x): x for x in sheet.columns if x != image and fold(x) not in every}
        columns = columns._replace(labels=tuple(every.values()))

    labelled = [x for x in parts if any(map(x.sheet.heading, columns.labels))]
    if any(part.split == "train" for part in labelled):
        labelled = [part for part in labelled if part.split]
    read, covered = {x.sheet for x in labelled}, {x.split for x in labelled}
    sides = [part for part in parts if part.sheet not in read]
    unlabelled = [part for part in sides if part.split and part.split not in covered]
    _refuse_lost_splits(tables, labelled, unlabelled, columns)
    for part in (part for part in sides if part not in unlabelled):
        _LOG.info("No labels are taken from %s.", part.sheet.path)
    _require_one_series(root, labelled, is_one_file=address.path.is_file())
    return Survey(root, labelled, unlabelled, sides, columns, tables.files)


def pass_over_failures(tables: Tables) -> None:
    """Reports the tables that can't be read, and refuses one that may bear on the images."""
    for path, failure in tables.failures.items():
        with reading(path), path.open("rb") as stream:
            start = stream.read(1 << 16).replace(b"\0", b"").decode("latin-1")
        headings = re.split(r"[,;|\t]", start.partition("\n")[0])
        is_telling = finding.is_named_for_labels(path) or any(
            groups.names_group(x) or "split" in x.lower() for x in headings
        )
        if is_telling and any(map(has_image_ending, re.split(r'[\s,;|"]', start))):
            raise failure
        _LOG.warning("Passed over: %s", failure)


def _image_column(tables: Tables, sheet: Sheet, split: str | None, address: Address) -> str | None:
    def are_files(names: Text) -> bool:
        homes = _homes(sheet, tables.root, tables.files)
        return bool((tables.files.find(names, homes, split) != MISSING).any())

    try:
        image = choosing.image_column(sheet, address, are_files) if len(sheet) else None
    except UserError as error:
        if split != "test" or isinstance(error, UnreachableError):
            raise
        return None  # If it has labels, `_refuse_lost_splits` says so.
    is_bare = image and not has_image_ending(sheet.columns[image][0].as_py())
    if image and is_bare and re.search(r"\d", image) and are_files(text_of([image])):
        raise UserError(f"{sheet.path} has no header; add a first line such as image,label.")
    return image


def _refuse_lost_splits(
    tables: Tables, labelled: list[Part], unlabelled: list[Part], columns: Columns
) -> None:
    """Refuses a split's table that has labels and would not be read."""
    covered, label = {part.split for part in labelled}, columns.labels[0]
    for sheet in tables.others:
        split = split_in(str(sheet.path.relative_to(tables.root)))
        if split and split not in covered and len(sheet) and sheet.heading(label):
            raise UserError(
                f"{sheet.path} has labels, but none of its columns plainly names images that are "
                f"under {tables.files.root}. Set image_column, add the images, or move the table."
            )
    first = labelled[0].sheet
    for sheet, image, _ in unlabelled:
        for name in (x for x in sheet.columns if x not in (image, lists.FOLDER)):
            values = pc.unique(sheet.columns[name].filter(~is_missing(sheet.columns[name])))
            own = first.columns.get(label, text_of([]))
            is_alike = labels.names_labels(name) or pc.all(pc.is_in(values, own)).as_py()
            if len(values) and is_alike and not first.heading(name):
                raise UserError(
                    f"{first.path} has its labels in {label}, and {sheet.path} seems to have its "
                    f"own in {name}. Give the two columns the same heading."
                )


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
            name = "" if is_roboflows(part.sheet) else repr(sorted(map(fold, chosen.labels)))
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


def _require_one_series(root: Path, parts: list[Part], *, is_one_file: bool) -> None:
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
        count = re.search(r"-of-(\d+)", paths[0].name)
        if count and int(count[1]) > len(paths) and not is_one_file:
            raise UserError(
                f"Only {len(paths)} of the {int(count[1])} shards like {paths[0]} are there. Fetch "
                f"the others or, to use only these, remove {count[0]} from their names."
            )


def _read(path: Path, root: Path, address: Address, scratch: parquet.Scratch) -> Sheet:
    name = path.name.lower()
    if name.endswith((".csv", ".tsv")):
        return delimited.read(path)
    if name.endswith(".jsonl"):
        return records.read(path)
    if name.endswith(finding.TABLES):
        return parquet.read(path, address.image_column, scratch)
    sheet = lists.read(path) if name.endswith(".txt") else tars.read(path, address.image_column)
    numbered = [x for x in sheet.columns if x.rpartition(".")[2] in ("cls", "cls2")]
    numbered = numbered or [x for x in sheet.columns if x == "label"]
    if numbered and (names := lists.class_names(path.parent, root)):
        if len(numbered) > 1 and address.label_column:
            raise UserError(
                f"The classes.txt beside {path} may name the numbers of any of "
                f"{abridged(numbered)}. Move it, or pack one .cls file for each example."
            )
        sheet.class_names = dict.fromkeys(numbered, names)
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
