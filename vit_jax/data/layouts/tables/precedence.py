"""Whether the labels are a table's, or the names of the folders that its images lie in."""

import collections
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from vit_jax.data.damage import UnreachableError
from vit_jax.data.layouts.class_folders.folder_checks import Fences
from vit_jax.data.layouts.folder_names import SPLIT_NAMES, is_packaging, words
from vit_jax.data.layouts.tables import finding
from vit_jax.data.layouts.tables.files import MISSING
from vit_jax.data.layouts.tables.sheet import Sheet, distinct, is_missing, mask, text_of
from vit_jax.data.layouts.tables.survey import Part, Survey
from vit_jax.data.source import Address
from vit_jax.errors import UserError
from vit_jax.names import fold, printable

_AGREEMENT = 0.9


def overrules(seen: Survey, folders: Sequence[Path], may_be_classes: bool, has_keys: bool) -> bool:
    """Returns whether the labels are the table's. If it and the folders are at odds, it asks.

    A table wins if it is plainly one of labels, and those are not the folders over again. If the
    user `has_keys` for its splits or groups, it also wins where it agrees with the folders.
    """
    sheet, image, split = seen.parts[0]
    names = {fold(folder.name) for folder in folders}
    labels = [distinct(sheet.columns[x]) for x in seen.columns.labels if x in sheet.columns]
    if len(names) < 2:
        return has_keys or not may_be_classes or any(len(values) > 1 for values, _ in labels)
    if sheet.stored:
        return not may_be_classes
    try:
        found = seen.files.find(sheet.columns[image], seen.homes(sheet), split)
    except UnreachableError:
        raise
    except UserError:
        return not may_be_classes
    first = sheet.columns.get(seen.columns.labels[0])
    blank = (
        len(labels) == 1 and first is not None and is_missing(first) | mask(pc.equal(first, "-1"))
    )
    rows = np.flatnonzero((found != MISSING) & np.logical_not(blank))
    tops, top_of = _class_folder_of(seen, folders)
    homes = top_of[found[rows]]
    used = tops[np.unique(homes)].tolist()
    may_be_classes = may_be_classes and not (used and all(map(is_packaging, used)))
    if not may_be_classes and len(used) < 2:
        return True
    is_named = finding.is_named_for_labels(sheet.path)
    if "metadata" in words(sheet.path.stem):  # It may only describe the images.
        is_named = len(labels) == 1 and not fold(seen.columns.labels[0]).startswith(("cat", "tag"))
    said = {*map(fold, seen.columns.labels if len(labels) > 1 else labels[0][0])}
    if not len(rows):
        return False
    if len(labels) == 1 and len(said & names) > len(said) / 2 and seen.columns.is_marked:
        values, codes = labels[0]
        differ = np.array([*map(fold, values)])[codes[rows]] != tops[homes]
        if (differ := differ & (tops[homes] != "")).any():
            raise _at_odds(
                seen, f"differs from the image's folder on {sheet.place(rows[differ][0])}"
            )
        return has_keys
    if may_be_classes and not (is_named and seen.columns.is_marked):
        if has_keys and seen.columns.is_marked:
            raise _at_odds(seen, f"of {sheet.path} may hold the labels, and so may the folders")
        return False
    if len(labels) == 1 and len(said & names) > len(said) / 2:
        return has_keys
    kinds = np.unique([codes[rows] for _, codes in labels], axis=1, return_inverse=True)[1]
    if len(labels) > 1 and said >= names:  # Flags, of which each image's folder is one.
        return has_keys
    if may_be_classes and (len(used) < 2 or not kinds.any()):
        return bool(kinds.any())
    counts = collections.Counter(zip(kinds.ravel().tolist(), homes.tolist(), strict=True))
    usual = {kind: (home, count) for (kind, home), count in reversed(counts.most_common())}
    covers = {home for home, _ in usual.values()} == {*homes.tolist()}
    agreeing = sum(count for _, count in usual.values())
    agrees = covers and agreeing >= _AGREEMENT * len(rows)
    if agrees and may_be_classes and (agreeing < len(rows) or len(usual) > len(used)):
        raise _at_odds(seen, f"of {sheet.path} follows the folders, but not exactly")
    is_incidental = len(usual) == len(names) and not seen.columns.is_marked
    return has_keys or not (agrees and (may_be_classes or is_incidental))


def _at_odds(seen: Survey, how: str) -> UserError:
    column = ",".join(seen.columns.labels)
    return UserError(
        f"The column {column} {how}. Set label_column={column} to take the labels from the table, "
        "or label_column=folder to take them from the folders."
    )


def with_folders(seen: Survey, folders: Sequence[Path], address: Address) -> Survey:
    """If `train` has class folders and only other splits have tables, both are read."""
    covered, (label, *more) = {part.split for part in seen.parts}, seen.columns.labels
    first = seen.parts[0].sheet
    if more or covered & {"train", None} or address.problem not in (None, "single_label"):
        return seen
    splits = {x: SPLIT_NAMES.get(fold(x.parent.name)) for x in folders if x.parent != seen.root}
    trained = {folder.name for folder in splits if splits[folder] == "train"}
    said, _ = distinct(first.columns[first.heading(label) or label])
    if first.stored or address.image_folder or trained.isdisjoint(said):
        return seen
    fences, parts = Fences(seen.root), []
    for folder, split in splits.items():
        if split not in covered and folder.name in trained:
            start = folder.relative_to(seen.root)
            paths = [printable(f"{start}/{name}") for name in fences.names_under(folder)]
            columns = {"": text_of(paths), label: text_of([printable(folder.name)] * len(paths))}
            parts.append(Part(Sheet(folder, columns, lambda _, x=folder: str(x)), "", split))  # type: ignore[misc]
    return seen._replace(parts=seen.parts + parts)


def _class_folder_of(seen: Survey, folders: Sequence[Path]) -> tuple[np.ndarray, np.ndarray]:
    """The names of the would-be classes, and which of them each file lies in."""
    names = {folder.relative_to(seen.root).parts: fold(folder.name) for folder in folders}
    parts = (tuple(folder.split("/")) for folder in seen.files.folders)
    tops = [names.get(x[:1]) or names.get(x[:2], "") for x in parts]
    kinds, which = np.unique(np.array(tops, str), return_inverse=True)
    return kinds, which[seen.files.folder_of]
