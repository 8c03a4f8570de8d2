"""A new augmentation: Gaussian noise of a random strength.

python examples/new_augmentation.py runs/noise
vit-jax --import=examples/new_augmentation.py --config=demo --config.aug.custom=noise --workdir=DIR
"""

import sys
from typing import Any

import jax
from jaxtyping import Array

import vit_jax


class Noise(vit_jax.Augmentation):
    """Adds noise whose standard deviation is drawn for each image, up to a limit."""

    def __init__(self, limit: float) -> None:
        self.limit = limit

    def __call__(self, key: Array, image: Array) -> Array:
        """Returns one image with noise added. Its values run from 0 to 1."""
        strength_key, noise_key = jax.random.split(key)
        strength = jax.random.uniform(strength_key, maxval=self.limit)
        return (image + strength * jax.random.normal(noise_key, image.shape)).clip(0, 1)


vit_jax.register("noise", Noise(0.2))


def main(workdir: str, **changes: Any) -> dict[str, Any]:
    """Trains the demo's small ViT on scikit-learn's digits, with the noise."""
    return vit_jax.train("demo", workdir, {"aug.custom": "noise", **changes})


if __name__ == "__main__":
    print(main(sys.argv[1]))
