"""Reads a folder's tables, and selects those that hold the labels of each split."""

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
from vit_jax.data.layouts.tables import columns, finding, labels, parquet, tars, text_formats
from vit_jax.data.layouts.tables.finding import NoLabelsError
from vit_jax.data.layouts.tables.groups import names_group
from vit_jax.data.layouts.tables.image_lookup import ImageLookup
from vit_jax.data.layouts.tables.table import FOLDER, Table, is_missing, to_text
from vit_jax.data.source import Address
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold

_LOG = logging.getLogger(__name__)


class Tables(NamedTuple):
    """A folder's tables as they were read. `failures` has the errors of those that could not be."""

    root: Path
    lookup: ImageLookup
    with_images: list[Table]
    without_images: list[Table]
    failures: dict[Path, UserError]


class Selection(NamedTuple):
    """The tables of a data set.

    Attributes:
      labelled: the tables that give labels, with the one for training first.
      sides: the other tables of images, which may still give splits or groups.
      roles: which columns of the labelled tables hold what.
    """

    root: Path
    lookup: ImageLookup
    labelled: list[Table]
    sides: list[Table]
    roles: columns.Roles

    def unlabelled(self) -> list[Table]:
        """Returns the tables of the splits that have no labels, such as Kaggle's `test.csv`."""
        covered = {table.split for table in self.labelled}
        return [table for table in self.sides if table.split and table.split not in covered]


def read_tables(root: Path, paths: Sequence[Path], address: Address) -> Tables:
    """Reads the files, and finds each one's split and its column of images."""
    tables = Tables(root, ImageLookup(root, address.image_folder), [], [], {})
    cache = parquet.RowGroupCache()
    splits = {path: split_in(str(path.relative_to(root))) for path in paths}
    named_splits = set(splits.values())
    for path, split in splits.items():
        if not split and "train" in named_splits:
            split = rarer_split(str(path.relative_to(root)), named_splits)
        try:
            table = _read_table(path, root, address, cache)
            table.split = split
            table.image_column = columns.find_image_column(table, address, tables.lookup)
            (tables.with_images if table.image_column else tables.without_images).append(table)
        except UnreachableError:
            raise
        except UserError as error:
            tables.failures[path] = error
    return tables


def _read_table(path: Path, root: Path, address: Address, cache: parquet.RowGroupCache) -> Table:
    name = path.name.lower()
    if name.endswith(finding.CSV):
        return text_formats.read_csv(path)
    if name.endswith(".jsonl"):
        return text_formats.read_json_lines(path)
    if name.endswith(finding.PARQUET):
        return parquet.read(path, address.image_column, cache)
    is_list = name.endswith(".txt")
    table = text_formats.read_list(path) if is_list else tars.read(path, address.image_column)
    numbered = [x for x in table.columns if x.rpartition(".")[2] in ("cls", "cls2")]
    numbered = numbered or [x for x in table.columns if x == "label"]
    if numbered and (names := text_formats.read_class_names(path.parent, root)):
        if len(numbered) > 1 and address.label_column:
            raise UserError(
                f"The classes.txt beside {path} may name the numbers of any of "
                f"{abridged(numbered)}. Move it, or pack one .cls file for each example."
            )
        table.class_names = dict.fromkeys(numbered, names)
    return table


def select_tables(tables: Tables, address: Address) -> Selection:
    """Selects the tables with labels. It raises `NoLabelsError` if there are none."""
    root, candidates = tables.root, sorted(tables.with_images, key=_split_rank)
    for path, failure in tables.failures.items():
        is_named = split_in(str(path.relative_to(root))) or is_packaging(path.stem)
        if is_named or not candidates or not path.name.lower().endswith(finding.CSV):
            raise failure
    if not candidates:
        raise _no_images_error(tables, address)
    report_failures(tables)
    roles = _choose_roles(candidates, address)
    if all(table.is_roboflow for table in candidates) and not address.label_column:
        classes: dict[str, str] = {}  # Each of Roboflow's files may list only its own classes.
        for table in candidates:
            headings = [x for x in table.columns if x != table.image_column]
            classes |= {fold(x): x for x in headings if fold(x) not in classes}
        roles = roles._replace(labels=tuple(classes.values()))

    labelled = [table for table in candidates if any(map(table.heading, roles.labels))]
    if any(table.split == "train" for table in labelled):
        labelled = [table for table in labelled if table.split]
    sides = [table for table in candidates if table not in labelled]
    selected = Selection(root, tables.lookup, labelled, sides, roles)
    _refuse_lost_splits(selected, tables.without_images)
    for table in sides:
        _LOG.info("No labels are taken from %s.", table.path)
    _require_one_series(root, labelled, is_one_file=address.path.is_file())
    return selected


def report_failures(tables: Tables) -> None:
    """Logs the unreadable tables, and refuses one that may hold labels, splits or groups."""
    for path, failure in tables.failures.items():
        start = finding.read_start(path).decode("latin-1")
        headings = re.split(r"[,;|\t]", start.partition("\n")[0])
        may_matter = finding.is_named_for_labels(path) or any(
            names_group(heading) or "split" in heading.lower() for heading in headings
        )
        if may_matter and any(map(has_image_ending, re.split(r'[\s,;|"]', start))):
            raise failure
        _LOG.warning("Passed over: %s", failure)


