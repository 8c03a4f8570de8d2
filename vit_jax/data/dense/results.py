"""What `predict` says of one image."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vit_jax.data.dense import masks, restore
from vit_jax.data.dense.source import Size


def of_detector(
    outputs: Mapping[str, np.ndarray],
    size: Sequence[int],
    original: Size,
    names: Sequence[str],
    min_score: float = 0.0,
) -> list[dict[str, Any]]:
    """Best first: each object's `index`, `label`, `score`, `box` and perhaps `mask`."""
    found, objects = restore.detections(outputs, size, original), []
    for row in np.flatnonzero(found["scores"] >= min_score):
        index, box = int(found["labels"][row]), found["boxes"][row]
        score = float(found["scores"][row])
        objects.append({"index": index, "label": names[index], "score": score, "box": box.tolist()})
        if "mask_probabilities" in found:
            bitmap = restore.pasted(found["mask_probabilities"][row], box, original)
            objects[-1]["mask"] = masks.encoded(bitmap)
    return objects


def of_label_map(labels: np.ndarray, names: Sequence[str]) -> list[dict[str, Any]]:
    """Largest first: each class's `index`, `label` and `fraction` of the pixels."""
    fractions = np.bincount(labels.ravel()) / labels.size
    return [
        {"index": index, "label": names[index], "fraction": float(fractions[index])}
        for index in np.argsort(-fractions, kind="stable").tolist()
        if fractions[index]
    ]
