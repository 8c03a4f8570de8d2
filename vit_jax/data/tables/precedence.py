"""Whether the labels are a table's, or the names of the folders that its images lie in."""

import collections
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vit_jax.data.folder_names import is_packaging, words
from vit_jax.data.tables.files import MISSING
from vit_jax.data.tables.sheet import distinct
from vit_jax.data.tables.survey import Survey
from vit_jax.errors import UserError
from vit_jax.names import fold

_AGREEMENT = 0.9
_TABLE_WORDS = {"labels", "metadata", "classes"}


def overrules(seen: Survey, folders: Sequence[Path], may_be_classes: bool) -> bool:
    """A table wins if it is plainly one of labels, and those are not the folders over again."""
    sheet, image, split = seen.parts[0]
    names = {fold(folder.name) for folder in folders}
    labels = [distinct(sheet.columns[x]) for x in seen.columns.labels if x in sheet.columns]
    if len(names) < 2:
        return not may_be_classes or any(len(values) > 1 for values, _ in labels)
    is_named = is_packaging(sheet.path.stem) or _TABLE_WORDS & {*words(sheet.path.stem)}
    if sheet.stored or (may_be_classes and not (is_named and seen.columns.is_marked)):
        return not may_be_classes
    try:
        found = seen.files.find(sheet.columns[image], seen.homes(sheet), split)
    except UserError:
        return not may_be_classes
    rows = np.flatnonzero(found != MISSING)
    homes = _class_folder_of(seen, folders)[found[rows]]
    said = {*map(fold, seen.columns.labels if len(labels) > 1 else labels[0][0])}
    if not may_be_classes and len(np.unique(homes)) < 2:
        return True
    if not len(rows) or (len(labels) == 1 and len(said & names) > len(said) / 2):
        return False
    kinds = np.unique([codes[rows] for _, codes in labels], axis=1, return_inverse=True)[1]
    if len(labels) > 1 and said >= names:  # Flags, of which each image's folder is one.
        return False
    counts = collections.Counter(zip(kinds.ravel().tolist(), homes.tolist(), strict=True))
    usual = {kind: (home, count) for (kind, home), count in reversed(counts.most_common())}
    covers = {home for home, _ in usual.values()} == {*homes.tolist()}
    agrees = covers and sum(count for _, count in usual.values()) >= _AGREEMENT * len(rows)
    return not (agrees and (may_be_classes or len(usual) == len(names)))


def _class_folder_of(seen: Survey, folders: Sequence[Path]) -> np.ndarray:
    """For each file, a number for the name of the would-be class that it lies in."""
    names = {folder.relative_to(seen.root).parts: fold(folder.name) for folder in folders}
    parts = (tuple(folder.split("/")) for folder in seen.files.folders)
    tops = [names.get(x[:1]) or names.get(x[:2], "") for x in parts]
    return np.unique(tops, return_inverse=True)[1][seen.files.folder_of]
