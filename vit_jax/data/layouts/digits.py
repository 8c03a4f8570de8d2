"""Provides scikit-learn's 1,797 digits (Alpaydin and Kaynak, 1998), which need no download."""

import numpy as np

from vit_jax.data.pixel_range import Pixels
from vit_jax.data.source import Address, Split, select


class DigitsDataset:
    """Grey 8x8 images. Every fifth is in `test`, and the rest in `train`."""

    classes: tuple[str, ...] = tuple("0123456789")
    ordered = True

    def __init__(self) -> None:
        import sklearn.datasets  # It takes a second.

        digits = sklearn.datasets.load_digits()
        grey = np.round(digits.images * (255 / 16)).astype(np.uint8)
        self._images, self._labels = np.stack([grey] * 3, axis=-1), digits.target

    def split(self, spec: str) -> Split:
        """Returns `train`, `test`, or slices of them."""
        indices = self._indices(spec)

        def read(index: int) -> tuple[Pixels, int]:
            return self._images[indices[index]], int(self._labels[indices[index]])

        return Split(spec, len(indices), read, f"digits {spec}")

    def evaluation_split(self) -> str:
        """Returns `test`."""
        return "test"

    def overlap(self, first: str, second: str) -> int:
        """Returns the number of images that two splits have in common."""
        return len(np.intersect1d(self._indices(first), self._indices(second)))

    def _indices(self, spec: str) -> list[int]:
        every = range(len(self._labels))
        return select(spec, {"train": [i for i in every if i % 5], "test": every[::5]})


def open_layout(address: Address) -> DigitsDataset | None:
    """Opens the data set that is named `digits`, and no other."""
    return DigitsDataset() if address.name == "digits" else None
