"""Pooling by attention: the MAP head of Zhai et al. (arXiv 2106.04560), which SigLIP has."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models.methods.token_merging import Merging
from vit_jax.models.shapes import Tokens
from vit_jax.models.transformer import Attention, BlockOptions, Mlp


class AttentionPooling(nn.Module):
    """One learned probe attends to the tokens, and a residual MLP follows.

    It has the blocks' numerics and kind of norm, and none of their other options.
    """

    num_heads: int
    mlp_dim: int
    options: BlockOptions

    @nn.compact
    def __call__(self, x: Tokens, merging: Merging | None = None) -> Float[Array, "batch width"]:
        of = self.options
        options = BlockOptions(
            of.precision, of.gelu, of.norm_eps, 0.0, 0.0, of.kernel_init, norm=of.norm
        )
        probe = self.param("probe", options.kernel_init, (1, 1, x.shape[-1]))
        probe = jnp.broadcast_to(probe, x[:, :1].shape)
        attend = Attention(self.num_heads, options, name="attention")
        y = attend(probe, x, train=False, merging=merging)
        y += Mlp(self.mlp_dim, options, name="mlp")(options.norm_layer("norm")(y), train=False)
        return y[:, 0]
