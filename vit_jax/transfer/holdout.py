"""The splits for a sweep on any data set."""

import dataclasses

from vit_jax.config.settings import Settings, part_of
from vit_jax.data.source import Dataset
from vit_jax.errors import UserError
from vit_jax.tasks import start
from vit_jax.transfer.sweep import Splits


def sweep_splits(dataset: Dataset, settings: Settings) -> Splits:
    """Validates on `pp.validation`, the set's own if it is free, or the last fifth of training."""
    whole, test = start.choose_splits(dataset, part_of(settings, start.DataSettings))
    if not hasattr(dataset, "overlap"):
        raise UserError("A sweep needs a data source with `overlap`, to keep its splits apart.")
    shares = dataset.overlap
    if settings.sweep and shares(whole.name, test.name):
        raise UserError(f"{whole.name} has images of {test.name}, which would sway the choice.")
    name = settings.pp.validation
    if name:
        for other in (whole, test):
            if shares(name, other.name):
                raise UserError(
                    f"pp.validation ({name}) has images of {other.name}, so it can't choose a "
                    "setting fairly; name another split, or leave it unset."
                )
    elif "validation" in getattr(dataset, "split_names", ()):
        name = None if any(shares("validation", x.name) for x in (whole, test)) else "validation"
    if name:
        return Splits(whole, dataset.split(name), whole, test)

    border = whole.size - max(whole.size // 5, 1)
    train = whole.subset(f"{whole.name}, less its last fifth", range(border))
    validation = whole.subset(f"the last fifth of {whole.name}", range(border, whole.size))
    return Splits(train, validation, dataclasses.replace(whole, parts=(train, validation)), test)
