"""A new attention inside PVT: ReLU linear attention (Katharopoulos et al., arXiv 2006.16236).

Its cost grows only in step with the number of tokens, so the spatial reduction can go.

    python examples/new_attention.py runs/linear
    vit-jax --import=examples/new_attention.py --config=pvt_i1k:pvt_linear --workdir=runs/i1k
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

import vit_jax
from vit_jax import models


class LinearAttention(models.Attention):
    """phi(q) (phi(k)^T v), normalised. The projections around it are the usual ones."""

    def attend(self, query: Array, key: Array, value: Array, **_: Any) -> Array:
        """Each is (batch, tokens, heads, d)."""
        query, key = jax.nn.relu(query) + 1e-3, jax.nn.relu(key) + 1e-3
        summary = jnp.einsum("bkhd,bkhe->bhde", key, value)
        total = jnp.einsum("bqhd,bhd->bqh", query, key.sum(axis=1))
        return jnp.einsum("bqhd,bhde->bqhe", query, summary) / total[..., None]


vit_jax.register(
    "pvt_linear",
    models.get_model("pvt_v2_b0", attention_layer=LinearAttention, sr_ratios=(1, 1, 1, 1)),
)


def main(workdir: str, **changes: Any) -> dict[str, Any]:
    """Trains a shallow one on scikit-learn's digits."""
    keys = {"dataset": "digits", "pp.flip": False, "batch": 64, "model.depths": (1, 1, 1, 1)}
    return vit_jax.train("small_data_plain:pvt_linear", workdir, keys | changes)


if __name__ == "__main__":
    print(main(sys.argv[1]))
