"""From a model's outputs on its canvas to results in the original image's pixels."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from vit_jax.data.dense import canvas
from vit_jax.data.dense.source import Size
from vit_jax.errors import NotFiniteOutputError

_LOGIT_STRIDE = 4


def label_map(
    logits: Float[np.ndarray, "rows columns classes"], size: Sequence[int], original: Size
) -> Int[np.ndarray, "height width"]:
    """Each pixel's likeliest class, from the coarse logits of an image of `size` on its canvas.

    As in the authors' code, logits go to that size and then to the original. One class at a time
    keeps a large photograph within memory.
    """
    height, width = map(int, size)
    logits = logits[: height // _LOGIT_STRIDE, : width // _LOGIT_STRIDE]
    if not np.isfinite(logits).all():
        raise NotFiniteOutputError
    best, labels = np.full(original, -np.inf, np.float32), np.zeros(original, np.int16)
    for index, plane in enumerate(np.ascontiguousarray(logits.transpose(2, 0, 1))):
        plane = canvas.resized(canvas.resized(plane, (height, width)), original)
        np.copyto(labels, index, where=plane > best)
        np.maximum(best, plane, out=best)
    return labels


def detections(
    outputs: Mapping[str, np.ndarray], size: Sequence[int], original: Sequence[int]
) -> dict[str, np.ndarray]:
    """One image's outputs of a detector without the spare rows, and with the boxes scaled back."""
    if not np.isfinite(outputs["scores"]).all():
        raise NotFiniteOutputError
    found = {name: x[outputs["labels"] >= 0] for name, x in outputs.items()}
    scale = np.tile(np.divide(original, size)[::-1], 2)
    return found | {"boxes": (found["boxes"] * scale).astype(np.float32)}


def pasted(
    probabilities: Float[np.ndarray, "side side"], box: Float[np.ndarray, " 4"], size: Sequence[int]
) -> Bool[np.ndarray, "height width"]:
    """Stretches a mask over its box, sampling at the pixels' centres with zeros around it."""
    mask, side = np.zeros(size, np.bool_), len(probabilities)
    spans, weights = [], []
    for start, stop, length in zip(box[1::-1], box[:1:-1], size, strict=True):
        spans.append(slice(max(int(start) - 1, 0), min(int(stop) + 2, length)))
        centres = np.arange(spans[-1].start, spans[-1].stop) + 0.5
        places = (centres - start) / max(stop - start, 1e-6) * side - 0.5
        weights.append(np.maximum(1 - abs(places[:, None] - np.arange(side)), 0))
    mask[*spans] = weights[0] @ probabilities @ weights[1].T >= 0.5
    return mask


def on_canvas(
    outputs: Mapping[str, np.ndarray], size: Sequence[int], shape: tuple[int, ...]
) -> dict[str, np.ndarray]:
    """`detections` where they are, with any `masks` pasted onto a canvas of that shape."""
    found = detections(outputs, size, size)
    if "mask_probabilities" in found:
        found["masks"] = np.zeros((len(found["boxes"]), *shape), np.bool_)
        for row, pair in enumerate(zip(found["mask_probabilities"], found["boxes"], strict=True)):
            found["masks"][row, : size[0], : size[1]] = pasted(*pair, size)
    return found
