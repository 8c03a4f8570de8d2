"""The one place that decides which images train, choose, calibrate and score.

A data set names its splits, and knows nothing of their contents. `SplitOwner` corrects them, so
that no image, copy or group is on two sides. It may redraw a hold-out that the program chose, and
take images out of training and validation. It never changes a split that the user gave for scoring.
"""

import dataclasses
import logging
import re
from typing import Any

import numpy as np

from vit_jax.data import damage, sample_hashes
from vit_jax.data.decode import UnreadableImageError
from vit_jax.data.source import overlap
from vit_jax.errors import UserError
from vit_jax.names import quoted
from vit_jax.ops.image_copies import find_copies, has_digest
from vit_jax.ops.image_hashes import UNREADABLE
from vit_jax.splits import groups, holdout
from vit_jax.splits.hashing import classes_of, hash_images, name_of
from vit_jax.splits.holdout import Mask
from vit_jax.splits.screen import Screen
from vit_jax.weights.seen import SeenImages

_LOG = logging.getLogger(__name__)

# A larger training split is checked as it is read, so that the first step need not wait for it.
CHECKED_AT_START = 65_536
LARGEST_HOLD_OUT = 10_000  # Of such a split. All of a hold-out is read at the start.
_RECORDED_SAMPLE = 2_048

PARTS = {5: "fifth", 10: "tenth"}


