"""Working out what a model has seen when its workdir has no `seen.npz`.

Its checkpoint has fingerprints of the splits' file names, and digests of a sample of the files. If
those fit the data at hand, that data shows exactly what the run saw.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from vit_jax.data import sample_hashes
from vit_jax.data.source import COPY_PREFIX, name_of_copies
from vit_jax.errors import UserError
from vit_jax.splits import groups, holdout
from vit_jax.splits.owner import PARTS, SplitOwner
from vit_jax.weights.seen import SeenImages


def complete_record(seen: SeenImages, dataset: Any) -> SeenImages:
    """Returns a full record if `seen` is an older run's on this data, and otherwise `seen`."""
    if not (run := seen.older_run) or not (splits := _splits_of_run(dataset, run)):
        return seen
    train, test = splits
    record = SplitOwner(dataset).record(train, test)
    trained = np.concatenate([record.trained, seen.trained])
    return SeenImages(trained, record.scored, record.scored_split, record.is_complete)


def require_comparable(seen: SeenImages, split: str) -> None:
    """Refuses to score unsplit data if nothing can tell whether the model was trained on it."""
    run = seen.older_run
    if run and ("marks" not in run or run["fingerprint"].startswith(COPY_PREFIX)):
        raise UserError(
            "This workdir has no record of its images' contents, so it may have been trained on "
            f"some of these. If it was not, pass --split={split}."
        )


def _splits_of_run(dataset: Any, run: Mapping[str, Any]) -> tuple[Any, Any] | None:
    """Returns the run's training and scored splits, if this data is the run's or its source."""
    name, has_set_aside, _ = run.get("train_split", "").partition(", less its ")
    with contextlib.suppress(UserError):  # Other data may lack those splits.
        train, test = dataset.split(name), dataset.split(run.get("test_split", "test"))
        # Unlabelled images may have been joined to the training split.
        fingerprint = run["fingerprint"] + "+"
        for part in [_less_last(train, one_in) for one_in in PARTS] if has_set_aside else [train]:
            if fingerprint.startswith(f"{part.fingerprint}+"):
                marks = [mark for mark in run.get("marks", ()) if mark[0] < part.size]
                return None if sample_hashes.has_changed(part, marks) else (part, test)
        if fingerprint.startswith(COPY_PREFIX) and hasattr(dataset, "classes"):
            every_split = map(dataset.split, getattr(dataset, "split_names", ()))
            if fingerprint.startswith(name_of_copies(dataset.classes, every_split)):
                return train, test
    return None


def _less_last(train: Any, one_in: int) -> Any:
    aside = holdout.last_part(train.size, max(train.size // one_in, 1), groups.of(train))
    return train.subset(train.name, np.flatnonzero(~aside).tolist())
