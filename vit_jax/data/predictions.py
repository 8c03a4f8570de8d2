"""Turns a classifier's outputs for one image into the result of `predict`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float


def predictions(
    outputs: Float[np.ndarray, " classes"], problem: str, names: Sequence[str], top_k: int
) -> list[dict[str, Any]]:
    """Returns the `top_k` likeliest classes, best first, or all of a regression's targets."""
    if problem == "regression":
        targets = enumerate(outputs.tolist())
        return [{"index": index, "label": names[index], "value": x} for index, x in targets]
    logits = outputs.astype(np.float64)
    totals = np.logaddexp(0, logits) if problem == "multi_label" else np.logaddexp.reduce(logits)
    probabilities = np.exp(logits - totals).astype(np.float32)
    return [
        {"index": index, "label": names[index], "probability": float(probabilities[index])}
        for index in np.argsort(-logits, kind="stable")[:top_k].tolist()
    ]
