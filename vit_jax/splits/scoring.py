"""Choosing the images on which a finished model is scored, so that it has seen none of them."""

import contextlib
import dataclasses
import logging
from typing import Any, NamedTuple

import numpy as np

from vit_jax.data.dense.source import evaluation_split
from vit_jax.errors import UserError
from vit_jax.names import quoted
from vit_jax.ops.image_copies import has_digest
from vit_jax.ops.image_hashes import UNREADABLE
from vit_jax.splits import older_runs
from vit_jax.splits.hashing import hash_images, name_of
from vit_jax.weights.seen import SeenImages

_LOG = logging.getLogger(__name__)

SEEN_IN_TRAINING = "examples_seen_in_training"  # The entry that marks a score as flattered.


class Scored(NamedTuple):
    """A split to score, and the number of its images that the model was trained on."""

    split: Any
    seen: int = 0

    def marks(self) -> dict[str, int]:
        """Returns the entry for the results that marks a score on training images, if it is one."""
        return {SEEN_IN_TRAINING: self.seen} if self.seen else {}


@dataclasses.dataclass(frozen=True)
class WithSplit:
    """A data set in which one split's name stands for the images that were chosen for it."""

    dataset: Any
    chosen: Any

    def split(self, spec: str) -> Any:
        """Returns the chosen images for their name, and the data set's own split for any other."""
        return self.chosen if spec == self.chosen.name else self.dataset.split(spec)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dataset, name)


def choose_scored(
    dataset: Any, spec: str | None, seen: SeenImages | None, *, is_dense: bool = False
) -> Scored:
    """Returns the images that `vit-jax eval` scores.

    By default that is the data's evaluation split. Data that has none is scored whole, unless the
    model was trained on it; then the run's own hold-out is found again. Training images are
    refused, unless the user names their split.

    Args:
      dataset: a classifier's or a dense model's data set.
      spec: the split that the user named, if any.
      seen: the model's record, if it has one.
      is_dense: whether the data is a dense model's, which may lack an evaluation split.
    """
    seen = seen and older_runs.complete_record(seen, dataset)
    holds_out = getattr(dataset, "holds_out", False)
    own = None
    if not (spec or holds_out):
        own = evaluation_split(dataset) if is_dense else dataset.evaluation_split()
    if own or (spec and not (holds_out and spec == "test")):
        split = dataset.split(spec or own)
        return check_unseen(split, seen, is_named=bool(spec))

    whole = "all" if holds_out else getattr(dataset, "only_file", None)
    for name in (seen.scored_split, whole or "train") if seen and len(seen.scored) else ():
        if seen and (hold_out := _find_hold_out(dataset, name, seen)):
            _LOG.info("The model was trained on this data, so only its hold-out is scored.")
            return check_unseen(hold_out, seen, is_named=bool(spec))
    if not (spec or whole):
        raise UserError("The data has no validation or test split; name one with --split.")
    if seen and not spec:
        older_runs.require_comparable(seen, whole or "")
    return check_unseen(dataset.split(spec or whole), seen, is_named=bool(spec))


def check_unseen(split: Any, seen: SeenImages | None, *, is_named: bool) -> Scored:
    """Refuses a split that has training images. If the user named it, they are counted instead."""
    if not seen or not (found := np.flatnonzero(seen.trained_on(hash_images(split)))).size:
        return Scored(split)
    fault = (
        f"The model was trained on {'' if seen.is_complete else 'at least '}{len(found)} of the "
        f"{split.size} images in {split.name}, such as {name_of(split, found[0])}"
    )
    if not is_named:
        raise UserError(
            f"{fault}, which would flatter the score. To score them anyway, pass "
            f"--split={quoted(split.name)}."
        )
    _LOG.warning("%s, so this is a score on training images.", fault)
    return Scored(split, len(found))


def _find_hold_out(dataset: Any, name: str, seen: SeenImages) -> Any:
    """Returns the images that the run was scored on, if a split of its data has them all."""
    split = None
    with contextlib.suppress(UserError):  # Other data may lack a split of that name.
        split = dataset.split(name)
    if split is None:
        return None
    hashes = hash_images(split)
    if not seen.has_all_scored(hashes):
        return None
    is_held = has_digest(hashes, seen.scored)
    if name != seen.scored_split and not seen.trained_on(hashes[~is_held]).any():
        return None  # The rest is new to the model too, so all of it can be scored.
    if name == seen.scored_split and is_held.sum() < len(seen.scored):
        return None  # The hold-out was drawn again, and has copies that are not in this split.
    if name == seen.scored_split and (is_held | (hashes["digest"] == UNREADABLE)).all():
        return split
    return split.subset(seen.scored_split, np.flatnonzero(is_held).tolist())
