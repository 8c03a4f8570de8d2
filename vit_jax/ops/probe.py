"""Fits a linear head to features on the host, with a weight decay that cross-validation chooses.

scikit-learn's models can't start from given outputs, as a head with some trained rows needs.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Rows = Float[np.ndarray, "points outputs"]
# Takes outputs and targets, and returns the summed loss and its gradient.
Loss = Callable[[Rows, Rows], tuple[float, Rows]]

_DECAYS = (1e5, 1e4, 1e3, 1e2, 1e1, 1e0, 1e-1)  # For standardised features, the strongest first.
_FOLDS, _ITERATIONS = 3, 60


class Probe(NamedTuple):
    """A fitted head. If it `adds_to_start`, its outputs are to be added to the given ones."""

    kernel: Float[np.ndarray, "width outputs"]
    bias: Float[np.ndarray, " outputs"]
    adds_to_start: bool


def softmax_loss(logits: Rows, targets: Rows) -> tuple[float, Rows]:
    """Returns the cross-entropy with one-hot targets, and its gradient."""
    logits = logits - logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return -float((targets * logits).sum(dtype=float)), np.exp(logits) - targets


def sigmoid_loss(logits: Rows, targets: Rows) -> tuple[float, Rows]:
    """Returns the binary cross-entropy, and its gradient."""
    totals = np.logaddexp(0, logits)
    return float((totals - targets * logits).sum(dtype=float)), np.exp(logits - totals) - targets


def squared_loss(values: Rows, targets: Rows) -> tuple[float, Rows]:
    """Returns half of the squared error, and its gradient."""
    return float(np.square(values - targets).sum(dtype=float)) / 2, values - targets


def fit_probe(
    x: Float[np.ndarray, "points width"], targets: Rows, loss: Loss, start: Rows
) -> Probe:
    """Returns the head with the least held-out loss. `start` has an earlier head's outputs."""
    mean, deviations = x.mean(axis=0), x.std(axis=0)
    # A unit that hardly fires on these few images may well do so on others.
    deviations = np.maximum(deviations, max(deviations.mean() / 4, 1e-6))
    inputs = np.c_[(x - mean) / deviations, np.ones(len(x))].astype(np.float32)
    targets, start = targets.astype(np.float32), start.astype(np.float32)

    offsets = {False: np.zeros_like(start)} | ({True: start} if start.any() else {})
    tried = {adds: _best_decay(inputs, targets, loss, x) for adds, x in offsets.items()}
    adds = min(tried, key=lambda adds: tried[adds][0])
    _, decay, weights = tried[adds]
    weights = _minimise(inputs, targets, loss, offsets[adds], decay, weights)
    kernel = weights[:-1] / deviations[:, None]
    return Probe(kernel, weights[-1] - mean @ kernel, adds)


def _best_decay(
    inputs: np.ndarray, targets: Rows, loss: Loss, offsets: Rows
) -> tuple[float, float, np.ndarray]:
    """Returns the least held-out loss, the decay that gives it, and weights to go on from."""
    folds = np.empty(len(inputs), int)
    folds[np.argsort(targets.argmax(axis=1), kind="stable")] = np.arange(len(inputs)) % _FOLDS
    weights = [np.zeros((inputs.shape[1], targets.shape[1]))] * _FOLDS
    best = (math.inf, _DECAYS[0], weights[0])
    for decay in _DECAYS:
        total = 0.0
        for fold in range(_FOLDS):
            rest, held = folds != fold, folds == fold
            known = inputs[rest], targets[rest], loss, offsets[rest]
            weights[fold] = _minimise(*known, decay, weights[fold])
            total += loss(offsets[held] + inputs[held] @ weights[fold], targets[held])[0]
        if total > 1.01 * best[0]:  # Weaker decays would only fit the noise more.
            break
        best = min(best, (total, decay, weights[0]), key=lambda x: x[0])
    return best


def _minimise(
    inputs: np.ndarray, targets: Rows, loss: Loss, offsets: Rows, decay: float, first: np.ndarray
) -> np.ndarray:
    """Runs L-BFGS. The last row of the weights is the bias, which hardly decays."""
    from scipy import optimize  # Importing it takes a noticeable time.

    decays = np.r_[np.full(len(first) - 1, decay), 0.1][:, None]
    # Scaling the rows by their curvature lets the bias move as fast as the rest.
    scales = (decays + len(inputs) / targets.shape[1]) ** -0.5

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(first.shape) * scales
        value, slopes = loss(offsets + inputs @ weights.astype(np.float32), targets)
        gradient = inputs.T @ slopes + decays * weights
        return value + float((decays * weights**2).sum()) / 2, (gradient * scales).ravel()

    options = {"maxiter": _ITERATIONS, "maxcor": 5, "ftol": 1e-4}
    found = optimize.minimize(
        objective, (first / scales).ravel(), jac=True, method="L-BFGS-B", options=options
    )
    return np.asarray(found.x.reshape(first.shape) * scales)
