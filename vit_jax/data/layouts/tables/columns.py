"""Which column holds what. Where more than one might, the user is asked."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyarrow.compute as pc

from vit_jax.data.layouts.folder_names import split_in, words
from vit_jax.data.layouts.list_files import MAX_CLASSES
from vit_jax.data.layouts.listing import has_image_ending
from vit_jax.data.layouts.tables import labels, split_columns
from vit_jax.data.layouts.tables.groups import names_group
from vit_jax.data.layouts.tables.sheet import Sheet, Text, is_none, is_roboflows
from vit_jax.data.source import Address
from vit_jax.errors import UserError, abridged, suggestion
from vit_jax.names import fold

_SAMPLE = 200

_IMAGE = re.compile(
    r"((image|img|file|photo|picture)s?(file)?(id|name|path|index)?s?|paths?|fname)"
)
_ID = re.compile(r"id(code)?|name|uid|key")
_FOLD = re.compile(r"(k|cv)?folds?")
_ASIDE = re.compile(r"is(train(ing)?|test|val(id(ation)?)?)|width|height")
_GROUP_WORDS = {"patient", "subject", "participant", "lesion"}


class Columns(NamedTuple):
    """Headings. `is_marked` is whether the labels' were given, or plainly say what they are."""

    image: str
    labels: tuple[str, ...]
    splits: tuple[str, ...]
    group: str | None
    is_marked: bool


