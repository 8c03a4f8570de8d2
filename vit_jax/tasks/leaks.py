"""Keeping evaluation images out of what is trained on without labels.

An image is known by a digest of its decoded pixels, so its name and its container do not matter.
"""

import hashlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from vit_jax.console import progress_bar
from vit_jax.data.decode import UnreadableImageError
from vit_jax.data.images import layers_of
from vit_jax.data.source import Source, Split
from vit_jax.devices import hosts
from vit_jax.errors import UserError
from vit_jax.names import printable
from vit_jax.tasks.start import Data

_LOG = logging.getLogger(__name__)

_UNREADABLE, _AT_ONCE = 0, 1024


def digests_of(split: Source) -> np.ndarray:
    """64 bits for each image. The hosts share the reading, and all get the whole."""
    stored = getattr(split, "read_stored", None)

    def digest(index: int) -> int:
        try:
            colour, alpha = (
                layers_of(*stored(index)[:2]) if stored else (split.read(index)[0], None)
            )
        except UnreadableImageError:
            return _UNREADABLE
        found = hashlib.sha256(np.ascontiguousarray(colour).data)
        if alpha is not None and alpha.min() < 255:
            found.update(alpha.tobytes())
        return int.from_bytes(found.digest()[:8])

    ours: list[int] = []
    indices = np.array_split(np.arange(split.size), jax.process_count())[jax.process_index()]
    firsts = range(0, len(indices), _AT_ONCE)
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress_bar("Checking", len(firsts)) as step:
        for first in firsts:
            ours += pool.map(digest, indices[first : first + _AT_ONCE].tolist())
            step()
    return np.array([x for part in hosts.gather(ours) for x in part], np.uint64)


def among(digests: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of some images are also among others."""
    return np.isin(digests, others) & (digests != _UNREADABLE)


def screened(
    images: Split, data: Data, leaks: str, labelled: np.ndarray | None = None
) -> tuple[Split, np.ndarray]:
    """The images that may be trained on, and their digests.

    Those of the validation split are left out, and so are any that are `labelled` already.
    `leaks` says what becomes of the evaluation split's.
    """
    digests = digests_of(images)
    kept = np.ones(images.size, bool) if labelled is None else ~among(digests, labelled)
    if data.validation:
        kept &= ~among(digests, digests_of(data.validation))
    scored = digests_of(test := data.reported or data.test)
    if len(leaked := np.flatnonzero(kept & among(digests, scored))):
        first, twin = int(leaked[0]), int((scored == digests[leaked[0]]).argmax())
        fault = (
            f"{len(leaked)} of the unlabelled images are also in {test.name}, which is "
            f"scored: {printable(images.name_of(first))} is {printable(test.name_of(twin))}"
        )
        if leaks == "refuse":
            raise UserError(f"{fault}. Remove them, or set leaks=drop to train without them.")
        _LOG.warning("%s. They are %s.", fault, "left out" if leaks == "drop" else "trained on")
        kept[leaked] = leaks == "allow"
    if not kept.any():
        raise UserError(f"Every image of {images.name} is labelled already, or is to be scored.")
    if not kept.all():
        images = images.subset(images.name, np.flatnonzero(kept).tolist())
    return images, digests[kept]