def _no_images_error(tables: Tables, address: Address) -> UserError:
    table = min(tables.without_images, key=lambda x: split_in(x.path.name) != "train")
    if not len(table):
        return NoLabelsError(f"{table.path} lists no images.")
    if address.image_column:
        return columns.no_such_column(table, address.image_column, "image_column")
    return NoLabelsError(
        f"None of the columns of {table.path} ({abridged(list(table.columns), 12)}) names images "
        f"under {tables.root}; set image_column, and image_folder if they are elsewhere."
    )


def _split_rank(table: Table) -> int:
    """Orders the tables for training first, then those of no split, and the scored ones last."""
    return {"train": 0, None: 1}.get(table.split, 2)


def _choose_roles(tables: list[Table], address: Address) -> columns.Roles:
    """Returns the roles of the table with the best claim to hold the labels.

    A column of labels beats the images' folders. Next, a table for training beats one for scoring,
    which may lack the labels. Last, a heading such as `label` beats any other. A tie is an error.
    """
    failures: list[UserError] = []
    claims: dict[tuple[bool, int, bool], dict[str, tuple[columns.Roles, Path]]] = {}
    for table in sorted(tables, key=lambda table: (_split_rank(table), -len(table))):
        rank = _split_rank(table)
        is_beaten = claims and min(claims) < (False, rank)
        if is_beaten or (rank > 1 and failures):
            break
        try:
            roles = columns.choose_roles(table, address)
        except UserError as error:
            failures.append(error)
            continue
        if roles.labels:
            weakness = roles.labels == (FOLDER,), rank, not roles.are_explicit
            headings = "" if table.is_roboflow else repr(sorted(map(fold, roles.labels)))
            claims.setdefault(weakness, {}).setdefault(headings, (roles, table.path))
    if not claims and not failures:
        advice = "an example needs a .cls, .json or .txt" if tables[0].read_image else "add them"
        raise NoLabelsError(f"{tables[0].path} has images but no labels; {advice}.")
    best = list(claims[min(claims)].values()) if claims else []
    if failures and not (best and best[0][0].are_explicit):
        raise failures[0]
    if len(best) > 1:
        places = abridged([f"{abridged(roles.labels, 2)} of {path}" for roles, path in best])
        raise UserError(f"The labels may be in any of {places}; set label_column.")
    return best[0][0]


def _refuse_lost_splits(selected: Selection, without_images: list[Table]) -> None:
    """Refuses a split's table that has labels and would not be read."""
    first, label, root = selected.labelled[0], selected.roles.labels[0], selected.lookup.root
    covered = {table.split for table in selected.labelled}
    for table in without_images:
        split = split_in(str(table.path.relative_to(selected.root)))
        if split and split not in covered and len(table) and table.heading(label):
            raise UserError(
                f"{table.path} has labels, but none of its columns plainly names images that are "
                f"under {root}. Set image_column, add the images, or move the table."
            )
    known_labels = first.columns.get(label, to_text([]))
    for table in selected.unlabelled():
        for heading, column in table.columns.items():
            if heading in (table.image_column, FOLDER) or first.heading(heading):
                continue
            values = column.filter(~is_missing(column)).unique()
            are_known = pc.all(pc.is_in(values, known_labels)).as_py()
            if len(values) and (labels.names_labels(heading) or are_known):
                raise UserError(
                    f"{first.path} has its labels in {label}, and {table.path} seems to have its "
                    f"own in {heading}. Give the two columns the same heading."
                )


def _require_one_series(root: Path, tables: list[Table], *, is_one_file: bool) -> None:
    """Requires a split's tables to be one whole series, whose paths differ only in numbers."""
    series: dict[str | None, dict[str, list[Path]]] = collections.defaultdict(dict)
    for table in tables:
        # Shards must also share their folder, and the count in `train-00000-of-00008`.
        numbers = r"(?<!of-)(?<!\d)\d+(?!.*/)" if table.read_image else r"\d+"
        path = str(table.path.relative_to(root)).lower()
        pattern = re.sub(rf"-[0-9a-f]{{16}}\b|{numbers}", "", path)
        series[table.split].setdefault(pattern, []).append(table.path)
    for split, by_pattern in series.items():
        if len(by_pattern) > 1:
            raise UserError(
                f"The labels{f' of {split}' if split else ''} may be in any of "
                f"{abridged([str(paths[0]) for paths in by_pattern.values()])}; set dataset to "
                "one, or move the others."
            )
        [paths] = by_pattern.values()
        count = re.search(r"-of-(\d+)", paths[0].name)
        if count and int(count[1]) > len(paths) and not is_one_file:
            raise UserError(
                f"Only {len(paths)} of the {int(count[1])} shards like {paths[0]} are there. Fetch "
                f"the others or, to use only these, remove {count[0]} from their names."
            )