def image_column(sheet: Sheet, address: Address, are_files: Callable[[Text], bool]) -> str | None:
    """None if the table is not about images. It is judged on a sample, and checked when read."""
    if sheet.stored:
        return sheet.stored.column
    if address.image_column:
        return sheet.heading(address.image_column)
    samples = {
        name: column[:: len(column) // _SAMPLE + 1] for name, column in sheet.columns.items()
    }
    with_endings = [x for x in samples if any(map(has_image_ending, samples[x].to_pylist()))]
    pool = with_endings or [*samples]
    found = _called(_IMAGE, pool) or with_endings or _called(_ID, pool)
    if not found:
        keys = [x for x in pool if not labels.names_labels(x)]
        keys = [x for x in keys if not _is_counter(x)] or keys
        found = [x for x in keys if len(samples[x].unique()) > len(samples[x]) * 0.9]
    if not (with_endings or _called(_IMAGE, found)) and _lists_classes(sheet):
        return None
    if len(found) > 1 or not (with_endings or _called(_IMAGE, found)):
        found = [name for name in found if are_files(samples[name])] or with_endings
    if len(found) > 1 and len(with_endings) > 1:  # A whole path says more than its last part.
        whole = [x for x in found if pc.all(pc.match_substring(samples[x], "/")).as_py()]
        if len(whole) == 1 and all(_ends_with(samples[whole[0]], samples[x]) for x in found):
            found = whole
    if len(found) > 1:
        raise _unclear(sheet, "images", found, "image_column")
    return found[0] if found else None


def choose(sheet: Sheet, image: str, address: Address) -> Columns:
    """With no labels, if the table has nothing but its images and splits."""
    chosen: tuple[str, ...] = ()
    if text := address.label_column:
        names = [text] if sheet.heading(text) else text.split(",")
        given = (_given(sheet, name, "label_column") for name in names if name.strip())
        chosen = tuple(dict.fromkeys(given))
    splits = split_columns.choose(sheet, address, chosen)
    group = sheet.heading(key) if (key := address.group_column) and not is_none(key) else None
    if text:
        return Columns(image, chosen, splits, group, True)
    rest = [
        name
        for name, column in sheet.columns.items()
        if name not in (image, group, *splits)
        and not _is_counter(name)
        and not ("." in name and names_group(name) and name not in sheet.class_names)
        and pc.any(pc.not_equal(column, "")).as_py()
    ]
    chosen_labels, is_marked = _label_columns(sheet, rest, address)
    if len(chosen_labels) > 1 and not (address.model_classes or is_roboflows(sheet)):
        doubtful = {x for x in split_columns.doubtful(sheet) if fold(x) != "train"}  # VOC's class.
        if not doubtful.isdisjoint(chosen_labels):
            raise _unclear(sheet, "labels", rest, "label_column", " (several, with commas)")
    used = {*rest, image, group, *splits}
    blank = [x for x in sheet.columns if labels.names_labels(x) and x not in used]
    if blank and not is_marked:  # No other column stands in for labels that are withheld.
        chosen_labels = blank[:1]
    return Columns(image, tuple(chosen_labels), splits, group, is_marked)


def with_keys(sheet: Sheet, columns: Columns, address: Address) -> Columns:
    """Returns `columns` with the splits and groups of `sheet`, which side tables may have added."""
    if address.split_column and not is_none(address.split_column):
        _given(sheet, address.split_column, "split_column")
    if address.group_column and not is_none(address.group_column):
        columns = columns._replace(group=_given(sheet, address.group_column, "group_column"))
    return columns._replace(splits=split_columns.choose(sheet, address, columns.labels))


def names_row(heading: str) -> bool:
    """Returns whether a heading names the row or its image, as `id` and `file_name` do."""
    return bool(_called(_ID, [heading]) or _called(_IMAGE, [heading]) or _is_counter(heading))


def _likely_groups(sheet: Sheet) -> list[str]:
    """Columns such as `patient_id`."""
    ids = [x for x in sheet.columns if {*words(x)} <= _GROUP_WORDS | {"id", "group"}]
    return [x for x in ids if {*words(x)} - {"id"} and not labels.is_binary(sheet.columns[x])]


def _label_columns(sheet: Sheet, rest: list[str], address: Address) -> tuple[list[str], bool]:
    problem, known = address.problem, address.model_classes or ()
    headings = [*filter(None, map(sheet.heading, known))]
    are_flags = all(labels.is_binary(sheet.columns[name]) for name in headings)
    if known and len(headings) == len(known) and (are_flags or problem == "regression"):
        return headings, True
    if len(rest) > 1:
        keys = {*_likely_groups(sheet), *_called(_IMAGE, rest), *_called(_FOLD, rest)}
        keys |= {
            x for x in rest if words(x)[-1:] in (["id"], ["uid"]) and not labels.names_labels(x)
        }
        rest = [x for x in rest if x not in keys or labels.is_binary(sheet.columns[x])] or rest
    binary = [name for name in rest if labels.is_binary(sheet.columns[name])]
    marked = [*filter(labels.names_labels, rest)]
    if len(rest) > 1 and binary == rest:
        is_plain = problem == "multi_label" or not (marked or _called(_ASIDE, rest))
        if is_plain or is_roboflows(sheet):
            return rest, True
        if len(rest) > 2 and not problem:
            marked = []
    if problem == "regression":
        numbers = [name for name in rest if labels.is_numeric(sheet.columns[name])]
        marked = [x for x in marked if x in numbers and fold(x) != "y"]
        are_all = numbers == rest and not binary and not _called(_ASIDE, rest)
        if not marked and (are_all or len(numbers) == 1):
            return numbers, False
    else:
        marked = [
            x for x in rest if x in sheet.class_names or x.rpartition(".")[2] in ("cls", "cls2")
        ] or marked
        marked = [x for x in marked if fold(x) != "y" or not any("x" in words(y) for y in rest)]
    if problem == "multi_label" and len(binary) > 1 and not marked:
        return binary, False
    found = marked or rest
    if len(found) > 1 and known:
        found = [x for x in found if labels.are_among(sheet, x, known)] or found
    if len(found) > 1:
        raise _unclear(sheet, "labels", rest, "label_column", " (several, with commas)")
    return found, bool(marked)


def _given(sheet: Sheet, name: str, key: str) -> str:
    if not (heading := sheet.heading(name)):
        raise no_such_column(sheet, name, key)
    return heading


def no_such_column(sheet: Sheet, name: str, key: str) -> UserError:
    """The error for a key that names none."""
    return UserError(
        f"{sheet.path} has no column {name!r} for {key}; it has "
        f"{abridged([*sheet.columns], 12)}.{suggestion(name, sheet.columns)}"
    )


def _called(pattern: re.Pattern[str], names: Sequence[str]) -> list[str]:
    return [x for x in names if pattern.fullmatch(re.sub(r"[\W_]", "", fold(x)))]


def _lists_classes(sheet: Sheet) -> bool:
    """Whether it only gives names to numbers, which some images may be called by too."""
    if split_in(sheet.path.stem) or len(sheet) > MAX_CLASSES:
        return False
    columns = sheet.columns.values()
    numbers = [pc.all(pc.utf8_is_decimal(column)).as_py() for column in columns]
    names = [x for x, is_number in zip(columns, numbers, strict=True) if not is_number]
    is_once = [len(x.unique()) == len(x) and not labels.is_numeric(x) for x in names]
    return sum(numbers) == 1 and numbers[0] and bool(names) and all(is_once)


def _is_counter(name: str) -> bool:
    """As pandas heads its index."""
    return name.startswith(("Unnamed: ", "__index_level_")) or fold(name) == "index"


def _ends_with(paths: Text, names: Text) -> bool:
    return all(map(str.endswith, paths.to_pylist(), names.to_pylist()))


def _unclear(sheet: Sheet, what: str, names: Sequence[str], key: str, how: str = "") -> UserError:
    return UserError(
        f"In {sheet.path}, the {what} may be in any of {abridged(names, 12)}; set {key}{how}."
    )
