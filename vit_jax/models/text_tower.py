"""The text encoders of CLIP (arXiv 2103.00020) and SigLIP (arXiv 2303.15343), for inference."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from vit_jax.models.layers import Dense, parameter
from vit_jax.models.transformer import Attention, BlockOptions, EncoderBlock


class CausalAttention(Attention):
    """Attention in which a token sees only itself and those before it."""

    @nn.nowrap
    def attend(self, query: Array, key: Array, value: Array, **_: Any) -> Array:
        with jax.default_matmul_precision("highest"):
            return jax.nn.dot_product_attention(query, key, value, is_causal=True)


class TextTower(nn.Module):
    """Embeds tokens, applies ViT's encoder blocks, and projects one token's output.

    Attributes:
      length: the number of tokens that every text is padded to.
      output_size: the width of the space that texts share with images.
      is_causal: true for CLIP, whose projection also has no bias, and false for SigLIP.
    """

    vocabulary_size: int
    length: int
    hidden_size: int
    num_layers: int
    mlp_dim: int
    num_heads: int
    output_size: int
    gelu: str
    norm_eps: float
    is_causal: bool

    @nn.compact
    def __call__(
        self, tokens: Int[Array, "texts length"], pooled: Int[Array, " texts"]
    ) -> Float[Array, "texts output_size"]:
        """Returns a vector of length 1 for each text, from its token at the index `pooled`.

        That is the end-of-text token in CLIP, which can't see the padding after it. In SigLIP it is
        the last token, and the model was trained to attend to its padding. So neither needs a mask.
        """
        init, width = nn.initializers.normal(0.02), self.hidden_size
        words = parameter(self, "words", init, (self.vocabulary_size, width))
        x = jnp.asarray(words)[tokens] + parameter(self, "positions", init, (self.length, width))
        options = BlockOptions("float32", self.gelu, self.norm_eps, 0.0, 0.0, init)
        attention = CausalAttention if self.is_causal else Attention
        for index in range(self.num_layers):
            name = f"encoderblock_{index}"
            block = EncoderBlock(
                self.num_heads, self.mlp_dim, options, attention_layer=attention, name=name
            )
            x = block(x, train=False)
        x = options.norm_layer("norm")(x[jnp.arange(len(x)), pooled])
        x = Dense((self.output_size,), "float32", use_bias=not self.is_causal, name="projection")(x)
        return x / jnp.linalg.norm(x, axis=-1, keepdims=True)
