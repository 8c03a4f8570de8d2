"""Groups of images that must stay on one side of every split, such as those of one patient."""

import dataclasses
from typing import Any

import numpy as np

from vit_jax.errors import UserError


def of(split: Any) -> np.ndarray | None:
    """Returns each image's group as a number, or None if the split has no groups."""
    return getattr(split, "groups", None)


def in_groups_of(split: Any, other: Any) -> np.ndarray:
    """Returns which images of a split belong to a group that another split also has."""
    ours, theirs = of(split), of(other)
    return np.zeros(split.size, bool) if ours is None or theirs is None else np.isin(ours, theirs)


def require_declared(dataset: Any, first: Any, second: Any) -> None:
    """Asks for `group_column` if a column of a table looks like groups that two splits share."""
    theirs = _possible(dataset, second)
    for column, ours in _possible(dataset, first).items():
        if np.isin(ours[ours >= 0], theirs[column]).any():
            raise UserError(
                f"{first.name} and {second.name} have images with the same {column}, which "
                f"flatters the score if they belong together. Set group_column={column} to keep "
                "them on one side, or group_column=none if they are independent."
            )


def with_possible(dataset: Any, train: Any) -> Any:
    """Returns a split whose groups are those of the coarsest column that looks like groups.

    They only steer which images are set aside from it, where grouping too much does no harm.
    """
    alone = -1 - np.arange(train.size)
    columns = [np.where(x < 0, alone, x) for x in _possible(dataset, train).values()]
    if not columns:
        return train
    return dataclasses.replace(train, groups=min(columns, key=lambda x: len(np.unique(x))))


def _possible(dataset: Any, split: Any) -> dict[str, np.ndarray]:
    return dataset.possible_groups(split.name) if hasattr(dataset, "possible_groups") else {}
