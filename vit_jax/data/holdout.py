"""The validation split, on which settings, steps and scales are chosen. It is never reported."""

import dataclasses
import logging
from typing import Any

import numpy as np

from vit_jax.data import contents
from vit_jax.data.source import overlap, share_groups
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

SHARES = {5: "fifth", 10: "tenth"}


def validation_split(dataset: Any, name: str | None, train: Any, test: Any) -> Any:
    """The one that `pp.validation` names, or else the set's own if it is free, or else None."""
    split = _named(dataset, name, train, test) if name else _own(dataset, train, test)
    if split and contents.are_copies(split, test):
        _LOG.warning(
            "%s is a copy of %s, so what is chosen on it flatters the score; remove one of them.",
            *(split.name, test.name),
        )
    return split


def _own(dataset: Any, train: Any, test: Any) -> Any:
    names = [x for x in getattr(dataset, "split_names", ()) if x.startswith("val")]
    names = ["validation"] if "validation" in names else names
    if len(names) != 1 or names[0] in (train.name, test.name):
        return None
    split = dataset.split(names[0])
    return None if any(overlap(dataset, split, x) for x in (train, test)) else split


def _named(dataset: Any, name: str, train: Any, test: Any) -> Any:
    split = dataset.split(name)
    for other in (train, test):
        if name == other.name or overlap(dataset, split, other):
            raise UserError(
                f"pp.validation ({name}) has images of {other.name}, so it can't choose a "
                "setting fairly; name another split, or leave it unset."
            )
        if share_groups(split, other):
            raise UserError(
                f"pp.validation ({name}) has groups that are also in {other.name}; leave it unset, "
                "and whole groups are set aside."
            )
    return split


def set_aside(whole: Any, one_in: int) -> tuple[Any, Any]:
    """A split less its last part, and that part. A group goes whole to one or the other."""
    if not hasattr(whole, "subset"):
        raise UserError("The data has no validation split to choose on; set pp.validation.")
    aside = np.arange(whole.size) >= whole.size - max(whole.size // one_in, 1)
    if (groups := getattr(whole, "groups", None)) is not None:
        names, last = np.unique(groups[::-1], return_index=True)
        names = names[last.argsort()]
        sizes = np.bincount(np.unique(groups, return_inverse=True)[1])[last.argsort()]
        aside = np.isin(groups, names[np.cumsum(sizes) - sizes < aside.sum()][: len(names) - 1])
    if aside.all() or not aside.any():
        raise UserError(f"{whole.name} has too few images or groups to set some aside.")
    part = f"last {SHARES[one_in]}"
    rest = whole.subset(f"{whole.name}, less its {part}", np.flatnonzero(~aside).tolist())
    taken = whole.subset(f"the {part} of {whole.name}", np.flatnonzero(aside).tolist())
    if (every := getattr(whole, "class_sizes", None)) and getattr(whole, "read_label", None):
        labels = np.array(taken.labels())
        counts = labels.sum(0) if labels.ndim > 1 else np.bincount(labels, minlength=len(every))
        rest, taken = (
            dataclasses.replace(split, class_sizes=tuple(map(int, x)))
            for split, x in ((rest, np.array(every) - counts), (taken, counts))
        )
    return rest, taken
