"""Chooses the unseen images on which `calibrate` fits the model's outputs."""

from collections.abc import Iterable

import numpy as np

from vit_jax.data.source import Split

FEWEST = 8  # A run that has fewer unseen images is not calibrated.
ENOUGH = 32  # A validation split of this size is used in preference to setting images aside.
_MOST_SET_ASIDE, _MOST_USED = 512, 4096
_FEWEST_NEVER_DRAWN = 128


def images_to_set_aside(train_size: int) -> int:
    """Returns how many training images to keep for calibration, or 0 if too few can be spared.

    That is a tenth, up to 512. A small set gives 16, or a fifth if that is less.
    """
    count = min(max(train_size // 10, min(16, train_size // 5)), _MOST_SET_ASIDE)
    return count if count >= FEWEST else 0


def calibration_split(validation: Split) -> Split:
    """Returns the validation split, or a random part of it if it is larger than is needed."""
    if validation.size <= _MOST_USED:
        return validation
    chosen = at_random(np.arange(validation.size), _MOST_USED)
    return validation.subset(f"{_MOST_USED} images of {validation.name}", chosen)


def never_drawn(train: Split, drawn: Iterable[int]) -> Split | None:
    """Returns up to 512 training images whose groups a short run never draws, if there are 128."""
    groups = np.arange(train.size) if train.groups is None else train.groups
    unseen = np.flatnonzero(~np.isin(groups, groups[np.fromiter(drawn, int)]))
    if len(unseen) < _FEWEST_NEVER_DRAWN:
        return None
    return train.subset(
        f"{train.name} that the run never draws", at_random(unseen, _MOST_SET_ASIDE)
    )


def at_random(indices: np.ndarray, most: int) -> list[int]:
    """Returns up to `most` of some indices, in order. The choice is random, and always the same."""
    return sorted(np.random.default_rng(0).permutation(indices)[:most].tolist())
