"""Ridge regression onto classes, on the host."""

import numpy as np
from jaxtyping import Float, Int


def ridge(
    x: Float[np.ndarray, "points width"],
    labels: Int[np.ndarray, " points"],
    classes: int,
    l2: float,
) -> Float[np.ndarray, "width classes"]:
    """Returns the W that minimises |XW - Y|^2 + l2 |W|^2, where Y is 1 at the label and else -1."""
    points, width = x.shape
    if points < width:  # The same weights, from a smaller system.
        y = np.where(labels[:, None] == np.arange(classes), 1.0, -1.0)
        return x.T @ np.linalg.solve(x @ x.T + l2 * np.eye(points), y)
    sums = np.zeros((classes, width))
    np.add.at(sums, labels, x)  # With 21,000 classes, Y itself would not fit in memory.
    return np.linalg.solve(x.T @ x + l2 * np.eye(width), (2 * sums - x.sum(axis=0)).T)
