"""Makes altered copies of a split, for the checks of mirroring and cropping."""

from collections.abc import Callable

import numpy as np

from vit_jax.data.source import Split
from vit_jax.weights.weights import Weights


def altered(
    split: Split, weights: Weights, name: str, change: Callable[[np.ndarray, int], np.ndarray]
) -> Split:
    """Returns a split with the same labels, whose image `index` is `change(pixels, index)`."""
    readable = split.with_pixel_options(weights.preprocessing.pixel_options)

    def read(index: int) -> tuple[np.ndarray, int]:
        pixels, label = readable.read(index)
        return change(pixels, index).copy(), label

    fingerprint = f"{split.fingerprint} {name}"
    return Split(f"its {name}", split.size, read, fingerprint, read_label=split.read_label)
