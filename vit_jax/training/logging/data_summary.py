"""Logs what was read from a data set, so that a user sees a misreading before it is trained on."""

import collections
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from vit_jax.data.dense.class_names import class_key
from vit_jax.data.source import problem_of
from vit_jax.errors import abridged
from vit_jax.io.console import columns
from vit_jax.tasks.start import Data

_LOG = logging.getLogger(__name__)

_MAX_ROWS = 100


def log_data(name: str | None, data: Data, *, every_class: bool = False) -> None:
    """Logs the layout, each split's size, and each class's count or each target's range."""
    classes, train, test = data.classes, data.train, data.test
    is_regression = problem_of(data.dataset) == "regression"
    targets = f"{len(classes)} {'targets' if is_regression else 'classes'} ({abridged(classes, 4)})"
    _LOG.info(
        "Data: %s, with %s; %d images in %s and %d in %s.",
        *(name, targets if classes else "no labels", train.size, train.name, test.size, test.name),
    )
    if layout := getattr(data.dataset, "layout", None):
        _LOG.info("Layout: %s.", layout)
    if data.validation:
        _LOG.info("Validation: %d images in %s.", data.validation.size, data.validation.name)
    if not classes:
        return
    if is_regression:
        values = np.array(train.labels(), float)
        ranges = zip(classes, values.min(0), values.mean(0), values.max(0), strict=True)
        rows = [(target, *(f"{x:g}" for x in numbers)) for target, *numbers in ranges]
        _LOG.info("%s", columns([("Target", "Least", "Mean", "Most"), *rows[:_MAX_ROWS]]))
        return
    splits = [split for split in (train, data.validation, test) if split]
    counts = [(split.name, sizes) for split in splits if (sizes := _class_sizes(split, classes))]
    if not counts:
        return
    names, sizes = zip(*counts, strict=True)
    table = list(zip(classes, *sizes, strict=True))
    if len(table) > _MAX_ROWS and not every_class:
        _LOG.info("These are the rarest and the commonest classes; --dry_run lists them all.")
        table.sort(key=lambda row: row[1])
        table = table[:5] + table[-5:]
    _LOG.info("%s", columns([("Class", *names), *([*map(str, row)] for row in table)]))


def _class_sizes(split: Any, classes: Sequence[str]) -> Sequence[int] | None:
    """Returns a split's count for each of `classes`, or None if that would take reading images."""
    sizes = getattr(split, "class_sizes", None)
    own = getattr(split, "classes", classes)
    if sizes and getattr(split, "category_ids", None) and tuple(own) != tuple(classes):
        # Each split's file numbers its own categories, and scoring matches them by name.
        by_name: collections.Counter[str] = collections.Counter()
        for name, size in zip(own, sizes, strict=True):
            by_name[class_key(name)] += size
        return [by_name[class_key(name)] for name in classes]
    if sizes is None and getattr(split, "read_label", None):
        labels = np.array(split.labels())
        counts = labels.sum(0) if labels.ndim > 1 else np.bincount(labels, minlength=len(classes))
        sizes = counts.astype(int).tolist()
    return sizes if sizes and len(sizes) == len(classes) else None