class SplitOwner:
    """Keeps the splits of one data set apart. Call `separate` first.

    Args:
      dataset: the data set that the splits come from, or None if a task doesn't say.
      inherited: what the starting weights and any teacher have already seen.
      leaks: what becomes of training images that are also scored: `drop`, `refuse` or `allow`.
        None is like `drop`, except that it lets a user name the same images for both roles.
      checked_at_start: the size up to which a training split is read whole before training.
      keeps_hold_outs: is true for a resumed run whose workdir has no `seen.npz`. Its hold-outs were
        not drawn by content, so they stay as the data set names them.

    Each split is read and hashed once. The owner knows a split by the object's identity, so a
    changed copy of one must go through `subset` or `same_images`.
    """

    def __init__(
        self,
        dataset: Any,
        inherited: SeenImages | None = None,
        leaks: str | None = None,
        checked_at_start: float | None = None,
        *,
        keeps_hold_outs: bool = False,
    ) -> None:
        self.inherited, self.keeps_hold_outs = inherited, keeps_hold_outs
        self.left_out = 0  # The number of training images that `separate` has taken out.
        self.has_left_out = False  # Whether any split has lost images for a leak.
        self.named_twice = 0  # The images that the user has named for both training and scoring.
        self._dataset, self._leaks = dataset, leaks
        self._limit = CHECKED_AT_START if checked_at_start is None else checked_at_start
        self._is_large, self._is_quick, self._test = False, False, None
        self._hashes: dict[int, tuple[Any, np.ndarray]] = {}

    def separate(self, train: Any, test: Any) -> tuple[Any, Any]:
        """Returns the training split and the scored split, with nothing in common.

        The exception is a user who names the same images for both, or sets `leaks=allow`. `record`
        then shows that the score is on training images.
        """
        self._is_large, self._test = train.size > self._limit, test
        # A quick hash has no digest of the pixels, and some records match by nothing else.
        needs_pixels = self.inherited and self.inherited.trained["looks_alike"].any()
        self._is_quick = self._is_large and not needs_pixels
        if self._leaks in (None, "allow"):
            self.named_twice = _count_named_twice(self._dataset, train, test)
        if self._leaks == "allow" or self.named_twice:
            return train, test
        groups.require_declared(self._dataset, train, test)
        if not self.keeps_hold_outs:
            train = groups.with_possible(self._dataset, train)
        is_automatic = getattr(self._dataset, "holds_out", False) and not self.keeps_hold_outs
        if is_automatic and (train.name, test.name) == ("train", "test"):
            train, test = self._redraw_hold_out(train, test)
        self._require_unseen_by_weights(test)
        kept = self.without(train, test)
        self.left_out, self._test = train.size - kept.size, test
        return kept, test

    def without(self, train: Any, test: Any) -> Any:
        """Returns a training split without the copies and the groups of a scored split's images."""
        if self._leaks == "allow":
            return train
        leaked = groups.in_groups_of(train, test)
        if not self._is_large:
            copies = find_copies(self.hashes(test), self.hashes(train))
            leaked |= has_digest(self.hashes(train), copies.second)
        if leaked.any():
            self._report_leak(train, test, leaked)
            train = self.subset(train, train.name, ~leaked)
        return self._screened(train, test)

    def own_validation(self, name: str | None, train: Any, test: Any) -> tuple[Any, Any]:
        """Returns the training split, and the data's own validation split or None.

        Args:
          name: the split that `pp.validation` names. Without it, any that is free is used.
          train: the training split, as `separate` returned it.
          test: the scored split.
        """
        named = self._named_validation(name, train, test)
        validation = named and self.unseen_part(named, train, test)
        if name and not validation:
            raise UserError(
                f"Every image of pp.validation ({name}) is also trained on or scored, so it can't "
                "choose a setting fairly; name another split, or leave it unset."
            )
        return (self._screened(train, validation), validation) if validation else (train, None)

    def unseen_part(self, validation: Any, train: Any, test: Any) -> Any:
        """Returns a validation split without what is trained on or scored, or else None."""
        hashes = self.hashes(validation)
        unfit = self._seen_by_weights(hashes)
        for other in (train, test):
            unfit |= groups.in_groups_of(validation, other)
        for other in (test,) if self._is_large else (train, test):
            unfit |= has_digest(hashes, find_copies(hashes, self.hashes(other)).first)
        if not unfit.any():
            return validation
        self.has_left_out = True
        _LOG.info(
            "Left %d of the %d images in %s out of validation, because they are also trained on "
            "or scored.",
            *(unfit.sum(), validation.size, validation.name),
        )
        return None if unfit.all() else self.subset(validation, validation.name, ~unfit)

    def set_aside(self, train: Any, one_in: int) -> tuple[Any, Any]:
        """Returns a training split less its last fifth or tenth, and that part for validation."""
        if not hasattr(train, "subset"):
            raise UserError("The data has no validation split to choose on; set pp.validation.")
        if self.named_twice:
            raise UserError(
                f"{train.name} has images that are scored, which would sway the choice."
            )
        wanted = holdout.last_part(train.size, max(train.size // one_in, 1), groups.of(train))
        part = f"last {PARTS[one_in]}"
        names = f"{train.name}, less its {part}", f"the {part} of {train.name}"
        rest, aside = self._set_aside(train, wanted, names)
        if not aside:
            raise UserError(
                f"No images of {train.name} can be set aside to choose on: it has too few images "
                "or groups, or the starting weights or the teacher have seen them all. Give the "
                "data a validation split, or set leaks=allow to choose on seen images."
            )
        return rest, aside

    def set_aside_at_random(
        self, train: Any, count: int, *, by_class: bool = False
    ) -> tuple[Any, Any]:
        """Returns a training split less about `count` images, and those, or None if none can go.

        With `by_class`, each class gives its share, unless the images come in groups.
        """
        wanted = holdout.random_part(train.size, count, groups.of(train))
        if by_class and groups.of(train) is None:
            wanted = holdout.stratified_part(classes_of(train, range(train.size)), count)
        names = train.name, f"set-aside {train.name}"
        return self._set_aside(train, wanted, names)

    def record(self, train: Any, test: Any) -> SeenImages:
        """Returns what a model will have seen once it is trained and scored on these splits."""
        is_large = train.size > self._limit
        sample = sample_hashes.cheap_spread(train, _RECORDED_SAMPLE) if is_large else None
        trained = self.hashes(train) if sample is None else hash_images(train, sample, quickly=True)
        scored = self.hashes(test)
        own = SeenImages(
            trained,
            np.sort(scored["digest"][scored["digest"] != UNREADABLE]),
            test.name,
            is_complete=sample is None or len(sample) == train.size,
        )
        records = [own, self.inherited]
        if self._test is None or self._leaks == "allow" or self.named_twice:
            # The splits were not kept apart, and a scored copy is as good as trained on.
            records.append(SeenImages(scored[SeenImages(trained).trained_on(scored)]))
        return SeenImages.union(records) or own

    def count_seen(self, train: Any, test: Any, record: SeenImages) -> int:
        """Returns how many of the scored images are training images, or count as such."""
        if test is not self._test or not (self.named_twice or self._leaks == "allow"):
            return 0
        unchecked = SeenImages(record.trained)
        seen = unchecked.trained_on(self.hashes(test)) | groups.in_groups_of(test, train)
        return max(int(seen.sum()), self.named_twice)

    def hashes(self, split: Any) -> np.ndarray:
        """Returns the hashes of a split's images. It reads them once, and refuses many damaged."""
        if id(split) not in self._hashes:
            hashes = hash_images(split, quickly=self._is_quick)
            messages = [str(error) for error in _failures(split, hashes)]
            damage.require_few_damaged(messages, split.size, split.name)
            self._hashes[id(split)] = split, hashes
        return self._hashes[id(split)][1]

    def watched(self, split: Any, checked: Any) -> Any:
        """Returns a split whose loader stops at an image that was sound when the run began.

        `checked` is the split that has those images. Nothing is known if it was too large to read.
        """
        if id(checked) not in self._hashes or not hasattr(split, "known_damaged"):
            return split
        names = frozenset(error.image for error in _failures(checked, self.hashes(checked)))
        return self.same_images(checked, dataclasses.replace(split, known_damaged=names))

    def subset(self, split: Any, name: str, mask: Mask) -> Any:
        """Returns some of a split's images, whose hashes need not be computed again."""
        if not hasattr(split, "subset"):
            raise UserError(f"Some images must be left out of {split.name}, which has no `subset`.")
        part = split.subset(name, np.flatnonzero(mask).tolist())
        if getattr(split, "class_sizes", None) and getattr(split, "read_label", None):
            part = dataclasses.replace(part, class_sizes=_class_sizes(split, mask))
        if id(split) in self._hashes:
            self._hashes[id(part)] = part, self.hashes(split)[mask]
        return part

    def same_images(self, split: Any, other: Any) -> Any:
        """Returns `other`, which has the images of `split` in order, and so shares its hashes."""
        if id(split) in self._hashes:
            self._hashes[id(other)] = other, self.hashes(split)
        return other

    def _redraw_hold_out(self, train: Any, test: Any) -> tuple[Any, Any]:
        """Returns the two parts of a data set that has no evaluation split of its own."""
        if self._is_large and test.size <= LARGEST_HOLD_OUT and not self.inherited:
            return train, test
        whole = self._dataset.split("train+test")
        is_test = np.arange(whole.size) >= train.size
        wanted = is_test.copy()
        if self._is_large and test.size > LARGEST_HOLD_OUT:
            wanted[train.size :] = holdout.last_part(test.size, LARGEST_HOLD_OUT, groups.of(test))
        held = self._choose_held(whole, wanted)
        if held.all() or not held.any():
            raise UserError(
                "No images can be held out for scoring, because "
                + ("the starting weights have seen them, or " if self.inherited else "")
                + "they are copies of too few pictures; give the data a test split of new images."
            )
        if not np.array_equal(held, is_test):
            _LOG.info("The hold-out has %d images, which are kept apart by content.", held.sum())
            return self.subset(whole, "train", ~held), self.subset(whole, "test", held)
        if id(whole) in self._hashes:
            for split, mask in ((train, ~held), (test, held)):
                self._hashes[id(split)] = split, self.hashes(whole)[mask]
        return train, test

    def _set_aside(self, train: Any, wanted: Mask, names: tuple[str, str]) -> tuple[Any, Any]:
        """Returns the rest of a training split and a part like `wanted`, or the whole and None."""
        held = self._choose_held(train, wanted)
        if held.all() or not held.any():
            return train, None
        rest = self.subset(train, names[0], ~held)
        aside = self.unseen_part(self.subset(train, names[1], held), rest, self._test)
        return (self._screened(rest, aside), aside) if aside else (train, None)

    def _choose_held(self, whole: Any, wanted: Mask) -> Mask:
        """Returns the images to hold out of a split: `wanted`, or the nearest that is honest."""
        if self.keeps_hold_outs:
            return wanted
        if not self._is_large:
            return self._whole_groups(whole, wanted)
        held = wanted.copy()
        if self.inherited:
            held[wanted] = ~self._barred(hash_images(whole, np.flatnonzero(wanted).tolist()))
        return held

    def _whole_groups(self, whole: Any, wanted: Mask) -> Mask:
        """Returns `wanted` if it divides no group and is unseen, or else a new choice."""
        hashes, classes = self.hashes(whole), classes_of(whole, range(whole.size))
        barred, given = self._barred(hashes), groups.of(whole)
        copies = find_copies(hashes[wanted], hashes, loose=True)
        joined = holdout.group_copies(hashes["digest"], copies, given)
        is_divided = np.isin(joined[wanted], joined[~wanted]).any()
        loses_class = not np.isin(classes[wanted], classes[~wanted]).all()
        if not (is_divided or loses_class or barred[wanted].any()):
            return wanted
        priority = wanted.astype(int)
        if self.inherited:  # The same hold-out again keeps the two runs' scores comparable.
            priority += 2 * has_digest(hashes, self.inherited.scored)
        for loose in (True, False):  # Loose groups may be too few to hold one out.
            joined = holdout.group_copies(
                hashes["digest"], find_copies(hashes, hashes, loose=loose), given
            )
            if (held := holdout.whole_groups(wanted, priority, joined, classes, barred)).any():
                break
        return held

    def _seen_by_weights(self, hashes: np.ndarray) -> Mask:
        if not self.inherited or self._leaks == "allow":
            return np.zeros(len(hashes), bool)
        return self.inherited.trained_on(hashes)

    def _barred(self, hashes: np.ndarray) -> Mask:
        """Returns the images that can't be held out, because the weights may have seen them."""
        seen = self._seen_by_weights(hashes)
        if self.inherited and seen.any() and self.inherited.may_omit_some_of(hashes):
            return ~has_digest(hashes, self.inherited.scored) | seen
        return seen

    def _require_unseen_by_weights(self, test: Any) -> None:
        if (seen := self._seen_by_weights(self.hashes(test))).any():
            raise UserError(
                f"The weights have already been trained on {seen.sum()} of the images in "
                f"{test.name}, such as {name_of(test, seen.argmax())}, which would flatter the "
                "score. Score other images, or have the score marked as one on training images: "
                f"set leaks=allow in a run, or give `fewshot` --split={quoted(test.name)}."
            )

    def _report_leak(self, train: Any, test: Any, leaked: Mask) -> None:
        fault = (
            f"{leaked.sum()} of the {train.size} images in {train.name}, such as "
            f"{name_of(train, leaked.argmax())}, have a copy or a group in {test.name}, which is "
            "scored"
        )
        if self._leaks == "refuse":
            raise UserError(f"{fault}. Remove them, or set leaks=drop to train without them.")
        if leaked.all():
            raise UserError(
                f"{fault}, so nothing is left to train on. Give {test.name} other images, or set "
                "leaks=allow to have the score marked as one on training images."
            )
        self.has_left_out = True
        _LOG.info("%s. They are left out of training.", fault)

    def _screened(self, train: Any, held_out: Any) -> Any:
        """Makes the loader of a large training split leave out the copies of held-out images."""
        if not self._is_large or self._leaks == "allow" or not hasattr(train, "screens"):
            return train
        screen = Screen(held_out, self.hashes(held_out))
        return dataclasses.replace(train, screens=(*train.screens, screen))

    def _named_validation(self, name: str | None, train: Any, test: Any) -> Any:
        if self._dataset is None:
            if name:
                raise UserError("pp.validation needs a task whose data comes from Data.of.")
            return None
        names = [x for x in getattr(self._dataset, "split_names", ()) if x.startswith("val")]
        names = [name] if name else ["validation"] if "validation" in names else names
        if len(names) != 1:
            return None
        split = self._dataset.split(names[0])
        for other in (train, test):
            if split.name == other.name or overlap(self._dataset, split, other):
                if not name:
                    return None
                raise UserError(
                    f"pp.validation ({name}) has images of {other.name}, so it can't choose a "
                    "setting fairly; name another split, or leave it unset."
                )
            if self._leaks != "allow":
                groups.require_declared(self._dataset, other, split)
        return split


def _count_named_twice(dataset: Any, train: Any, test: Any) -> int:
    """Returns how many images the user has deliberately named for both training and scoring.

    That is so of two overlapping slices of one split, and of two names for the very same files.
    """
    trained, scored = ({*re.sub(r"\[.*?]| ", "", x.name).lower().split("+")} for x in (train, test))
    if trained & scored or "all" in trained | scored:
        return min(overlap(dataset, train, test), test.size)
    is_same = train.size == test.size and overlap(dataset, train, test) == test.size
    return test.size if is_same else 0


def _class_sizes(split: Any, mask: Mask) -> tuple[int, ...]:
    """Returns the class sizes of a part of a split, reading as few labels as it can."""
    counts_the_rest = mask.mean() > 0.5
    labels = np.array([*map(split.read_label, np.flatnonzero(mask ^ counts_the_rest).tolist())])
    if labels.ndim > 1:
        counts = labels.sum(axis=0)
    else:
        counts = np.bincount(labels.astype(int), minlength=len(split.class_sizes))
    return tuple(map(int, split.class_sizes - counts if counts_the_rest else counts))


def _failures(split: Any, hashes: np.ndarray) -> list[UnreadableImageError]:
    """Returns the error of each image that could not be hashed."""
    errors = []
    for index in np.flatnonzero(hashes["digest"] == UNREADABLE).tolist():
        try:
            split.read(index)
        except UnreadableImageError as error:
            errors.append(error.with_traceback(None))
        else:
            raise damage.UnreachableError(name_of(split, index), "it changed while it was read")
    return errors
