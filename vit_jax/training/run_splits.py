"""Builds a run's splits and the record of the images it has seen, and checks them on a resume."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from vit_jax.config.settings import Settings
from vit_jax.data import sample_hashes
from vit_jax.errors import UserError
from vit_jax.splits import older_runs
from vit_jax.splits.hashing import hash_images, name_of
from vit_jax.splits.owner import SplitOwner
from vit_jax.splits.scoring import Scored
from vit_jax.tasks import start
from vit_jax.tasks.classification import calibration
from vit_jax.tasks.start import Data
from vit_jax.training.run_cache import RunCache
from vit_jax.training.workdir import Workdir
from vit_jax.weights import seen_files
from vit_jax.weights.seen import SeenImages
from vit_jax.weights.sources import read_weights

_LOG = logging.getLogger(__name__)


def make_owner(
    runs: Sequence[Settings], data: Data, cache: RunCache, workdir: Workdir | None, has_begun: bool
) -> SplitOwner:
    """Returns the owner of the splits for one run, or for all the runs of a sweep.

    A run that `has_begun` takes what its starting weights had seen from its own workdir, since it
    never reads those weights again.
    """
    settings, is_older = runs[0], False
    if workdir and has_begun:
        is_older = not (workdir.path / seen_files.SEEN_FILE).exists()
        inherited = seen_files.read_file(workdir.path / seen_files.INHERITED_FILE)
    else:
        inherited = _seen_by_sources(runs, data, cache)
    # `refuse` is for unlabelled images. Labelled copies of scored images are simply left out.
    leaks = None if settings.leaks == "refuse" and data.classes else settings.leaks
    checked_at_start: float | None = 0 if settings.stream_window else None
    if not data.classes:
        checked_at_start = math.inf
    return SplitOwner(data.dataset, inherited, leaks, checked_at_start, keeps_hold_outs=is_older)


def separate_splits(data: Data, owner: SplitOwner) -> Data:
    """Returns the data with no scored image, copy or group among its training images."""
    train, test = owner.separate(data.train, data.test)
    return data.replace(train=train, test=test, owner=owner)


def with_validation(settings: Settings, data: Data, *, calibrates: bool) -> Data:
    """Returns the data with a validation split, if the run chooses a step or calibrates."""
    if data.validation or not (settings.keep_best or calibrates):
        return data
    owner, named = data.owner, settings.pp.validation
    train, validation = owner.own_validation(named, data.train, data.test)
    if settings.keep_best and not validation:
        return with_set_aside(settings, data)
    if not (settings.keep_best or named or owner.keeps_hold_outs):
        count = calibration.images_to_set_aside(data.train.size)
        if count and (not validation or validation.size < min(count, calibration.ENOUGH)):
            train, validation = owner.set_aside_at_random(data.train, count)
    return data.replace(train=train, validation=validation)


def with_set_aside(settings: Settings, data: Data) -> Data:
    """Returns the data with some training images as the validation split of `keep_best`."""
    train, validation = data.train, None
    if settings.restore_best and not data.owner.named_twice:
        count = validation_size(train.size)
        train, validation = data.owner.set_aside_at_random(train, count, by_class=True)
    if not validation:
        train, validation = data.owner.set_aside(data.train, one_in=10)
    return data.replace(train=train, validation=validation)


def validation_size(images: int) -> int:
    """Returns how many images `restore_best` sets aside: a tenth, or up to a fifth of very few."""
    return max(min(images // 10, 500), min(images // 5, 20), 1)


def seen_images(
    data: Data, labelled: Data, workdir: Workdir | None
) -> tuple[SeenImages, dict[str, int]]:
    """Returns the images that the run will have seen, and the notes on them for its results.

    The workdir stores that record later. `labelled` is the data before its task joined any
    unlabelled images to it.
    """
    owner = labelled.owner
    extra = None if data.unlabelled is None else SeenImages(data.unlabelled)
    earlier = None
    if workdir and workdir.saved.steps():  # Some of its images may since have been replaced.
        earlier = seen_files.read_file(workdir.path / seen_files.SEEN_FILE)
    record = SeenImages.union([owner.record(labelled.train, data.test), extra, earlier])
    assert record
    if workdir:
        store_record(workdir, record, owner)
    notes = Scored(data.test, owner.count_seen(labelled.train, data.test, record)).marks()
    if owner.left_out:
        notes["train_copies_left_out"] = owner.left_out
    return record, notes


def watch_for_storage_outages(data: Data, labelled: Data) -> Data:
    """Returns the data, whose loaders now take an image that goes bad for an outage.

    `labelled` is the data before its task joined any unlabelled images to it.
    """
    watch, validation = labelled.owner.watched, data.validation
    return data.replace(
        train=watch(data.train, labelled.train) if data.unlabelled is None else data.train,
        test=watch(data.test, data.test),
        validation=validation and watch(validation, validation),
    )


def store_record(workdir: Workdir, record: SeenImages, owner: SplitOwner) -> None:
    """Has a workdir write the record with its config. An older run goes on without one."""
    if not owner.keeps_hold_outs:
        inherited = owner.inherited.to_bytes() if owner.inherited else None
        workdir.attach(seen_files.INHERITED_FILE, inherited)
        workdir.attach(seen_files.SEEN_FILE, record.to_bytes())


def require_probes_unseen(record: SeenImages, probed: Sequence[Any]) -> None:
    """Refuses to follow a run with a few-shot probe that is scored on the run's training images."""
    for split in probed:
        if (seen := record.trained_on(hash_images(split))).any():
            raise UserError(
                f"The model is trained on {seen.sum()} of the images in the few-shot probe's "
                f"{split.name}, such as {name_of(split, seen.argmax())}, which would flatter its "
                "score; probe on other images, or set leaks=allow."
            )


