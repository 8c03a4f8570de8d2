"""Checks that a converted graph gives the model's outputs, apart from how it breaks ties."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool

from vit_jax.errors import NotFiniteOutputError, UserError

Detections = Mapping[str, np.ndarray]  # One image's, with a row for each, the best first.

_TOLERANCE = 1e-4  # Of the largest output, or of 1 if that is less.
_DETECTION_TOLERANCE = 1e-3  # Rounding moves a region, and so the features read from it.
_MIN_SHARE_OF_OBJECTS = 0.8
_MIN_SHARE_OF_PIXELS = 0.99


def require_close(found: np.ndarray, expected: np.ndarray) -> None:
    """Refuses continuous outputs, such as logits, that differ by more than the tolerance."""
    if not np.isfinite(expected).all():
        raise NotFiniteOutputError
    gap = np.abs(found - expected).max()
    if not gap <= _TOLERANCE * max(np.abs(expected).max(), 1):
        raise _refusal(f"outputs are {gap:.1e} from the model's")


def require_same_labels(found: np.ndarray, expected: np.ndarray) -> None:
    """Refuses a label map that differs at more pixels than ties along class borders explain."""
    if (share := np.mean(found == expected)) < _MIN_SHARE_OF_PIXELS:
        raise _refusal(f"label map has the model's class at only {share:.1%} of the pixels")


def require_same_objects(found: Detections, expected: Detections, *perturbed: Detections) -> None:
    """Refuses detections that lack too many of the `expected` ones.

    `perturbed` are the model's results when its weights move by a little more than rounding. An
    object that they lack was decided by a tie, and is excused. If all are, only the best score is
    compared.
    """
    stable = np.all([_is_among(expected, other) for other in perturbed], axis=0)
    if not stable.any():
        require_close(found["scores"][:1], expected["scores"][:1])
    kept = _is_among(expected, found)[stable]
    if kept.sum() < int(_MIN_SHARE_OF_OBJECTS * len(kept) + 0.5):
        raise _refusal(f"detections have only {kept.sum()} of {len(kept)} of the model's")


def _is_among(wanted: Detections, others: Detections) -> Bool[np.ndarray, " rows"]:
    """Returns, for each wanted object, whether `others` has it in any row."""
    alike = (wanted["labels"][:, None] == others["labels"]) & (others["labels"] >= 0)
    for name in wanted.keys() - {"labels"}:
        limit = _DETECTION_TOLERANCE * max(np.abs(wanted[name]).max(), 1)
        theirs = others[name].reshape(len(others[name]), -1)
        alike &= [np.abs(theirs - row.ravel()).max(axis=1) <= limit for row in wanted[name]]
    return np.asarray(alike.any(axis=1))


def _refusal(fault: str) -> UserError:
    return UserError(f"The converted graph's {fault}, so it is not written.")
