"""The splits for a sweep on any data set."""

import dataclasses

from vit_jax.config.settings import Settings, part_of
from vit_jax.data.holdout import set_aside, validation_split
from vit_jax.data.source import Dataset
from vit_jax.errors import UserError
from vit_jax.tasks import start
from vit_jax.transfer.sweep import Splits


def sweep_splits(dataset: Dataset, settings: Settings, data: start.Data | None = None) -> Splits:
    """Validates on `pp.validation`, the set's own if it is free, or the last fifth of training.

    `data` has the training and the test split, if a task has chosen them.
    """
    keys = part_of(settings, start.DataSettings)
    whole, test = data[1:] if data else start.choose_splits(dataset, keys)
    if not hasattr(dataset, "overlap"):
        raise UserError("A sweep needs a data source with `overlap`, to keep its splits apart.")
    if settings.sweep and dataset.overlap(whole.name, test.name):
        raise UserError(f"{whole.name} has images of {test.name}, which would sway the choice.")
    name = settings.pp.validation
    has_one = name or "validation" in getattr(dataset, "split_names", ())
    if has_one and (validation := validation_split(dataset, name, whole, test)):
        return Splits(whole, validation, whole, test)
    parts = set_aside(whole, 5)
    if whole.groups is None:  # They lie end to end, so their features serve for the whole.
        whole = dataclasses.replace(whole, parts=parts)
    return Splits(*parts, whole, test)
