"""Draws training images as the model will see them, with their targets."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from PIL import Image

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings
from vit_jax.data.augment import batch_augment
from vit_jax.data.decode import Pixels
from vit_jax.data.unlabelled import NO_LABEL
from vit_jax.errors import abridged
from vit_jax.visualize.sheets import contact_sheet

SHOWN = 24


def draw_examples(
    batch: Mapping[str, np.ndarray],
    classes: Sequence[str],
    problem: str,
    aug: AugmentSettings,
    preprocessing: Preprocessing,
) -> Image.Image:
    """Returns a sheet of the first images of a training batch, after every augmentation."""
    batch = {name: x[:SHOWN] for name, x in batch.items()}
    rows = range(len(batch["image"]))
    if "size" in batch:  # Only the batches of dense tasks have sizes.
        tiles = [_scene({name: x[row] for name, x in batch.items()}, classes) for row in rows]
    else:
        inputs, _ = batch_augment.apply(batch, np.zeros((len(rows), 1)), aug, preprocessing)  # type: ignore[arg-type]
        levels = (np.asarray(inputs) * preprocessing.std + preprocessing.mean).clip(0, 1) * 255
        pixels = np.broadcast_to(levels.round(), (*levels.shape[:3], 3)).astype(np.uint8, "C")
        tiles = [(_caption(batch["label"][row], classes, problem), pixels[row]) for row in rows]
    tiles = [x if batch["mask"][row] else ("unreadable", x[1]) for row, x in enumerate(tiles)]
    return contact_sheet(tiles, columns=6)


def _caption(label: np.ndarray, classes: Sequence[str], problem: str) -> str:
    if not label.ndim:
        return "(no label)" if label == NO_LABEL else classes[int(label)]
    if problem == "regression":
        return abridged([f"{name} {x:.4g}" for name, x in zip(classes, label, strict=True)], 3)
    return abridged([classes[x] for x in np.flatnonzero(label).tolist()], 4) or "(none)"


def _scene(example: Mapping[str, np.ndarray], classes: Sequence[str]) -> tuple[str, Pixels]:
    """Returns a dense example's caption, and its image with its boxes, masks or label map."""
    pixels, labels = example["image"].copy(), example["labels"]
    colours = np.random.default_rng(0).integers(64, 256, (len(classes), 3))
    if "boxes" in example:
        for slot in np.flatnonzero(labels >= 0):
            colour = colours[labels[slot]]
            if "masks" in example:
                inside = np.unpackbits(example["masks"][slot], axis=-1).astype(bool)
                pixels[inside] = (pixels[inside] + colour) // 2
            x1, y1, x2, y2 = example["boxes"][slot].round().astype(int).tolist()
            cv2.rectangle(pixels, (x1, y1), (x2, y2), colour.tolist(), max(pixels.shape) // 200 + 1)
    else:
        pixels[labels >= 0] = (pixels[labels >= 0] + colours[labels[labels >= 0]]) // 2
    return abridged([classes[x] for x in np.unique(labels[labels >= 0])], 4), pixels
