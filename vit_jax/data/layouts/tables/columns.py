"""Chooses the columns of images and labels. Where several fit, an error names the key to set."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow.compute as pc

from vit_jax.data.damage import UnreachableError
from vit_jax.data.layouts.folder_names import split_in, words
from vit_jax.data.layouts.list_files import MAX_CLASSES
from vit_jax.data.layouts.listing import has_image_ending
from vit_jax.data.layouts.tables import labels, split_columns
from vit_jax.data.layouts.tables.groups import names_group
from vit_jax.data.layouts.tables.image_lookup import MISSING, ImageLookup
from vit_jax.data.layouts.tables.table import Table, Text, is_none, to_text
from vit_jax.data.source import Address
from vit_jax.errors import UserError, abridged, suggestion
from vit_jax.names import fold

_SAMPLED_ROWS = 200

# These match headings in lower case, without their spaces and punctuation.
_IMAGE = re.compile(r"(image|img|file|photo|picture)s?(file)?(id|name|path|index)?s?|paths?|fname")
_ID = re.compile(r"id(code)?|name|uid|key")
_FOLD = re.compile(r"(k|cv)?folds?")
_SPLIT_OR_SIZE = re.compile(r"is(train(ing)?|test|val(id(ation)?)?)|width|height")
_GROUP_WORDS = {"patient", "subject", "participant", "lesion", "group", "id"}


class Roles(NamedTuple):
    """The headings of the labels, the splits and the groups.

    `are_explicit` is whether a key, or a heading such as `label`, says that these are the labels.
    """

    labels: tuple[str, ...]
    splits: tuple[str, ...]
    group: str | None
    are_explicit: bool


def find_image_column(table: Table, address: Address, lookup: ImageLookup) -> str:
    """Returns the heading of the images' names, or "" if the table is not about images."""
    if not len(table):
        return ""
    if table.read_image:
        return table.image_column
    if address.image_column:
        heading = table.heading(address.image_column) or ""
    else:
        try:
            heading = _infer_image_column(table, lookup)
        except UserError as error:
            if table.split != "test" or isinstance(error, UnreachableError):
                raise
            return ""  # A test table may be unusable. If it has labels, `select_tables` refuses it.
    may_be_an_id = re.search(r"\d", heading) and not has_image_ending(
        str(table.columns[heading][0])
    )
    if may_be_an_id and lookup.find(table, to_text([heading]))[0] != MISSING:
        raise UserError(f"{table.path} has no header; add a first line such as image,label.")
    return heading


def _infer_image_column(table: Table, lookup: ImageLookup) -> str:
    """Looks in a sample of rows for images' endings, a heading such as `file`, or files' names."""
    step = len(table) // _SAMPLED_ROWS + 1
    samples = {heading: column[::step] for heading, column in table.columns.items()}
    with_endings = [x for x in samples if any(map(has_image_ending, samples[x].to_pylist()))]
    named = _matching(_IMAGE, with_endings or list(samples))
    found = named or with_endings
    if not found:
        if _is_list_of_classes(table):
            return ""
        others = [heading for heading in samples if not labels.names_labels(heading)]
        others = [heading for heading in others if not _is_row_counter(heading)] or others
        never_repeat = [x for x in others if len(samples[x].unique()) == len(samples[x])]
        found = _matching(_ID, list(samples)) or never_repeat
    if len(found) > 1 or not (named or with_endings):
        name_files = [x for x in found if (lookup.find(table, samples[x]) != MISSING).any()]
        found = name_files or with_endings
    if len(found) > 1 and len(with_endings) > 1:  # A whole path says more than its last part.
        paths = [x for x in found if pc.all(pc.match_substring(samples[x], "/")).as_py()]
        if len(paths) == 1 and all(_ends_with(samples[paths[0]], samples[x]) for x in found):
            found = paths
    if len(found) > 1:
        raise UserError(
            f"In {table.path}, the images may be in any of {abridged(found, 12)}; set image_column."
        )
    return found[0] if found else ""


def choose_roles(table: Table, address: Address) -> Roles:
    """Returns a table's roles. It has no labels if it holds nothing but images and splits."""
    given: tuple[str, ...] = ()
    if key := address.label_column:
        names = [key] if table.heading(key) else filter(str.strip, key.split(","))
        given = tuple(dict.fromkeys(_require_column(table, x, "label_column") for x in names))
    splits = split_columns.choose(table, address, given)
    has_group = address.group_column and not is_none(address.group_column)
    group = table.heading(address.group_column or "") if has_group else None
    if address.label_column:
        return Roles(given, splits, group, are_explicit=True)

    unused = [x for x in table.columns if x not in (table.image_column, group, *splits)]
    candidates = [
        heading
        for heading in unused
        if not _is_row_counter(heading)
        and not ("." in heading and names_group(heading) and heading not in table.class_names)
        and pc.any(pc.not_equal(table.columns[heading], "")).as_py()
    ]
    chosen, are_explicit = _infer_label_columns(table, candidates, address)
    if len(chosen) > 1 and not (address.model_classes or table.is_roboflow):
        may_be_splits = set(split_columns.doubtful(table)).intersection(chosen)
        if any(fold(heading) != "train" for heading in may_be_splits):  # VOC has a class `train`.
            raise _unclear_labels(table, candidates)
    blank = [x for x in unused if labels.names_labels(x) and x not in candidates]
    if blank and not are_explicit:  # No other column stands in for labels that are withheld.
        chosen = blank[:1]
    return Roles(tuple(chosen), splits, group, are_explicit)


