"""Whether a converted graph gives the model's outputs, where ties let it choose otherwise."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool

from vit_jax.errors import NotFiniteOutputError, UserError

Detections = Mapping[str, np.ndarray]  # One image's, with a row for each.

_TOLERANCE = 1e-4  # Of the largest output, or of 1 if that is less.
_DETECTION_TOLERANCE = 1e-3  # A region's rounding moves what is read from it.
_LEAST_OBJECTS = 0.8
_LEAST_PIXELS = 0.99


def require_close(found: np.ndarray, expected: np.ndarray) -> None:
    """For outputs that vary smoothly."""
    if not np.isfinite(expected).all():
        raise NotFiniteOutputError
    gap = np.abs(found - expected).max()
    if not gap <= _TOLERANCE * max(np.abs(expected).max(), 1):
        raise _refusal(f"outputs are {gap:.1e} from the model's")


def require_same_labels(found: np.ndarray, expected: np.ndarray) -> None:
    """Two classes tie along their border."""
    if (share := np.mean(found == expected)) < _LEAST_PIXELS:
        raise _refusal(f"label map has the model's class at only {share:.1%} of the pixels")


def require_same_objects(found: Detections, expected: Detections, *shaken: Detections) -> None:
    """`shaken` are the model's results when its weights are moved by a little more than rounding.

    What that changes was decided by a tie, and is excused. A few other ties may have gone unseen.
    """
    steady = np.all([_among(expected, other) for other in shaken], axis=0)
    if not steady.any():
        require_close(found["scores"][:1], expected["scores"][:1])
    kept = _among(expected, found)[steady]
    if kept.sum() < int(_LEAST_OBJECTS * len(kept) + 0.5):
        raise _refusal(f"detections have only {kept.sum()} of {len(kept)} of the model's")


def _among(wanted: Detections, others: Detections) -> Bool[np.ndarray, " rows"]:
    """The objects that `others` has too, in any order."""
    alike = (wanted["labels"][:, None] == others["labels"]) & (others["labels"] >= 0)
    for name in wanted.keys() - {"labels"}:
        limit = _DETECTION_TOLERANCE * max(np.abs(wanted[name]).max(), 1)
        theirs = others[name].reshape(len(others[name]), -1)
        alike &= [np.abs(theirs - row.ravel()).max(axis=1) <= limit for row in wanted[name]]
    return np.asarray(alike.any(axis=1))


def _refusal(fault: str) -> UserError:
    return UserError(f"The converted graph's {fault}, so it is not written.")