def splits_to_json(train: Any, test: Any, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what a checkpoint stores to know its splits again, given any `earlier` record."""
    return {
        "train_split": train.name,
        "test_split": test.name,
        "fingerprint": train.fingerprint,
        "test_fingerprint": test.fingerprint,
        "label_fingerprints": _label_fingerprints(train, test),
        "train_size": train.size,
        "marks": earlier.get("marks") or sample_hashes.hash_sample(train),
    }


def require_same_data(
    name: str | None, data: Data, workdir: Workdir, run: Mapping[str, Any]
) -> None:
    """Refuses to resume, or to repeat a score, unless the data fits `splits_to_json`'s record."""
    train, test, owner = data.train, data.test, data.owner
    if run["fingerprint"] != train.fingerprint and owner.keeps_hold_outs and owner.has_left_out:
        raise UserError(
            f"The run in {workdir.path} can't go on, because its split leaks: it was trained on "
            "copies or groups of images that it holds out. Its weights still load. Train again in "
            "a new --workdir, where they are kept apart."
        )
    if run["fingerprint"] != train.fingerprint or sample_hashes.has_changed(
        train, run.get("marks", ())
    ):
        raise changed_data_error(name, workdir, "the training images or classes")
    labels, before = _label_fingerprints(train, test), run.get("label_fingerprints", {})
    if before.get("train", labels["train"]) != labels["train"]:
        raise changed_data_error(name, workdir, "the training labels")
    if not workdir.has_results():
        return
    is_same = run.get("test_fingerprint", test.fingerprint) == test.fingerprint
    if record := seen_files.read_file(workdir.path / seen_files.SEEN_FILE):
        is_same = is_same and record.has_all_scored(owner.hashes(test))
    if not is_same or before.get("test", labels["test"]) != labels["test"]:
        raise UserError(
            f"The run in {workdir.path} has ended, and was scored on other images or labels than "
            f"{test.name} now has; score them with `vit-jax eval`."
        )


def changed_data_error(name: str | None, workdir: Workdir, what: str) -> UserError:
    """Returns the error for a workdir whose data is no longer what it was."""
    is_older = not (workdir.path / seen_files.SEEN_FILE).exists()
    misread = " If the files are the same, an earlier release misread them; see CHANGELOG.md."
    return UserError(
        f"{workdir.path} holds a different run: {what} of {name} have changed since it began; "
        f"restore them, or choose another --workdir.{misread if is_older else ''}"
    )


def _label_fingerprints(train: Any, test: Any) -> dict[str, str | None]:
    """Returns digests of dense annotations. A classifier's are in its splits' fingerprints."""
    splits = {"train": train, "test": test}
    return {role: getattr(split, "label_fingerprint", None) for role, split in splits.items()}


def _seen_by_sources(runs: Sequence[Settings], data: Data, cache: RunCache) -> SeenImages | None:
    """Returns what the runs' starting weights and teachers have seen between them."""
    origins = {
        origin.name: origin for run in runs if (origin := start.Origin.of(run, 0)).seed is None
    }
    records = [cache.seen_by(origin) for origin in origins.values()]
    teachers = dict.fromkeys(run.teacher for run in runs if run.teacher)
    records += [read_weights(teacher, {}).seen for teacher in teachers]
    return SeenImages.union(older_runs.complete_record(x, data.dataset) for x in records if x)