def update_roles(table: Table, roles: Roles, address: Address) -> Roles:
    """Chooses the splits and groups again, once side tables have added their columns to `table`."""
    if address.split_column and not is_none(address.split_column):
        _require_column(table, address.split_column, "split_column")
    if address.group_column and not is_none(address.group_column):
        roles = roles._replace(group=_require_column(table, address.group_column, "group_column"))
    return roles._replace(splits=split_columns.choose(table, address, roles.labels))


def _infer_label_columns(
    table: Table, candidates: list[str], address: Address
) -> tuple[list[str], bool]:
    """Returns the headings of the labels, and `Roles.are_explicit`."""
    problem, model_classes = address.problem, address.model_classes or ()
    of_model = list(filter(None, map(table.heading, model_classes)))
    are_flags = all(labels.is_binary(table.columns[heading]) for heading in of_model)
    if of_model and len(of_model) == len(model_classes) and (are_flags or problem == "regression"):
        return of_model, True

    binary = [heading for heading in candidates if labels.is_binary(table.columns[heading])]
    candidates = [x for x in candidates if not _names_id_or_fold(x) or x in binary] or candidates
    named = [heading for heading in candidates if labels.names_labels(heading)]
    has_split_or_size = bool(_matching(_SPLIT_OR_SIZE, candidates))
    if len(candidates) > 1 and binary == candidates:
        if problem == "multi_label" or table.is_roboflow or not (named or has_split_or_size):
            return candidates, True
        if len(candidates) > 2 and not problem:
            named = []  # Among many flags, `target` may be just one more class.
    if problem == "regression":
        numeric = [x for x in candidates if labels.are_numbers(table.columns[x]).any()]
        named = [heading for heading in named if heading in numeric and fold(heading) != "y"]
        are_all_targets = numeric == candidates and not binary and not has_split_or_size
        if not named and (are_all_targets or len(numeric) == 1):
            return numeric, False
    else:
        is_class_number = re.compile(r"(.*\.)?cls2?").fullmatch
        named = [x for x in candidates if x in table.class_names or is_class_number(x)] or named
        if any("x" in words(heading) for heading in candidates):  # Then `y` is a coordinate.
            named = [heading for heading in named if fold(heading) != "y"]
    if problem == "multi_label" and len(binary) > 1 and not named:
        return binary, False
    found = named or candidates
    if len(found) > 1 and model_classes:
        found = [x for x in found if _has_only_classes(table, x, model_classes)] or found
    if len(found) > 1:
        raise _unclear_labels(table, candidates)
    return found, bool(named)


def names_row(heading: str) -> bool:
    """Returns whether a heading names the row or its image, as `id` and `file_name` do."""
    return bool(
        _matching(_ID, [heading]) or _matching(_IMAGE, [heading]) or _is_row_counter(heading)
    )


def no_such_column(table: Table, name: str, key: str) -> UserError:
    """Returns the error for a key whose value is not one of a table's headings."""
    return UserError(
        f"{table.path} has no column {name!r} for {key}; it has "
        f"{abridged(list(table.columns), 12)}.{suggestion(name, table.columns)}"
    )


def _require_column(table: Table, name: str, key: str) -> str:
    if not (heading := table.heading(name)):
        raise no_such_column(table, name, key)
    return heading


def _unclear_labels(table: Table, headings: Sequence[str]) -> UserError:
    return UserError(
        f"In {table.path}, the labels may be in any of {abridged(headings, 12)}; set label_column "
        "(several, with commas)."
    )


def _matching(pattern: re.Pattern[str], headings: Sequence[str]) -> list[str]:
    return [x for x in headings if pattern.fullmatch(re.sub(r"[\W_]", "", fold(x)))]


def _names_id_or_fold(heading: str) -> bool:
    """Returns True for headings such as `patient`, `tree_id`, `file_name` and `kfold`."""
    parts = words(heading)
    is_id = parts[-1:] in (["id"], ["uid"]) and not labels.names_labels(heading)
    is_group = bool(parts) and _GROUP_WORDS.issuperset(parts)
    return is_id or is_group or bool(_matching(_IMAGE, [heading]) or _matching(_FOLD, [heading]))


def _is_row_counter(heading: str) -> bool:
    """Returns whether a heading is one that pandas gives to its index."""
    return heading.startswith(("Unnamed: ", "__index_level_")) or fold(heading) == "index"


def _has_only_classes(table: Table, heading: str, classes: Sequence[str]) -> bool:
    values = table.class_names.get(heading) or table.columns[heading].unique().to_pylist()
    return set(map(fold, values)) <= {"", "-1", *map(fold, classes)}


def _is_list_of_classes(table: Table) -> bool:
    """Returns whether a table only gives names to numbers, which images may be called by too."""
    if split_in(table.path.stem) or len(table) > MAX_CLASSES or len(table.columns) < 2:
        return False
    numbers, *names = table.columns.values()
    are_names = (len(x.unique()) == len(x) and not labels.is_numeric(x) for x in names)
    return pc.all(pc.utf8_is_decimal(numbers)).as_py() and all(are_names)


def _ends_with(paths: Text, names: Text) -> bool:
    return all(map(str.endswith, paths.to_pylist(), names.to_pylist()))
