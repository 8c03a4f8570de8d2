"""A loop of one's own around `Model`: sharpness-aware steps (Foret et al., arXiv 2010.01412).

It then measures the sharpness, by Hessian-vector products, and exports the result.

    python examples/own_loop.py sam.npz
"""

import sys
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Array
from sklearn.datasets import load_digits

import vit_jax

RADIUS, BATCH = 0.05, 64


def unit(tree: Any) -> Any:
    """The same direction, with a length of 1."""
    return optax.tree.scale(1 / optax.tree.norm(tree), tree)


def main(out: str, steps: int = 600, **fields: Any) -> dict[str, float]:
    """Trains on scikit-learn's digits. `fields` change the model's."""
    digits = load_digits()
    images = np.stack([digits.images / 8 - 1] * 3, axis=-1).astype(np.float32)
    train, test = np.split(np.random.default_rng(0).permutation(len(images)), [1500])
    model = vit_jax.create("ViT-Micro_2", num_classes=10, image_size=8, **fields)
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 10, steps))

    @jax.grad
    def gradient(params: Any, images: Array, labels: Array) -> Array:
        logits = model.module.apply({"params": params}, images, train=False)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(params: Any, state: Any, *batch: Array) -> tuple[Any, Any]:
        worst = optax.tree.add_scale(params, RADIUS, unit(gradient(params, *batch)))
        changes, state = optimizer.update(gradient(worst, *batch), state)
        return optax.apply_updates(params, changes), state

    params = model.variables["params"]
    state = optimizer.init(params)
    for rows in np.random.default_rng(1).choice(train, (steps, BATCH)):
        params, state = step(params, state, images[rows], digits.target[rows])
    model.variables = {"params": params}
    model.export(out, "npz", overwrite=True)

    @jax.jit
    def hessian_times(direction: Any, *batch: Array) -> Any:
        return jax.jvp(lambda x: gradient(x, *batch), (params,), (unit(direction),))[1]

    direction = params
    for _ in range(20):  # The power method.
        direction = hessian_times(direction, images[test], digits.target[test])
    accuracy = (model(images[test]).argmax(axis=-1) == digits.target[test]).mean()
    return {"accuracy": float(accuracy), "sharpness": float(optax.tree.norm(direction))}


if __name__ == "__main__":
    print(main(sys.argv[1]))
