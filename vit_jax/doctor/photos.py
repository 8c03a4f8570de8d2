"""Made-up photographs, on which `vit-jax doctor` trains if it is given no recipe."""

from pathlib import Path

import numpy as np
from PIL import Image

_CLASSES, _IMAGES = 8, 32


def write_photos(root: Path) -> None:
    """Writes class folders of JPEGs that are as large as ImageNet's, and the same on every host."""
    rng = np.random.default_rng(0)
    for split, count in (("train", _IMAGES), ("test", 1)):
        for label in range(_CLASSES):
            (folder := root / split / str(label)).mkdir(parents=True)
            for index in range(count):
                noise = rng.integers(256, size=(94, 125, 3), dtype=np.uint8)
                Image.fromarray(noise).resize((500, 375)).save(folder / f"{index}.jpg", quality=90)
