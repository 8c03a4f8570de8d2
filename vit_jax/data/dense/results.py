"""Lists a dense model's results for one image, as `predict` returns them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vit_jax.data.dense import masks, restore
from vit_jax.data.dense.canvas import Size


def of_detector(
    outputs: Mapping[str, np.ndarray],
    size: Sequence[int],
    original: Size,
    names: Sequence[str],
    min_score: float = 0.0,
) -> list[dict[str, Any]]:
    """Returns each object's `index`, `label`, `score`, `box` and any `mask`, best first.

    The image has `size` on its canvas, and the boxes and masks are for its `original` size.
    """
    found, objects = restore.rescale_detections(outputs, size, original), []
    for row in np.flatnonzero(found["scores"] >= min_score).tolist():
        index, box = int(found["labels"][row]), found["boxes"][row]
        score = float(found["scores"][row])
        objects.append({"index": index, "label": names[index], "score": score, "box": box.tolist()})
        if (bitmap := restore.mask_of(found, row, original)) is not None:
            objects[-1]["mask"] = masks.encode_mask(bitmap)
    return objects


def of_label_map(labels: np.ndarray, names: Sequence[str]) -> list[dict[str, Any]]:
    """Returns each class's `index`, `label` and `fraction` of the pixels, largest first."""
    fractions = np.bincount(labels.ravel()) / labels.size
    return [
        {"index": index, "label": names[index], "fraction": float(fractions[index])}
        for index in np.argsort(-fractions, kind="stable").tolist()
        if fractions[index]
    ]
