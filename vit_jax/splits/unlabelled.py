"""Keeping held-out images out of the extra, unlabelled images that a student is trained on."""

import logging
from typing import Any

import numpy as np

from vit_jax.errors import UserError
from vit_jax.ops.image_copies import find_copies, has_digest
from vit_jax.splits.hashing import hash_images, name_of

_LOG = logging.getLogger(__name__)


def usable_unlabelled(
    images: Any, labelled: Any, validation: Any, test: Any, leaks: str
) -> tuple[Any, np.ndarray]:
    """Returns the unlabelled images that may be trained on, and their hashes.

    Those that are in the `labelled` or the `validation` split are left out. `leaks` says what
    becomes of those in `test`: `refuse`, `drop` or `allow`.
    """
    hashes = hash_images(images)
    kept = ~has_digest(hashes, hash_images(labelled)["digest"])
    if validation:
        kept &= ~has_digest(hashes, find_copies(hash_images(validation), hashes).second)
    scored = hash_images(test)
    copies = find_copies(scored, hashes[kept])
    if (leaked := kept & has_digest(hashes, copies.second)).any() and leaks != "allow":
        first = leaked.argmax()
        twin = has_digest(scored, copies.first[copies.second == hashes["digest"][first]]).argmax()
        fault = (
            f"{leaked.sum()} of the unlabelled images are also in {test.name}, which is scored: "
            f"{name_of(images, first)} is {name_of(test, twin)}"
        )
        if leaks == "refuse":
            raise UserError(f"{fault}. Remove them, or set leaks=drop to train without them.")
        _LOG.info("%s. They are left out.", fault)
        kept &= ~leaked
    if not kept.any():
        raise UserError(f"Every image of {images.name} is labelled already, or is to be scored.")
    if not kept.all():
        images = images.subset(images.name, np.flatnonzero(kept).tolist())
    return images, hashes[kept]
