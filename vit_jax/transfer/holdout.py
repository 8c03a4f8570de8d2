"""The splits for a sweep on any data set."""

import dataclasses

from vit_jax.config.settings import Settings
from vit_jax.errors import UserError
from vit_jax.tasks.start import Data
from vit_jax.transfer.sweep import Splits


def sweep_splits(data: Data, settings: Settings) -> Splits:
    """Returns the splits of a sweep, from data whose training and test splits are already apart.

    The trials are scored on `pp.validation`, or else on the data set's own validation split if it
    is free, or else on the last fifth of the training split.
    """
    whole, test, owner = data.train, data.test, data.owner
    if not hasattr(data.dataset, "overlap"):
        raise UserError("A sweep needs a data source with `overlap`, to keep its splits apart.")
    if settings.sweep and owner.named_twice:
        raise UserError(f"{whole.name} has images of {test.name}, which would sway the choice.")
    name = settings.pp.validation
    if name or "validation" in getattr(data.dataset, "split_names", ()):
        train, validation = owner.own_validation(name, whole, test)
        if validation:
            return Splits(train, validation, whole, test)
    if owner.named_twice:  # There are only seeds, so no trial runs.
        return Splits(whole, test, whole, test)
    train, validation = owner.set_aside(whole, one_in=5)
    if validation.within and validation.within[1] == [*range(train.size, whole.size)]:
        # The two parts lie end to end, so their features also serve for the whole.
        whole = owner.same_images(whole, dataclasses.replace(whole, parts=(train, validation)))
    return Splits(train, validation, whole, test)
