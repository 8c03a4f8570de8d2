"""Which images some weights have trained on without labels, from one workdir to the next."""

import io
import logging
from collections.abc import Iterable

import numpy as np

from vit_jax.checkpoints.saved import workdir_of
from vit_jax.checkpoints.sources import place_of
from vit_jax.data.source import Source
from vit_jax.errors import UserError
from vit_jax.names import printable
from vit_jax.tasks import leaks

_LOG = logging.getLogger(__name__)

RECORD = "unlabelled.npy"
_NONE = np.zeros(0, np.uint64)


def seen_by(source: str) -> np.ndarray:
    """The digests in a workdir's record. Other sources have none."""
    record = workdir_of(place_of(source)) / RECORD
    try:
        return np.load(io.BytesIO(record.read_bytes())) if record.exists() else _NONE
    except (ValueError, EOFError) as error:
        raise UserError(f"{record} is damaged ({error}).") from error


def require_unseen(source: str, seen: np.ndarray, scored: Source, remedy: str | None) -> None:
    """Refuses to score images that the weights saw or, with no `remedy`, warns of it."""
    if len(seen) and len(found := np.flatnonzero(leaks.among(leaks.digests_of(scored), seen))):
        first = getattr(scored, "name_of", "number {}".format)(int(found[0]))
        fault = (
            f"{source} is trained on {len(found)} of the images in {scored.name} as unlabelled "
            f"ones, such as {printable(first)}, which flatters the score"
        )
        if remedy:
            raise UserError(f"{fault}; {remedy}.")
        _LOG.warning("%s.", fault)


def union(parts: Iterable[np.ndarray | None]) -> np.ndarray:
    """Of some digests."""
    return np.unique(np.concatenate([_NONE, *(x for x in parts if x is not None)]))


def as_file(seen: np.ndarray) -> bytes:
    """The contents of `RECORD`."""
    np.save(file := io.BytesIO(), seen)
    return file.getvalue()
