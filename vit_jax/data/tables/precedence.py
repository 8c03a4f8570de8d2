"""Whether the labels are a table's, or the names of the folders that its images lie in."""

import collections
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vit_jax.data.folder_names import is_packaging, split_in, words
from vit_jax.data.tables.files import MISSING
from vit_jax.data.tables.sheet import distinct
from vit_jax.data.tables.survey import Survey
from vit_jax.errors import UserError
from vit_jax.names import fold

_AGREEMENT = 0.9
_TABLE_WORDS = {"label", "labels", "metadata", "classes"}


def overrules(seen: Survey, folders: Sequence[Path], may_be_classes: bool) -> bool:
    """A table wins if it is plainly one of labels, and those are not the folders over again."""
    sheet, image, split = seen.parts[0]
    names = {fold(folder.name) for folder in folders}
    labels = [distinct(sheet.columns[x]) for x in seen.columns.labels if x in sheet.columns]
    if len(names) < 2:
        return not may_be_classes or any(len(values) > 1 for values, _ in labels)
    if sheet.stored:
        return not may_be_classes
    try:
        found = seen.files.find(sheet.columns[image], seen.homes(sheet), split)
    except UserError:
        return not may_be_classes
    rows = np.flatnonzero(found != MISSING)
    tops, top_of = _class_folder_of(seen, folders)
    homes = top_of[found[rows]]
    used = tops[np.unique(homes)].tolist()
    may_be_classes = may_be_classes and not (used and all(map(is_packaging, used)))
    if not may_be_classes and len(used) < 2:
        return True
    stem = sheet.path.stem
    is_named = is_packaging(stem) or split_in(stem) or _TABLE_WORDS & {*words(stem)}
    if may_be_classes and not (is_named and seen.columns.is_marked):
        return False
    said = {*map(fold, seen.columns.labels if len(labels) > 1 else labels[0][0])}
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


def _class_folder_of(seen: Survey, folders: Sequence[Path]) -> tuple[np.ndarray, np.ndarray]:
    """The names of the would-be classes, and which of them each file lies in."""
    names = {folder.relative_to(seen.root).parts: fold(folder.name) for folder in folders}
    parts = (tuple(folder.split("/")) for folder in seen.files.folders)
    tops = [names.get(x[:1]) or names.get(x[:2], "") for x in parts]
    kinds, which = np.unique(np.array(tops, str), return_inverse=True)
    return kinds, which[seen.files.folder_of]
