"""Pooling by attention: the MAP head of Zhai et al. (arXiv 2106.04560), which SigLIP uses."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models.shapes import Tokens
from vit_jax.models.transformer import BlockOptions, Layer, Mlp


class AttentionPooling(nn.Module):
    """One learned probe attends to the tokens, and a residual MLP follows.

    It shares the blocks' numerics and kind of norm, but has no dropout or any other option.
    """

    num_heads: int
    mlp_dim: int
    block_options: BlockOptions
    attention_layer: Layer

    @nn.compact
    def __call__(self, x: Tokens) -> Float[Array, "batch width"]:
        block = self.block_options
        options = BlockOptions(
            block.precision,
            block.gelu,
            block.norm_eps,
            0.0,
            0.0,
            block.kernel_init,
            norm=block.norm,
        )
        probe = self.param("probe", options.kernel_init, (1, 1, x.shape[-1]))
        probe = jnp.broadcast_to(probe, x[:, :1].shape)
        y = self.attention_layer(self.num_heads, options, name="attention")(probe, x, train=False)
        y += Mlp(self.mlp_dim, options, name="mlp")(options.norm_layer("norm")(y), train=False)
        return y[:, 0]
