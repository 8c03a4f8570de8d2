"""`calibrate`: the images on which a run's last outputs are fitted to their labels."""

import logging
from collections.abc import Callable, Iterable

import numpy as np

from vit_jax.data.source import Split

_LOG = logging.getLogger(__name__)

FEWEST_OF_VALIDATION = 32
_OF_VALIDATION, _OF_TRAINING, _FEWEST_UNSEEN = 4096, 512, 128
# A model may know its training images by heart, so being right on them proves less.
_DOUBT_OF_SEEN = 0.02


def calibration_split(
    train: Split, validation: Split | None, draws: int, drawn: Callable[[], Iterable[int]]
) -> tuple[Split, float]:
    """Never the reported split. The number is the doubt in each label: Platt's, for unseen ones.

    The run will draw `draws` training images, and `drawn` gives them.
    """
    if validation:
        return _some_of(validation, np.arange(validation.size), _OF_VALIDATION, validation.name)
    unseen = np.arange(0)
    if draws < train.size:
        seen = np.fromiter(drawn(), int)
        groups = np.arange(train.size) if train.groups is None else train.groups
        unseen = np.flatnonzero(~np.isin(groups, groups[seen]))
    if len(unseen) >= _FEWEST_UNSEEN:
        return _some_of(train, unseen, _OF_TRAINING, f"{train.name} that the run never draws")
    split, doubt = _some_of(train, np.arange(train.size), _OF_TRAINING, train.name)
    _LOG.info("The model will have seen those, and may end too sure; pp.validation avoids that.")
    return split, max(doubt, _DOUBT_OF_SEEN)


def at_random(indices: np.ndarray, most: int) -> list[int]:
    """Always the same ones, in order. An even stride might fall in step with the classes."""
    return sorted(np.random.default_rng(0).permutation(indices)[:most].tolist())


def _some_of(split: Split, indices: np.ndarray, most: int, title: str) -> tuple[Split, float]:
    chosen = at_random(indices, most)
    _LOG.info("The outputs will be calibrated on %d images of %s.", len(chosen), title)
    if len(chosen) < split.size:
        split = split.subset(f"{len(chosen)} images of {title}", chosen)
    return split, 1 / (len(chosen) + 2)
