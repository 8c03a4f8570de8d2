"""Which images some weights have trained on without labels, from one workdir to the next."""

import io
import logging
from collections.abc import Iterable
from typing import Any

import numpy as np

from vit_jax.checkpoints.saved import workdir_of
from vit_jax.checkpoints.sources import place_of
from vit_jax.data.source import Split
from vit_jax.errors import UserError
from vit_jax.names import printable
from vit_jax.tasks import leaks

_LOG = logging.getLogger(__name__)

RECORD = "unlabelled.npy"


def seen_by(source: str) -> np.ndarray:
    """The digests in a workdir's record. Other sources have none."""
    record = workdir_of(place_of(source)) / RECORD
    try:
        return np.load(io.BytesIO(record.read_bytes())) if record.exists() else np.zeros(0, "u8")
    except (ValueError, EOFError) as error:
        raise UserError(f"{record} is damaged ({error}).") from error


def require_unseen(source: str, seen: np.ndarray, scored: Any, remedy: str | None) -> None:
    """Refuses to score images that the weights saw or, with no `remedy`, warns of it."""
    if not (len(seen) and isinstance(scored, Split)):
        return
    if len(found := np.flatnonzero(leaks.among(leaks.digests_of(scored), seen))):
        fault = (
            f"{source} was trained on {len(found)} of the images in {scored.name} as unlabelled "
            f"ones, such as {printable(scored.name_of(int(found[0])))}, which flatters the score"
        )
        if remedy:
            raise UserError(f"{fault}; {remedy}.")
        _LOG.warning("%s.", fault)


def record_of(parts: Iterable[np.ndarray | None]) -> bytes | None:
    """The file for the union of some digests, unless there are none."""
    if not (known := [x for x in parts if x is not None and len(x)]):
        return None
    np.save(file := io.BytesIO(), np.unique(np.concatenate(known)))
    return file.getvalue()
