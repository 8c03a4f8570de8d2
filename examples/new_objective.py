"""A new objective: telling how an image was turned (Gidaris et al., arXiv 1803.07728).

It reads no labels, and its workdir is a source of weights for `pretrained`.

    python examples/new_objective.py runs/rotation
    vit-jax --import=examples/new_objective.py --config=demo --config.task=rotation --workdir=runs/r
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

import vit_jax


class Rotation(vit_jax.Objective):
    """The model has four outputs, one for each number of quarter turns."""

    def outputs(self, classes: tuple[str, ...]) -> tuple[str, ...]:
        """In place of the data's classes."""
        return ("0", "90", "180", "270")

    def losses(self, model: Any, batch: Any, key: Array) -> dict[str, Array]:
        """Each image gets one random turn."""
        turns = jax.random.randint(key, (len(batch.images),), 0, 4)
        images = turned(batch.images)[turns, jnp.arange(len(turns))]
        return {"turn": optax.softmax_cross_entropy_with_integer_labels(model(images), turns)}

    def scores(self, model: Any, batch: Any) -> dict[str, Array]:
        """Each image is scored on all four."""
        guesses = jax.vmap(model)(turned(batch.images)).argmax(axis=-1)
        return {"turn_accuracy": (guesses == jnp.arange(4)[:, None]).mean(axis=0)}


def turned(images: Array) -> Array:
    """From (batch, side, side, 3) to (4, batch, side, side, 3)."""
    return jnp.stack([jnp.rot90(images, turns, axes=(1, 2)) for turns in range(4)])


vit_jax.register("rotation", Rotation())


def main(workdir: str, **changes: Any) -> dict[str, Any]:
    """Trains the demo's small ViT on scikit-learn's digits."""
    return vit_jax.train("demo", workdir, changes, task=Rotation())


if __name__ == "__main__":
    print(main(sys.argv[1]))
