"""Differential attention (Ye et al., arXiv 2410.05258)."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from vit_jax.models.layers import RmsNorm, parameter
from vit_jax.models.transformer import Attention


class DifferentialAttention(Attention):
    """(softmax(q1 k1^T) - lambda softmax(q2 k2^T)) v, where 1 and 2 are the halves of each head."""

    @nn.nowrap
    def attend(self, query: Array, key: Array, value: Array, **kwargs: Any) -> Array:
        half = query.shape[-1] // 2
        # Zeroing one half of a query leaves the other half's product. The factor of sqrt(2) turns
        # the usual 1 / sqrt(d) into 1 / sqrt(d / 2).
        masks = np.repeat(2**0.5 * np.eye(2, dtype=np.float32), half, axis=1)
        first = super().attend(query * masks[0], key, value, **kwargs)
        second = super().attend(query * masks[1], key, value, **kwargs)
        q1, k1, q2, k2 = (
            parameter(self, f"lambda_{name}", nn.initializers.normal(0.1), (half,))
            for name in ("q1", "k1", "q2", "k2")
        )
        assert self.options.depth is not None
        lambda_init = 0.8 - 0.6 * jnp.exp(-0.3 * self.options.depth)
        lambda_ = jnp.exp((q1 * k1).sum()) - jnp.exp((q2 * k2).sum()) + lambda_init
        return RmsNorm(1e-5, name="head_norm")(first - lambda_ * second) * (1 - lambda_init)
