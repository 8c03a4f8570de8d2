"""Maps a dense model's outputs from its canvas back to the original image's pixels."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from vit_jax.data.dense import canvas
from vit_jax.data.dense.canvas import Size
from vit_jax.errors import NotFiniteOutputError

BOXES = ("boxes", "mask_regions")  # The outputs of a detector that are in pixels.
LOGIT_STRIDE = 4  # A segmenter's logits are this much coarser than its input.


def label_map(
    logits: Float[np.ndarray, "rows columns classes"], size: Sequence[int], original: Size
) -> Int[np.ndarray, "height width"]:
    """Returns each pixel's likeliest class, from the logits of an image of `size` on its canvas.

    As in the PVT authors' code, the logits are resized to `size` and then to `original`. Taking one
    class at a time keeps a large photograph within memory.
    """
    height, width = map(int, size)
    logits = logits[: height // LOGIT_STRIDE, : width // LOGIT_STRIDE]
    if not np.isfinite(logits).all():
        raise NotFiniteOutputError
    best, labels = np.full(original, -np.inf, np.float32), np.zeros(original, np.int16)
    for index, plane in enumerate(np.ascontiguousarray(logits.transpose(2, 0, 1))):
        plane = canvas.resize(canvas.resize(plane, (height, width)), original)
        np.copyto(labels, index, where=plane > best)
        np.maximum(best, plane, out=best)
    return labels


def rescale_detections(
    outputs: Mapping[str, np.ndarray], size: Sequence[int], original: Sequence[int]
) -> dict[str, np.ndarray]:
    """Drops the padding rows of one image's detections, and scales the boxes to `original`."""
    if not np.isfinite(outputs["scores"]).all():
        raise NotFiniteOutputError
    found = {name: x[outputs["labels"] >= 0] for name, x in outputs.items()}
    scale = np.tile(np.divide(original, size)[::-1], 2)
    return found | {x: (found[x] * scale).astype(np.float32) for x in BOXES if x in found}


def mask_of(
    found: Mapping[str, np.ndarray], row: int, size: Sequence[int]
) -> Bool[np.ndarray, "height width"] | None:
    """Returns a detection's mask as a bitmap of `size`, or None if the model predicts no masks."""
    if "mask_probabilities" in found:
        return paste_mask(found["mask_probabilities"][row], found["boxes"][row], size)
    if "mask_logits" not in found:
        return None
    left, top, right, bottom = np.rint(found["mask_regions"][row]).astype(int).tolist()
    logits = canvas.resize(found["mask_logits"][row], (bottom - top, right - left))
    mask = np.zeros(size, np.bool_)
    mask[top:bottom, left:right] = logits[: size[0] - top, : size[1] - left] > 0
    return mask


def paste_mask(
    probabilities: Float[np.ndarray, "side side"], box: Float[np.ndarray, " 4"], size: Sequence[int]
) -> Bool[np.ndarray, "height width"]:
    """Returns a bitmap of `size`, in which a small mask is resized bilinearly to fill its box."""
    mask, side = np.zeros(size, np.bool_), len(probabilities)
    spans, weights = [], []
    left, top, right, bottom = box
    for start, stop, length in ((top, bottom, size[0]), (left, right, size[1])):
        # Interpolation reaches past the box, so it gets a margin of a pixel on each side.
        spans.append(slice(max(int(start) - 1, 0), min(int(stop) + 2, length)))
        centres = np.arange(spans[-1].start, spans[-1].stop) + 0.5
        places = (centres - start) / max(stop - start, 1e-6) * side - 0.5
        weights.append(np.maximum(1 - abs(places[:, None] - np.arange(side)), 0))
    mask[*spans] = weights[0] @ probabilities @ weights[1].T >= 0.5
    return mask


def on_canvas(
    outputs: Mapping[str, np.ndarray], size: Sequence[int], shape: tuple[int, ...]
) -> dict[str, np.ndarray]:
    """Returns one image's detections unscaled, with any `masks` pasted on a canvas of `shape`."""
    found = rescale_detections(outputs, size, size)
    if found.keys() & {"mask_probabilities", "mask_logits"}:
        found["masks"] = np.zeros((len(found["boxes"]), *shape), np.bool_)
        for row in range(len(found["boxes"])):
            found["masks"][row, : size[0], : size[1]] = mask_of(found, row, size)
    return found
