"""Divides a split into the folds of a cross-validation, so that no copy or group is divided."""

from typing import Any

import numpy as np

from vit_jax.errors import UserError
from vit_jax.ops.image_copies import find_copies
from vit_jax.splits import groups, holdout
from vit_jax.splits.hashing import classes_of
from vit_jax.splits.owner import SplitOwner


def cross_validation_splits(owner: SplitOwner, whole: Any, count: int) -> list[tuple[Any, Any]]:
    """Returns the training images and the scored images of each of `count` folds.

    Each fold has about the same share of each class. An image that the starting weights have seen
    is always trained on, and never scored.
    """
    hashes, classes = owner.hashes(whole), classes_of(whole, range(whole.size))
    copies = find_copies(hashes, hashes, loose=True)
    joined = holdout.group_copies(hashes["digest"], copies, groups.of(whole))
    seen = joined[owner.inherited.trained_on(hashes)] if owner.inherited else []
    sizes, first = np.bincount(joined), np.unique(joined, return_index=True)[1]
    order = np.random.default_rng(0).permutation(len(sizes))
    order = order[~np.isin(order, seen)]
    if len(order) < count:
        raise UserError(
            f"folds={count} needs as many images or groups that the starting weights have not "
            f"seen, and {whole.name} has {len(order)}."
        )

    # Each group, the largest first, joins the fold that has the fewest images of its class.
    filled, fold_of = np.zeros((count, classes.max() + 1), int), np.full(len(sizes), -1)
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        label = classes[first[group]]
        fold_of[group] = np.lexsort((filled.sum(axis=1), filled[:, label]))[0]
        filled[fold_of[group], label] += sizes[group]
    return [
        (
            owner.subset(whole, f"{whole.name}, less fold {fold + 1}", fold_of[joined] != fold),
            owner.subset(whole, f"fold {fold + 1} of {whole.name}", fold_of[joined] == fold),
        )
        for fold in range(count)
    ]
